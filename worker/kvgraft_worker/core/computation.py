"""Running steps on this thread, while other threads hash and keep the steps before."""

from collections.abc import Callable, Generator, Iterator, Sequence

from kvgraft import parallel
from kvgraft.digest import Bytes, Digest
from kvgraft.manifest import Chunk, Part, StoredStep
from kvgraft.schedule import Step
from kvgraft.source import Progress
from kvgraft_worker.base.engine import Context, require_numbers

Keep = Callable[[Sequence[Bytes], int], tuple[Chunk, ...]]
"""Takes a part's content and item width, and returns its chunks."""

Content = list[Sequence[Bytes]]
"""The pieces of each part of a step."""


class Computation:
    def __init__(self, context: Context, layout: Sequence[Part], keep: Keep) -> None:
        self._context = context
        self._layout = layout
        self._keep = keep
        self.logits: Digest | None = None

    def run(
        self, steps: Sequence[Step], wanted: Sequence[Sequence[bool]], progress: Progress | None
    ) -> Generator[tuple[StoredStep, Content], None, None]:
        """`wanted` says which parts of each step to keep. Only a few steps are in hand at a time."""

        def compute() -> Iterator[tuple[Step, Content]]:
            self._context.expect([step.tokens for step in steps])
            for step, parts in zip(steps, wanted, strict=True):
                if step is steps[-1]:
                    logits = self._context.run(step.tokens)
                    require_numbers(logits.floats())
                    self.logits = logits.digest()
                else:
                    self._context.advance(step.tokens)
                yield step, [self._context.export(index) if want else [] for index, want in enumerate(parts)]
                if progress:
                    progress(step.end, steps[-1].end)

        def store(computed: tuple[Step, Content]) -> tuple[StoredStep, Content]:
            step, content = computed
            chunks = (
                self._keep(c, part.width) if c else () for c, part in zip(content, self._layout, strict=True)
            )
            return StoredStep(step.key, len(step.tokens), tuple(chunks)), content

        return parallel.ordered(store, compute(), parallel.cores())
