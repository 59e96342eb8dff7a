"""Finding out whose a token is, without letting bad ones load the database."""

import hmac
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from cachetools import LRUCache

from kvgraft.base.digest import Digest
from kvgraft.errors import RateLimited, StorageError, Unauthenticated, Unreachable
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import Caller, RateLimiter
from kvgraft_registry.catalog.callers import tokens
from kvgraft_registry.catalog.database import Database, Transaction
from kvgraft_registry.handlers.callers.tokens import SECRET, grants_of

if TYPE_CHECKING:
    from kvgraft_registry.base.oidc.issuers import Issuers

_log = logging.getLogger(__name__)

_REMEMBERED_SECONDS, _MOST_REMEMBERED = 3, 50_000
_FAILURES_A_SECOND = 10
_LIST_SECONDS = 1


def _issuers(path: Path) -> "Issuers":
    from kvgraft_registry.base.oidc.issuers import Issuers  # The embedded registry starts sooner without it.

    return Issuers(path)


class Authenticator:
    """It remembers good tokens for a moment."""

    def __init__(self, database: Database, oidc: Path | None) -> None:
        self._database = database
        self.issuers = _issuers(oidc) if oidc else None
        self._lock, self._listing = threading.Lock(), threading.Lock()
        self._recent: LRUCache[bytes, tuple[Caller, float, int]] = LRUCache(_MOST_REMEMBERED)
        self._forgotten = 0
        self._failures = RateLimiter(_FAILURES_A_SECOND)
        self._good, self._listed_at = frozenset[bytes](), -math.inf

    def list_issuers(self) -> pb.ListIssuersResponse:
        return pb.ListIssuersResponse(
            issuers=[
                pb.Issuer(name=name, url=it.config.url, client_id=it.config.client_id, scope=it.config.scope)
                for name, it in (self.issuers.for_people if self.issuers else {}).items()
            ]
        )

    def forget(self) -> None:
        with self._lock:
            self._forgotten += 1

    def recent(self, secret: str) -> tuple[Caller | None, bool]:
        """Whose it was when it was last good, and whether that may still be relied on."""
        with self._lock:
            caller, until, forgotten = self._recent.get(sha256(secret.encode()).digest(), (None, 0.0, 0))
        return caller, monotonic() < until and forgotten == self._forgotten

    def screen(self, secret: str, host: Callable[[], str]) -> None:
        """From an address with many failures, only a token that is on a recent list goes on to be checked.

        So a flood costs one query a second, and locks out nobody behind the same proxy.
        """
        if not (SECRET.fullmatch(secret) and self._failures.is_spent(host())):
            return
        if monotonic() > self._listed_at + _LIST_SECONDS and self._listing.acquire(blocking=False):
            try:
                with _catalog(self._database) as db:
                    self._good = frozenset(digest.raw for digest in tokens.good_digests(db))
            finally:
                self._listed_at = monotonic()
                self._listing.release()
        if sha256(secret.encode()).digest() not in self._good:
            raise RateLimited("too many bad tokens have come from this address")

    def check(self, secret: str, host: Callable[[], str]) -> Caller:
        if not secret:
            how = "--oidc" if self.issuers and self.issuers.for_people else "--token-stdin"
            raise Unauthenticated(
                f"the registry needs a token: use `kvgraft login URL {how}`, or set KVGRAFT_TOKEN"
            )
        asked_at, forgotten = monotonic(), self._forgotten
        if secret.count(".") == 2:
            if not self.issuers:
                raise Unauthenticated("the registry takes no JWTs: its operator has not set --oidc")
            caller = self.issuers.check(secret)
            left = caller.expires_at - time.time()
        else:
            try:
                caller, left = self._own(secret)
            except Unauthenticated:
                with suppress(RateLimited):
                    self._failures.admit(host())
                raise
        with self._lock:
            self._recent[sha256(secret.encode()).digest()] = (
                caller,
                asked_at + min(_REMEMBERED_SECONDS, left),
                forgotten,
            )
        return caller

    def _own(self, secret: str) -> tuple[Caller, float]:
        """One that the registry made, with the seconds that it has left."""
        row = None
        if found := SECRET.fullmatch(secret):
            with _catalog(self._database) as db:
                row = tokens.find(db, found[1])
        if row is None or not hmac.compare_digest(row.secret_digest, Digest.of(secret.encode())):
            raise Unauthenticated("the registry does not know this token")
        left = row.expires_at - row.now if row.expires_at else math.inf
        if row.revoked or left <= 0:
            raise Unauthenticated(f"the token {row.id} has {'been revoked' if row.revoked else 'expired'}")
        return Caller(row.owner, grants_of(row), row.id, row.expires_at), left


@contextmanager
def _catalog(database: Database) -> Iterator[Transaction]:
    """Its errors name the database, and the caller is still a stranger."""
    try:
        with database.quick() as db:
            yield db
    except (Unreachable, StorageError) as error:
        _log.warning("cannot check a token: %s", error)
        raise Unreachable("the registry cannot use its catalog, the database") from None
