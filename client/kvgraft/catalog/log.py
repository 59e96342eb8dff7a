"""Reading the registry's log. Nothing here has been checked against a checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from kvgraft.catalog.group import CallGroup, batches, moment
from kvgraft.formats.log_format import Proven
from kvgraft.rpc.service import pages
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class RawCheckpoint:
    """The log's latest checkpoint, as the registry sent it."""

    note: str
    log_key: str
    consistency: Sequence[bytes]
    """The proof that it continues the size that the caller knew."""
    registry_time: float


@dataclass(frozen=True, slots=True)
class RawEntry:
    """One entry of the log, as the registry sent it."""

    index: int
    leaf: bytes
    body: bytes
    """Empty if it is not for the caller to see."""


@dataclass(frozen=True, slots=True)
class NoticePage:
    """Some of the notices before a recent leaf, which vouches for all of them."""

    entries: Sequence[RawEntry]
    leaf_index: int
    """That leaf's place, or zero if the log has none."""
    edge: Sequence[bytes]
    """The Merkle tree's right edge just before that leaf."""


@dataclass(frozen=True, slots=True)
class Read:
    """A pull or a graft, on the registry's word."""

    event: str
    """`pull` or `graft`."""
    namespace: str
    time: datetime
    actor: str
    artifact: str


def _entry(message: pb.LogEntry) -> RawEntry:
    return RawEntry(message.index, message.leaf, message.body)


def checkpoint_from(reply: pb.GetCheckpointResponse) -> RawCheckpoint:
    return RawCheckpoint(reply.checkpoint, reply.log_key, tuple(reply.consistency), reply.now)


def entries_from(reply: pb.ReadLogResponse) -> list[RawEntry]:
    return list(map(_entry, reply.entries))


def notices_from(reply: pb.ReadNoticesResponse) -> NoticePage:
    return NoticePage(list(map(_entry, reply.entries)), reply.index, tuple(reply.edge))


class LogCalls(CallGroup):
    """`catalog.log`."""

    @property
    def address(self) -> str:
        """The folder or URL of the registry whose log this is."""
        return self._service.address

    def checkpoint(self, namespace: str, known_size: int = 0, *, fail_fast: bool = False) -> RawCheckpoint:
        request = pb.GetCheckpointRequest(namespace=namespace, known_size=known_size)
        return checkpoint_from(self._service.call(request, pb.GetCheckpointResponse, fail_fast=fail_fast))

    def entries(
        self, namespace: str, start: int, end: int, *, notices_only: bool = False, fail_fast: bool = False
    ) -> list[RawEntry]:
        """Return one page of entries from `start`. With `notices_only`, no other entry has its body."""
        request = pb.ReadLogRequest(namespace=namespace, start=start, end=end, notices_only=notices_only)
        return entries_from(self._service.call(request, pb.ReadLogResponse, fail_fast=fail_fast))

    def notices(self, namespace: str, start: int, size: int, *, fail_fast: bool = False) -> NoticePage:
        """Return one page of the notices from `start`, in a log of this size."""
        request = pb.ReadNoticesRequest(namespace=namespace, size=size, start=start)
        return notices_from(self._service.call(request, pb.ReadNoticesResponse, fail_fast=fail_fast))

    def proofs(self, namespace: str, size: int, attestations: Sequence[str]) -> Iterator[Proven]:
        """Yield a proof of inclusion for each of these attestations that a log of this size has."""
        for batch in batches(attestations):
            request = pb.ProveInclusionRequest(namespace=namespace, size=size, attestations=batch)
            for proof in self._service.call(request, pb.ProveInclusionResponse).proofs:
                yield Proven.decode(proof.entry.index, proof.entry.leaf, proof.entry.body, proof.hashes)

    def add_dispute(self, namespace: str, envelope: bytes) -> None:
        """Log a dispute of a turn, or one from another registry, whose artifact need not be here."""
        request = pb.LogDisputeRequest(namespace=namespace, attestation=envelope)
        self._service.call(request, pb.LogDisputeResponse)

    def reads(self, namespace: str, artifact: str, since: float, until: float) -> Iterator[Read]:
        """Yield the pulls and grafts of the artifacts whose digests start with `artifact`."""
        request = pb.ListReadsRequest(namespace=namespace, artifact=artifact, since=since, until=until)
        for page in pages(self._service, request, pb.ListReadsResponse):
            for read in page.reads:
                if read.time < until:
                    yield Read(read.purpose, namespace, moment(read.time), read.actor, read.artifact)
