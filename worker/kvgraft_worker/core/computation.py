"""Running steps on this thread, while other threads receive, hash and keep the chunks of the steps before."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from kvgraft import parallel
from kvgraft.digest import Bytes, Digest
from kvgraft.manifest import Chunk, Part, StoredStep
from kvgraft.schedule import Step
from kvgraft.source import Progress
from kvgraft_worker.base.engine import Exporter, PendingChunk, require_numbers


@dataclass(frozen=True, slots=True)
class Place:
    """Which chunk of which part of which of the steps that are run."""

    step: int
    part: int
    chunk: int


Keep = Callable[[Place, Sequence[Bytes]], Chunk]
"""Takes a chunk's content, on any thread, and returns its name."""


class Computation:
    def __init__(self, exporter: Exporter, layout: Sequence[Part], keep: Keep) -> None:
        self._exporter = exporter
        self._layout = layout
        self._keep = keep
        self.logits: Digest | None = None

    def run(
        self, steps: Sequence[Step], wanted: Sequence[Sequence[bool]], progress: Progress | None
    ) -> Generator[StoredStep, None, None]:
        """`wanted` says which parts of each step to keep. Only a few chunks are in hand at a time."""
        parts: list[list[Chunk]] = [[] for _ in self._layout]
        work, threads = self._compute(steps, wanted, progress), parallel.cores()
        with closing(parallel.ordered(self._store, work, threads, ahead=threads)) as results:
            for result in results:
                if isinstance(result, Step):
                    yield StoredStep(result.key, len(result.tokens), tuple(map(tuple, parts)))
                    parts = [[] for _ in self._layout]
                else:
                    parts[result[0]].append(result[1])

    def _compute(
        self, steps: Sequence[Step], wanted: Sequence[Sequence[bool]], progress: Progress | None
    ) -> Iterator[tuple[Place, PendingChunk] | Step]:
        """Each step's chunks, and then the step itself."""
        self._exporter.expect([step.tokens for step in steps])
        for number, (step, parts) in enumerate(zip(steps, wanted, strict=True)):
            if step is steps[-1]:
                logits = self._exporter.run(step.tokens)
                require_numbers(logits.floats())
                self.logits = logits.digest()
            else:
                self._exporter.advance(step.tokens)
            for part in (part for part, want in enumerate(parts) if want):
                for index, pending in enumerate(self._exporter.export(part)):
                    yield Place(number, part, index), pending
            yield step
            if progress:
                progress(step.end, steps[-1].end)

    def _store(self, item: tuple[Place, PendingChunk] | Step) -> tuple[int, Chunk] | Step:
        return item if isinstance(item, Step) else (item[0].part, self._keep(item[0], item[1]()))
