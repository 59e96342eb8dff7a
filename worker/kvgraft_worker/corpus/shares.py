"""Which worker does what, and what came of it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Self, TypeAlias, TypeVar

from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats.artifact import Artifact
from kvgraft.transfer.source import Progress

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class CorpusOutcome:
    """What became of one file of a corpus, or of one tag in a rebuild."""

    status: str
    """`deposited`, `unchanged`, `pruned`, `skipped` or `failed`."""
    file: str | None = None
    """Its path within the folder."""
    tag: str | None = None
    """For a learned prefix, which has none, it is the digest of the artifact that was rebuilt."""
    digest: str | None = None
    tokens: int | None = None
    reason: str | None = None
    """Why it was skipped, or failed."""


OnOutcome: TypeAlias = Callable[[CorpusOutcome], None]


def stored(artifact: Artifact, tag: str | None, file: str | None = None, *, computed: bool) -> CorpusOutcome:
    return CorpusOutcome(
        "deposited" if computed else "unchanged", file, tag, artifact.digest, artifact.tokens
    )


def each(
    items: Collection[T],
    do: Callable[[T], CorpusOutcome],
    told: OnOutcome | None,
    progress: Progress | None = None,
) -> list[CorpusOutcome]:
    outcomes = []
    for item in items:
        outcomes.append(do(item))
        if told:
            told(outcomes[-1])
        if progress:
            progress(len(outcomes), len(items))
    return outcomes


@dataclass(frozen=True, slots=True)
class Share:
    """One worker's part of the work: number `index`, from 0, of `count`."""

    index: int
    count: int

    @classmethod
    def of(cls, shard: tuple[int, int]) -> Self:
        numbers = isinstance(shard, tuple | list) and [type(number) for number in shard] == [int, int]
        if not (numbers and 0 <= shard[0] < shard[1]):
            raise InvalidInput(f"a shard is (I, N) with I from 0 to N-1, such as (0, 4), not {shard!r:.40}")
        return cls(*shard)

    def holds(self, name: str) -> bool:
        """Tell by a name alone whether it is in this share, so that adding another name moves none."""
        return int(Digest.of(name.encode()).hex, 16) % self.count == self.index
