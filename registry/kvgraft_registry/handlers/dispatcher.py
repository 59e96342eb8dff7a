"""The one way in, over gRPC or from this process: authentication, limits, rights, metrics and errors."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvgraft.base import limits
from kvgraft.errors import Denied, InvalidInput, KvgraftError
from kvgraft.formats.reference import check_name
from kvgraft_registry.base.access import ANYONE, Caller, RateLimiter, Right
from kvgraft_registry.base.events import Events
from kvgraft_registry.base.lanes import Lane
from kvgraft_registry.base.settings import Settings
from kvgraft_registry.catalog.database import Database, until_done
from kvgraft_registry.handlers import (
    artifacts,
    chunks,
    collector,
    commit,
    conversion,
    encryption,
    learning,
    lookups,
    tags,
    tombstones,
    transparency_log,
    uploads,
)
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.handlers.callers import delegations, signers, tokens
from kvgraft_registry.handlers.callers.authenticator import Authenticator
from kvgraft_registry.handlers.usage import quotas, reads, stats
from kvgraft_registry.handlers.watching import POLL_SECONDS, Feed, Stream
from kvgraft_registry.stores import Store

_log = logging.getLogger(__name__)

_FREEING = ("DeleteArtifact", "ExpireArtifacts", "DeleteTag", "Collect", "EraseArtifacts")
# These answer a moment late, so that a replica with few watchers has told them by then.
_WITHDRAWING = (*_FREEING, "Attest", "LogDispute", "DestroyNamespace", "RevokeDelegation")

# Slots, queue, patience and the jobs in a turn. The slots of transfers also bound the chunks in memory.
_LANES: dict[str, tuple[int, ...]] = {
    "lookups": (3, 384, 1, 64),
    "tokens": (3, 128, 2),
    "reads": (8, 256, 10),
    "listings": (4, 32, 30),
    "changes": (8, 64, 30),
    "collections": (4, 4, 2),
    "downloads": (24, 64, 2),
    "uploads": (12, 64, 60),
    "confirmations": (4, 32, 120),
}
_LANE_OF = {
    "ReadChunk": "downloads",
    "WriteChunk": "uploads",
    "ConfirmChunks": "confirmations",
    **dict.fromkeys(("Collect", "EraseArtifacts", "ConvertChunks", "DestroyNamespace"), "collections"),
    "ReportUse": "changes",
    "CheckPrompt": "confirmations",
    "ListTombstones": "listings",
    **dict.fromkeys(
        ("ListArtifacts", "ListKeys", "ListReads", "ReportDamage", "GetUsage", "GetStats", "GetEncryption"),
        "listings",
    ),
}

# A right is needed in the request's namespace. With None, the handler decides.
_HANDLERS: dict[str, tuple[Right | None, Callable[..., Any]]] = {
    "OfferChunks": (Right.WRITE, uploads.offer),
    "WriteChunk": (Right.WRITE, uploads.write),
    "ConfirmChunks": (Right.WRITE, uploads.confirm),
    "CommitArtifact": (Right.WRITE, tombstones.commit_unless_erased),
    "EndSession": (Right.WRITE, uploads.end_session),
    "LookupPrefix": (Right.READ, lookups.lookup),
    "ListKeys": (Right.READ, lookups.list_keys),
    "Watch": (Right.READ, Feed.add),
    "ReportLookups": (Right.READ, lookups.report),
    "GetArtifact": (Right.READ, artifacts.get),
    "ListArtifacts": (Right.READ, artifacts.list_page),
    "DeleteArtifact": (Right.WRITE, artifacts.delete),
    "ExpireArtifacts": (Right.ADMIN, collector.expire),
    "CheckArtifacts": (Right.READ, artifacts.check),
    "EraseArtifacts": (Right.ADMIN, tombstones.erase),
    "GetRemoved": (Right.ADMIN, tombstones.get_removed),
    "CheckPrompt": (Right.WRITE, tombstones.check_prompt),
    "ListTombstones": (Right.READ, tombstones.list_page),
    "LiftTombstone": (Right.ADMIN, tombstones.lift),
    "LocateChunks": (Right.READ, chunks.locate),
    "ReadChunk": (Right.READ, chunks.read),
    "ReportDamage": (Right.READ, chunks.report_damage),
    "GetTag": (Right.READ, tags.get),
    "SetTag": (Right.WRITE, tags.set_tag),
    "AddVersion": (Right.ADMIN, tags.add_version),
    "DeleteTag": (Right.WRITE, tags.delete),
    "SetTagImmutable": (Right.WRITE, tags.set_immutable),
    "Collect": (None, collector.collect),
    "GetUsage": (Right.READ, quotas.usage),
    "ReportUse": (Right.READ, stats.report),
    "GetStats": (Right.READ, stats.get),
    "SetQuota": (Right.ADMIN, quotas.set_quota),
    "WhoAmI": (None, tokens.who_am_i),
    "ListIssuers": (None, Authenticator.list_issuers),
    "CreateToken": (None, tokens.create),
    "ListTokens": (None, tokens.list_page),
    "RevokeToken": (None, tokens.revoke),
    "ListNamespaces": (None, artifacts.list_namespaces),
    "Attest": (Right.WRITE, commit.attest),
    "LogDispute": (Right.ADMIN, commit.log_dispute),
    "SetSigner": (Right.ADMIN, signers.set_signer),
    "ListSigners": (Right.READ, signers.list_signers),
    "AddDelegation": (Right.ADMIN, delegations.add),
    "ListDelegations": (Right.READ, delegations.list_all),
    "RevokeDelegation": (Right.ADMIN, delegations.revoke),
    "EndKey": (None, signers.end_key),
    "GetCheckpoint": (Right.READ, transparency_log.get_checkpoint),
    "ReadLog": (Right.READ, transparency_log.read),
    "ReadNotices": (Right.READ, transparency_log.read_notices),
    "ProveInclusion": (Right.READ, transparency_log.prove),
    "ListReads": (Right.ADMIN, reads.list_page),
    "GetEncryption": (Right.READ, encryption.get),
    "EncryptNamespace": (Right.ADMIN, encryption.encrypt),
    "ConvertChunks": (Right.ADMIN, encryption.convert),
    "DestroyNamespace": (Right.ADMIN, encryption.destroy),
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

    host: Callable[[], str]
    token: str
    request_id: str
    is_waiting: Callable[[], bool]
    at_end: Callable[[Callable[[], None]], bool]
    """Has a function called when the call is over. False if it already is."""
    stream: Stream | None = None
    """Where a watch is answered."""


class Dispatcher:
    def __init__(
        self, database: Database, store: Store, settings: Settings, events: Events | None = None
    ) -> None:
        self.database, self.store, self.settings = database, store, settings
        self._own = Call.by_owner(database, store, settings, events)
        self._closed = threading.Event()
        self._limiter = RateLimiter(settings.calls_per_second)
        self._tokens = Authenticator(database, settings.oidc)
        self.issuers = self._tokens.issuers
        self._lanes = {name: Lane(name, *shape) for name, shape in _LANES.items()}
        self.feed = Feed(database, self._tokens.forget)
        self.threads = sum(lane.threads for lane in self._lanes.values())
        """With this many, a call never waits for a thread, and so always gets its turn or a refusal."""

    def adopt_master_keys(self) -> None:
        if self._own.keyring:
            self._own.keyring.adopt(self.database)

    def convert_in_background(self) -> None:
        if self._own.keyring:
            work = partial(conversion.keep_converting, self._own, self._closed)
            threading.Thread(target=work, name="kvgraft-convert", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._own.reads.flush()
        self.database.close()

    def dispatch(self, method: str, requests: Iterator[Any], remote: RemoteCaller | None = None) -> Any:
        """Answer one call, or raise a `KvgraftError`. Without a `remote`, the caller is in this process.

        `requests` is read only after authentication, so a stranger's messages are never parsed.
        """
        started, owner, failure = time.perf_counter(), None, None
        try:
            if method == "ListIssuers":  # It is how a person gets a token, so it needs none.
                self._limiter.admit(remote.host() if remote else "")
                return self._tokens.list_issuers()
            call = self._own.by(self._admitted(remote, _HANDLERS[method][0])) if remote else self._own
            owner, request = call.caller.owner, _checked(call, method, next(requests, None))
            if remote:
                return self._in_turn(call, method, request, requests, remote)
            return until_done(lambda: _handle(call, method, request, requests))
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

    def _in_turn(
        self, call: Call, method: str, request: Any, rest: Iterator[Any], remote: RemoteCaller
    ) -> Any:
        if remote.stream:  # A watch holds no thread, so it needs no turn.
            return self.feed.add(
                request, remote.stream, call.caller, lambda: self._reader(remote, request.namespace)
            )
        if method == "LookupPrefix" and lookups.can_share(request):
            checked = lookups.Lookup.checked(call, request)
            together = partial(self._lanes["lookups"].together, request.namespace, checked, lookups.answer)
            return until_done(together, remote.is_waiting)
        right = _HANDLERS[method][0]
        changing = right is None or right > Right.READ
        lane = self._lanes[_LANE_OF.get(method) or _usual_lane(method, request, changing)]
        tenant = request.namespace if right else call.caller.token
        lane.enter(tenant)
        still_sending = False
        try:
            reply = until_done(lambda: _handle(call, method, request, rest), remote.is_waiting)
            # A download's chunk stays in memory until it has been sent.
            still_sending = method == "ReadChunk" and remote.at_end(lambda: lane.leave(tenant))
        finally:
            if not still_sending:
                lane.leave(tenant)
        if method == "RevokeToken":
            self._tokens.forget()
        if changing:
            self.feed.wake()
        if method in _WITHDRAWING:
            time.sleep(2 * POLL_SECONDS)
        return reply

    def identify(self, token: str, host: str) -> Caller:
        """For the console, which only reads."""
        return self._admitted(
            RemoteCaller(lambda: host, token, "", lambda: True, lambda _: False), Right.READ
        )

    def _reader(self, remote: RemoteCaller, namespace: str) -> Caller:
        caller = self._identified(remote, remembered=True)
        caller.require(Right.READ, namespace)
        return caller

    def _admitted(self, remote: RemoteCaller, right: Right | None) -> Caller:
        if not remote.is_waiting():  # It waited in the queue past its deadline.
            raise CallerLeft
        try:
            caller = self._identified(remote, remembered=right is Right.READ)
        except Denied:
            self._limiter.admit(remote.host())
            raise
        self._limiter.admit(caller.token or remote.host())
        return caller

    def _identified(self, remote: RemoteCaller, *, remembered: bool) -> Caller:
        """Only a read may rest on a token that was checked a moment ago."""
        if not self.settings.authenticate:
            return ANYONE
        known, is_current = self._tokens.recent(remote.token)
        if known and is_current and remembered:
            return known
        self._tokens.screen(remote.token, remote.host)
        lane, tenant = self._lanes["tokens"], known.token if known else remote.host()
        lane.enter(tenant)
        try:
            # Another call may have checked it meanwhile.
            known, is_current = self._tokens.recent(remote.token)
            return (
                known
                if known and is_current and remembered
                else self._tokens.check(remote.token, remote.host)
            )
        finally:
            lane.leave(tenant)

    def _record(
        self, method: str, owner: str | None, failure: KvgraftError | None, seconds: float, remote: bool
    ) -> None:
        status = failure.status if failure else "OK"
        self._own.events.called(method, status, seconds)
        level = logging.INFO if failure and remote else logging.DEBUG
        if _log.isEnabledFor(level):
            said = f"{method} by {owner or '-'!r}: {status} in {seconds * 1000:.0f} ms"
            fields = {"method": method, "owner": owner, "status": status, "seconds": round(seconds, 4)}
            _log.log(
                level, "%s", f"{said}: {str(failure)[:300]!r}" if failure else said, extra={"fields": fields}
            )


def _usual_lane(method: str, request: Any, changing: bool) -> str:
    """An audit's long reads are kept apart from the short ones of a graft."""
    if (method == "LocateChunks" and request.check) or (method == "ReadLog" and not request.notices_only):
        return "listings"
    return "changes" if changing and method not in ("WhoAmI", "ListNamespaces") else "reads"


def _checked(call: Call, method: str, request: Any) -> Any:
    if request is None:
        raise InvalidInput("an upload has no content")
    if call.local:  # gRPC has the same limit.
        limits.require_at_most(limits.MESSAGE_BYTES, request.ByteSize(), "bytes in one call")
    if right := _HANDLERS[method][0]:
        call.caller.require(right, check_name(request.namespace, "namespace"))
    return request


def _handle(call: Call, method: str, request: Any, rest: Iterator[Any]) -> Any:
    handler = _HANDLERS[method][1]
    if method in _FREEING:
        with call.database.making_room():
            return handler(call, request)
    return handler(call, request, rest) if method == "WriteChunk" else handler(call, request)
