"""Whether a namespace learns, and its queue of wanted prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from kvgraft.base import canonical
from kvgraft.catalog.group import CallGroup, moment, new_id
from kvgraft.formats import schedule
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Learning:
    """Whether servers may ask a namespace for the prefixes that their requests share."""

    namespace: str
    enabled: bool
    keep: timedelta
    """A collection removes a learned artifact that has no tag and was unused for this long."""


@dataclass(frozen=True, slots=True)
class WantedPrefix:
    """One entry of the queue. Its tokens are not shown."""

    key: str
    """Its last step's key, which names it."""
    fingerprint: str
    tokens: int
    state: str
    """`waiting`, `leased` or `set aside`."""
    posts: int
    posted_by: str
    created_at: datetime
    expires_at: datetime
    attempts: int
    failure: str | None
    """Why the last attempt failed."""


@dataclass(frozen=True, slots=True)
class LeasedPrefix:
    """A wanted prefix that one worker holds for a time."""

    namespace: str
    key: str
    lease_id: str
    packed_tokens: bytes
    segment_lengths: Sequence[int]
    posted_at: float


@dataclass(frozen=True, slots=True)
class NothingWanted:
    """No prefix is waiting for this fingerprint."""

    other_fingerprint: bytes
    """A fingerprint for which one is waiting. Empty if there is none."""


def _wanted(row: pb.Wanted) -> WantedPrefix:
    return WantedPrefix(
        key=row.key,
        fingerprint=row.fingerprint,
        tokens=row.tokens,
        state=row.state,
        posts=row.posts,
        posted_by=row.posted_by,
        created_at=moment(row.created_at),
        expires_at=moment(row.expires_at),
        attempts=row.attempts,
        failure=row.failure or None,
    )


class LearningCalls(CallGroup):
    """`catalog.learning`."""

    def get(self, namespace: str, *, fail_fast: bool = False) -> Learning:
        request = pb.GetLearningRequest(namespace=namespace)
        sent = self._service.call(request, pb.GetLearningResponse, fail_fast=fail_fast).learning
        return Learning(namespace, sent.enabled, timedelta(seconds=sent.keep_seconds))

    def set(self, namespace: str, enabled: bool, keep: timedelta | None) -> None:
        """Turn learning on or off. Without `keep`, that time stays as it is."""
        learning = pb.Learning(enabled=enabled, keep_seconds=keep.total_seconds() if keep else 0)
        request = pb.SetLearningRequest(namespace=namespace, learning=learning)
        self._service.call(request, pb.SetLearningResponse)

    def post(self, namespace: str, fingerprint: Fingerprint, segments: Sequence[Sequence[int]]) -> None:
        """Put a prefix in the queue. It fails fast."""
        prefix = pb.Prefix(
            fingerprint=canonical.encode(dict(fingerprint)),
            tokens=b"".join(map(schedule.pack_tokens, segments)),
            segments=map(len, segments),
        )
        request = pb.PostWantedRequest(namespace=namespace, prefix=prefix)
        self._service.call(request, pb.PostWantedResponse, fail_fast=True)

    def wanted(self, namespace: str) -> list[WantedPrefix]:
        """Return the queue, oldest first."""
        reply = self._service.call(pb.ListWantedRequest(namespace=namespace), pb.ListWantedResponse)
        return list(map(_wanted, reply.wanted))

    def drop(self, namespace: str, key_start: str) -> str:
        """Take one prefix out of the queue, and return its whole key."""
        request = pb.DropWantedRequest(namespace=namespace, key=key_start)
        return self._service.call(request, pb.DropWantedResponse).keys[0]

    def drop_all(self, namespace: str) -> list[str]:
        """Empty the queue, and return the keys that it had."""
        request = pb.DropWantedRequest(namespace=namespace, all=True)
        return list(self._service.call(request, pb.DropWantedResponse).keys)

    def lease(self, namespace: str, fingerprint: str, seconds: float) -> LeasedPrefix | NothingWanted:
        """Take the next prefix that is wanted for a fingerprint."""
        lease_id = new_id()
        request = pb.LeaseWantedRequest(
            namespace=namespace, lease=lease_id, fingerprint=fingerprint, seconds=seconds
        )
        reply = self._service.call(request, pb.LeaseWantedResponse)
        if not reply.key:
            return NothingWanted(reply.other_fingerprint)
        prefix = reply.prefix
        return LeasedPrefix(
            namespace, reply.key, lease_id, prefix.tokens, prefix.segments[:], reply.posted_at
        )

    def renew(self, leased: LeasedPrefix, seconds: float) -> bool:
        """Make a lease last longer. Returns whether it is still held. It fails fast."""
        request = pb.RenewWantedRequest(
            namespace=leased.namespace, key=leased.key, lease=leased.lease_id, seconds=seconds
        )
        return self._service.call(request, pb.RenewWantedResponse, fail_fast=True).held

    def mark_learned(self, namespace: str, key: str, artifact: str, made_after: float) -> None:
        """Have an artifact with this step collected as a learned one is, unless it is older than a time."""
        request = pb.FinishWantedRequest(
            namespace=namespace, key=key, lease=new_id(), artifact=artifact, posted_at=made_after
        )
        self._service.call(request, pb.FinishWantedResponse)

    def finish(self, leased: LeasedPrefix, *, artifact: str = "", failure: str = "") -> None:
        """Clear a prefix that was deposited as `artifact`, or else return it to the queue."""
        request = pb.FinishWantedRequest(
            namespace=leased.namespace,
            key=leased.key,
            lease=leased.lease_id,
            artifact=artifact,
            failure=failure,
            posted_at=leased.posted_at,
        )
        self._service.call(request, pb.FinishWantedResponse, fail_fast=not artifact)
