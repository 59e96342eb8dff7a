"""Somewhere that chunks are read from. Nothing comes out of one unverified."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from kvgraft import codec, parallel, schedule
from kvgraft.artifact import Artifact
from kvgraft.attestation import Attestation, Tag
from kvgraft.digest import Bytes
from kvgraft.logformat import Inclusion
from kvgraft.manifest import Chunk

Progress: TypeAlias = Callable[[int, int], None]
"""Called with the work done so far, and the total."""


class ChunkSource(ABC):
    threads = parallel.cores()
    """How many reads are worth running at once."""

    def expect(self, chunks: Sequence[Chunk]) -> None:  # noqa: B027
        """Announce coming reads, in order, so that they can be located together."""

    @abstractmethod
    def fetch(self, chunk: Chunk, targets: Sequence[Bytes]) -> Bytes:
        """Decode a chunk into `targets`, verify it, and return it as it is stored."""

    def read_into(self, chunk: Chunk, targets: Sequence[Bytes], lasting: bool = False) -> None:
        """Like `fetch`, for a caller that does not need the stored form.

        If the targets are `lasting`, what is still to be done with them can wait until `settle`.
        """
        self.fetch(chunk, targets)

    def settle(self) -> None:  # noqa: B027
        """Start the work that was put off while somebody waited."""

    def stored(self, chunk: Chunk) -> Bytes:
        return self.fetch(chunk, codec.scratch(chunk))

    def check(self, chunk: Chunk) -> None:
        self.read_into(chunk, codec.scratch(chunk))

    def content(self, chunks: Sequence[Chunk]) -> bytes:
        """The chunks' content, joined."""
        self.expect(chunks)
        content = np.empty(sum(chunk.size for chunk in chunks), np.uint8)
        for chunk, targets in zip(chunks, codec.split([content]), strict=True):
            self.read_into(chunk, targets)
        return content.tobytes()

    def each(
        self, read: Callable[[Chunk], object], chunks: Sequence[Chunk], progress: Progress | None
    ) -> None:
        """Call `read` on every chunk, in parallel."""

        def work(chunk: Chunk) -> int:
            read(chunk)
            return chunk.size

        self.expect(chunks)
        done, total = 0, sum(chunk.size for chunk in chunks)
        for size in parallel.ordered(work, chunks, self.threads, ahead=self.threads):
            done += size
            if progress:
                progress(done, total)


@dataclass(frozen=True, slots=True)
class Located:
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

    def segments(self) -> list[list[int]]:
        """Its prompt, checked against its step keys."""
        state = self.artifact.state
        segments = schedule.unpack_segments(self.source.content(state.tokens.chunks), state.tokens.segments)
        state.check_steps(segments)
        return segments

    def verify_chunks(self, progress: Progress | None = None) -> None:
        self.source.each(self.source.check, self.artifact.chunks, progress)
        if self.artifact.kind == "state":
            self.segments()
