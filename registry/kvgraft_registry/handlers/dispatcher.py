"""The one way in, over gRPC or from this process: authentication, limits, rights, metrics and errors."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kvgraft.base import limits
from kvgraft.errors import InvalidInput, KvgraftError, Unauthenticated, Unreachable
from kvgraft.formats.reference import check_name
from kvgraft_registry.base.access import ANYONE, OWNER, Caller, RateLimiter, Right
from kvgraft_registry.base.events import Events
from kvgraft_registry.base.settings import Settings
from kvgraft_registry.catalog.database import Database
from kvgraft_registry.handlers import (
    artifacts,
    chunks,
    collector,
    commit,
    learning,
    quotas,
    reads,
    tags,
    transparency_log,
    uploads,
)
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.handlers.callers import signers, tokens
from kvgraft_registry.stores import Store

_log = logging.getLogger(__name__)

_STORE_WAIT_SECONDS = 2
_FREEING = ("DeleteArtifact", "DeleteTag", "Collect")

# A right is needed in the request's namespace. With None, the handler decides.
_HANDLERS: dict[str, tuple[Right | None, Callable[..., Any]]] = {
    "OfferChunks": (Right.WRITE, uploads.offer),
    "WriteChunk": (Right.WRITE, uploads.write),
    "ConfirmChunks": (Right.WRITE, uploads.confirm),
    "CommitArtifact": (Right.WRITE, commit.commit),
    "EndSession": (Right.WRITE, uploads.end_session),
    "LookupPrefix": (Right.READ, artifacts.lookup),
    "GetArtifact": (Right.READ, artifacts.get),
    "ListArtifacts": (Right.READ, artifacts.list_page),
    "DeleteArtifact": (Right.WRITE, artifacts.delete),
    "LocateChunks": (Right.READ, chunks.locate),
    "ReadChunk": (Right.READ, chunks.read),
    "ReportDamage": (Right.READ, chunks.report_damage),
    "GetTag": (Right.READ, tags.get),
    "SetTag": (Right.WRITE, tags.set_tag),
    "DeleteTag": (Right.WRITE, tags.delete),
    "SetTagImmutable": (Right.WRITE, tags.set_immutable),
    "Collect": (None, collector.collect),
    "GetUsage": (Right.READ, quotas.usage),
    "SetQuota": (Right.ADMIN, quotas.set_quota),
    "WhoAmI": (None, tokens.who_am_i),
    "CreateToken": (None, tokens.create),
    "ListTokens": (None, tokens.list_page),
    "RevokeToken": (None, tokens.revoke),
    "ListNamespaces": (None, artifacts.list_namespaces),
    "Attest": (Right.WRITE, commit.attest),
    "SetSigner": (Right.ADMIN, signers.set_signer),
    "ListSigners": (Right.READ, signers.list_signers),
    "EndKey": (None, signers.end_key),
    "GetCheckpoint": (Right.READ, transparency_log.get_checkpoint),
    "ReadLog": (Right.READ, transparency_log.read),
    "ProveInclusion": (Right.READ, transparency_log.prove),
    "ListReads": (Right.ADMIN, reads.list_page),
    "GetLearning": (Right.READ, learning.get),
    "SetLearning": (Right.ADMIN, learning.change),
    "PostWanted": (Right.LEARN, learning.post),
    "ListWanted": (Right.READ, learning.list_all),
    "DropWanted": (Right.WRITE, learning.drop),
    "LeaseWanted": (Right.WRITE, learning.lease),
    "RenewWanted": (Right.WRITE, learning.renew),
    "FinishWanted": (Right.WRITE, learning.finish),
}


class CallerLeft(KvgraftError):
    """Nobody is waiting for the answer any more."""

    status = "CANCELLED"

    def __init__(self) -> None:
        super().__init__("the caller gave up waiting")


@dataclass(frozen=True, slots=True)
class RemoteCaller:
    """What the network says about a call, before any of it is checked."""

    host: str
    token: str
    request_id: str
    is_waiting: bool


class Dispatcher:
    def __init__(self, database: Database, store: Store, settings: Settings, events: Events) -> None:
        self.database, self.store, self.settings = database, store, settings
        self._events = events
        self._limiter = RateLimiter(settings.calls_per_second)
        self._store_reads = threading.BoundedSemaphore(max(settings.threads // 2, 1))

    def dispatch(self, method: str, requests: Iterator[Any], remote: RemoteCaller | None = None) -> Any:
        """Answer one call, or raise a `KvgraftError`. Without a `remote`, the caller is in this process.

        `requests` is read only after authentication, so a stranger's messages are never parsed.
        """
        started, owner, failure = time.perf_counter(), None, None
        try:
            caller = self._authenticate(remote) if remote else OWNER
            owner = caller.owner
            call = Call(self.database, self.store, self.settings, caller, remote is None, self._events)
            with self._admitted(method, remote is not None):
                return _handle(call, method, requests)
        except KvgraftError as error:
            failure = error
            raise
        except Exception as error:
            cause = repr(error)
            if remote:  # It may quote the database or the bucket, so only the operator sees it.
                _log.exception("%s failed", method)
                cause = f"its log has the cause, at {remote.request_id}"
            failure = KvgraftError(f"the registry failed in {method}: {cause}")
            raise failure from error
        finally:
            self._record(method, owner, failure, time.perf_counter() - started, remote is not None)

    @contextmanager
    def _admitted(self, method: str, remote: bool) -> Iterator[None]:
        """Reads that hang on the store must leave threads for lookups."""
        limited = remote and method == "ReadChunk"
        if limited and not self._store_reads.acquire(timeout=_STORE_WAIT_SECONDS):
            raise Unreachable(f"the store {self.store.name} is not keeping up with reads")
        try:
            yield
        finally:
            if limited:
                self._store_reads.release()

    def _authenticate(self, remote: RemoteCaller) -> Caller:
        if not remote.is_waiting:  # It waited in the queue past its deadline.
            raise CallerLeft
        if not self.settings.authenticate:
            self._limiter.admit(remote.host)
            return ANYONE
        try:
            caller = tokens.authenticate(self.database, remote.token)
        except Unauthenticated:
            self._limiter.admit(remote.host)
            raise
        except KvgraftError as error:
            _log.warning("cannot check a token: %s", error)
            raise Unreachable("the registry cannot use its catalog, the database") from None
        self._limiter.admit(caller.token)
        return caller

    def _record(
        self, method: str, owner: str | None, failure: KvgraftError | None, seconds: float, remote: bool
    ) -> None:
        status = failure.status if failure else "OK"
        self._events.called(method, status, seconds)
        level = logging.INFO if failure and remote else logging.DEBUG
        if _log.isEnabledFor(level):
            said = f"{method} by {owner or '-'!r}: {status} in {seconds * 1000:.0f} ms"
            fields = {"method": method, "owner": owner, "status": status, "seconds": round(seconds, 4)}
            _log.log(
                level, "%s", f"{said}: {str(failure)[:300]!r}" if failure else said, extra={"fields": fields}
            )


def _handle(call: Call, method: str, requests: Iterator[Any]) -> Any:
    right, handler = _HANDLERS[method]
    first = next(requests, None)
    if first is None:
        raise InvalidInput("an upload has no content")
    limits.require_at_most(limits.MESSAGE_BYTES, first.ByteSize(), "bytes in one call")
    if right:
        call.caller.require(right, check_name(first.namespace, "namespace"))
    if method in _FREEING:
        with call.database.making_room():
            return handler(call, first)
    return handler(call, first, requests) if method == "WriteChunk" else handler(call, first)
