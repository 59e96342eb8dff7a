"""Erasing artifacts, and the tombstones that keep their prompts out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.catalog.group import CallGroup, batches, moment, new_id
from kvgraft.formats.manifest import Chunk
from kvgraft.formats.marks import Mark, Run
from kvgraft.rpc.service import pages
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Tombstone:
    """An erased artifact, whose prompt and files may not be stored again."""

    namespace: str
    digest: str
    erased_by: str
    erased_at: datetime


@dataclass(frozen=True, slots=True)
class TombstoneMarks:
    """The hashes by which a tombstone knows its prompt again. Only an admin is given them."""

    marks: Sequence[Mark] = ()
    is_partial: bool = False
    """Whether only a part of the prompt had to go."""


@dataclass(frozen=True, slots=True)
class RemovedArtifact:
    """Where a removed artifact's prompt is, until a collection frees it."""

    kind: str
    chunks: Sequence[Chunk]
    tokenizer: Digest | None
    step: int
    deposits: Sequence[bytes]


@dataclass(frozen=True, slots=True)
class DestroyedChunks:
    """What an erasure has taken out of the store."""

    count: int
    size: int
    waiting: int
    """How many chunks unfinished uploads still hold."""


def _to_message(mark: Mark) -> pb.Mark:
    runs = [pb.Run(length=run.length, digest=run.digest, checksum=run.checksum) for run in mark.runs]
    return pb.Mark(artifact=mark.artifact, kind=mark.kind, runs=runs)


def _from_message(mark: pb.Mark) -> Mark:
    return Mark(
        mark.artifact, mark.kind, tuple(Run(run.digest, run.length, run.checksum) for run in mark.runs)
    )


class TombstoneCalls(CallGroup):
    """`catalog.tombstones`. An erasure is named by an id, which all its calls give."""

    def bury(self, namespace: str, erasure: str, marks_by_digest: Mapping[str, Sequence[Mark]]) -> None:
        """Remove artifacts in the given order, and leave a tombstone with its marks for each."""
        for digests in batches(list(marks_by_digest), limits.ERASED):
            marks = [_to_message(mark) for digest in digests for mark in marks_by_digest[digest]]
            request = pb.EraseArtifactsRequest(namespace=namespace, id=erasure, digests=digests, marks=marks)
            self._service.call(request, pb.EraseArtifactsResponse)

    def destroy_chunks(self, namespace: str, erasure: str, *, only_waiting: bool = False) -> DestroyedChunks:
        """Have the store lose all that the namespace no longer needs, or only what uploads had held."""
        request = pb.EraseArtifactsRequest(namespace=namespace, id=erasure, only_waiting=only_waiting)
        done = list(pages(self._service, request, pb.EraseArtifactsResponse))
        return DestroyedChunks(
            count=sum(page.chunks for page in done),
            size=sum(page.chunk_bytes for page in done),
            waiting=done[-1].chunks_waiting,
        )

    def unfinished_erasures(self, namespace: str) -> list[str]:
        """Return the ids of the erasures whose chunks have yet to be destroyed."""
        request = pb.ListTombstonesRequest(namespace=namespace, page_size=1)
        return list(self._service.call(request, pb.ListTombstonesResponse).unfinished)

    def removed(self, namespace: str, digest: str) -> RemovedArtifact:
        request = pb.GetRemovedRequest(namespace=namespace, digest=digest)
        reply = self._service.call(request, pb.GetRemovedResponse)
        return RemovedArtifact(
            kind=reply.kind,
            chunks=[Chunk(Digest(chunk.digest), chunk.size) for chunk in reply.chunks],
            tokenizer=Digest(reply.tokenizer) if reply.tokenizer else None,
            step=reply.step,
            deposits=tuple(reply.deposits),
        )

    def check_prompt(
        self, namespace: str, *, tokens: bytes = b"", text: str = "", files: Iterable[str] = ()
    ) -> bool:
        """Raise `Erased` if a tombstone refuses a prompt. Returns whether its text is needed to be sure."""
        request = pb.CheckPromptRequest(
            namespace=namespace, tokens=tokens, text=text[: limits.TOKENS], files=files
        )
        return self._service.call(request, pb.CheckPromptResponse).wants_text

    def marks(self, namespace: str, digest: str) -> TombstoneMarks:
        """Return the marks of an artifact's tombstone. One that has no tombstone has none."""
        request = pb.ListTombstonesRequest(namespace=namespace, digest=digest)
        found = self._service.call(request, pb.ListTombstonesResponse).tombstones
        if not found:
            return TombstoneMarks()
        return TombstoneMarks(tuple(map(_from_message, found[0].marks)), found[0].partial)

    def listing(self, namespace: str) -> Iterator[Tombstone]:
        """Yield those that have not been lifted, oldest first. An artifact can have several."""
        request = pb.ListTombstonesRequest(namespace=namespace)
        for page in pages(self._service, request, pb.ListTombstonesResponse):
            for row in page.tombstones:
                yield Tombstone(namespace, row.digest, row.actor, moment(row.time))

    def lift(self, namespace: str, digest: str) -> list[str]:
        """Lift an artifact's tombstone, if it has one. Returns the digests that may be stored again."""
        request = pb.LiftTombstoneRequest(namespace=namespace, digest=digest, id=new_id())
        return list(self._service.call(request, pb.LiftTombstoneResponse).lifted)
