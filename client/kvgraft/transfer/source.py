"""Somewhere that chunks are read from. Only a chunk whose digest was right counts as read."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from kvgraft.base import moves, parallel
from kvgraft.base.digest import Bytes
from kvgraft.base.moves import Span
from kvgraft.errors import Unreachable
from kvgraft.formats import codec, schedule
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Deposit, Tag
from kvgraft.formats.log_format import Inclusion
from kvgraft.formats.manifest import Chunk
from kvgraft.transfer import fetching
from kvgraft.transfer.fetching import Attempts, Fetch, Fetcher

Progress: TypeAlias = Callable[[int, int], None]
"""Called with the work done so far, and the total."""
_SECONDS_TO_END = 2


class DeadlinePassed(Unreachable):
    """The state did not arrive in time."""


class ChunkSource(ABC):
    threads = parallel.cores()
    """How many reads are worth running at once."""

    @property
    def is_encrypted(self) -> bool:
        """Whether what it has read is from an encrypted namespace."""
        return False

    def expect(self, chunks: Sequence[Chunk]) -> None:  # noqa: B027
        """Announce coming reads, in order, so that they can be located together."""

    def is_near(self, chunk: Chunk) -> bool:
        """Whether reading it needs no network."""
        return True

    def holder(self, chunks: Sequence[Chunk]) -> str:
        """What a read of these is waiting for, in words."""
        return "this machine's disk"

    def abandon(self) -> None:  # noqa: B027
        """End the reads that are waiting on the network. Later ones work as usual."""

    @abstractmethod
    def attempts(self, chunk: Chunk, target: Span | None, *, long_lived: bool = False) -> Attempts:
        """Tries at moving a chunk to `target`, or with none, at checking it.

        If the target is `long_lived`, writing it to a cache can wait until `start_deferred_writes`.
        """

    def start_deferred_writes(self) -> None:  # noqa: B027
        """Start the work that was put off while somebody waited."""

    def read_into(self, chunk: Chunk, target: Sequence[Bytes]) -> None:
        fetching.run_alone(chunk, self.attempts(chunk, target))

    def check(self, chunk: Chunk) -> None:
        fetching.run_alone(chunk, self.attempts(chunk, None))

    def stored(self, chunk: Chunk) -> Bytes:
        """A verified chunk, as it is stored."""
        stored = fetching.run_alone(chunk, self.attempts(chunk, None)).content.stored
        assert stored is not None
        return stored

    def content(self, chunks: Sequence[Chunk]) -> bytes:
        """The chunks' content, joined."""
        self.expect(chunks)
        content = codec.empty(sum(chunk.size for chunk in chunks))
        for chunk, targets in zip(chunks, codec.split([content]), strict=True):
            self.read_into(chunk, targets)
        return content.tobytes()

    def check_all(self, chunks: Sequence[Chunk], progress: Progress | None = None) -> None:
        self.expect(chunks)
        fetcher, coming, fetches = Fetcher(self.threads), iter(chunks), deque[Fetch]()
        ahead, done, total = 2 * self.threads * moves.mover.lanes, 0, sum(chunk.size for chunk in chunks)
        try:
            for _ in chunks:
                if ahead - len(fetches) >= moves.mover.lanes:  # Started together, to be hashed together.
                    more = [Fetch(c, self.attempts(c, None)) for c in islice(coming, ahead - len(fetches))]
                    fetches += more
                    fetcher.start(more)
                fetches[0].verified.result()
                done += fetches.popleft().chunk.size
                if progress:
                    progress(done, total)
        finally:
            for fetch in fetches:
                fetch.cancel()
            self.abandon()
            # After a failure, the others get a moment to remove their files. One may be hanging.
            fetcher.close(wait=_SECONDS_TO_END)


@dataclass(frozen=True, slots=True)
class ArtifactWithSource:
    """An artifact, and where its chunks are."""

    artifact: Artifact
    source: ChunkSource
    namespace: str
    label: str
    """What the user called it."""
    inclusion: Inclusion | None = None
    """The log proofs that an archive came with."""
    tag: Attestation[Tag] | None = None
    """The tag by which it was found."""
    deposit: Attestation[Deposit] | None = None
    """The deposit on which it is trusted, once that has been checked."""

    @property
    def edition(self) -> int:
        """Of a tag's artifacts, the one with the highest has the latest prompt. A rebuild keeps it."""
        return (self.tag.claim.rebuilt_from or self.tag.claim.counter) if self.tag else 0

    def segments(self) -> list[list[int]]:
        """Its prompt, checked against its step keys."""
        state = self.artifact.state
        segments = schedule.unpack_segments(self.source.content(state.tokens.chunks), state.tokens.segments)
        state.check_steps(segments)
        return segments

    def verify_chunks(self, progress: Progress | None = None) -> None:
        self.source.check_all(self.artifact.chunks, progress)
        if self.artifact.kind == "state":
            self.segments()


def latest(found: Sequence[ArtifactWithSource]) -> ArtifactWithSource:
    return max(found, key=lambda resolved: resolved.edition)
