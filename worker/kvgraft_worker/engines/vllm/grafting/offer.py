"""Trusted state that a request could graft, from an artifact or from its caller's conversation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self

from kvgraft.base.digest import Digest
from kvgraft.connection.lookup import Match
from kvgraft.formats.manifest import Chunk, StoredStep
from kvgraft.transfer.packs import BundlePlace
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft_worker.core import restore_points
from kvgraft_worker.core.restore_points import StepsAtHand
from kvgraft_worker.engines.vllm.grafting.lineage import Lineage
from kvgraft_worker.engines.vllm.identity import Rank


@dataclass(frozen=True, slots=True)
class Maker:
    """A kind of machine, and the kind of state that it made. Each is checked by itself."""

    machine: Digest | None = None
    """None for exact state, which only this server's twins make."""
    hardware: str = field(default="", compare=False)

    def __str__(self) -> str:
        return (
            f"served state from {self.machine.short} ({self.hardware:.80})" if self.machine else "exact state"
        )


@dataclass(frozen=True, slots=True)
class PackedAt:
    """Where a conversation has a chunk."""

    turn: Digest
    place: BundlePlace


@dataclass(frozen=True, slots=True)
class StateOffer:
    """The stored steps with which a prompt starts."""

    namespace: str
    by_rank: Sequence[StepsAtHand]
    """Each has the same number of steps."""
    has_drafts: bool
    makers: Sequence[frozenset[Maker]]
    """For each step."""
    lineage: Lineage
    resolved: ArtifactWithSource | None = None
    """None for a conversation."""
    packed: Mapping[Chunk, PackedAt] = field(default_factory=dict)
    last_turn: Digest | None = None
    """That of the first rank's conversation."""

    @classmethod
    def of_artifact(cls, match: Match, ranks: Sequence[Rank]) -> Self:
        artifact = match.resolved.artifact
        steps = artifact.state.steps[: match.steps]
        starts = list(accumulate((len(rank.parts) for rank in ranks), initial=0))

        def share(number: int) -> StepsAtHand:
            own = slice(starts[number], starts[number + 1])
            return StepsAtHand(
                ranks[number].parts, [StoredStep(s.key, s.tokens, s.parts[own]) for s in steps]
            )

        return cls(
            namespace=match.resolved.namespace,
            by_rank=[share(rank.leader) for rank in ranks],
            has_drafts=has_drafts(ranks),
            makers=[frozenset([Maker()])] * len(steps),
            lineage=Lineage(artifacts=frozenset([artifact.digest])),
            resolved=match.resolved,
        )

    def nearest(self, limit: int) -> int:
        """Return the most steps, up to `limit`, after which every rank can go on."""
        count = max(min(limit, len(self.makers) - self.has_drafts), 0)
        while (fewer := min(restore_points.nearest(state, count) for state in self.by_rank)) < count:
            count = fewer
        return count

    def needed(self, count: int, first: int) -> Iterator[Iterator[Chunk]]:
        """Yield, for each rank, about the chunks that a graft of `count` steps reads from the `first` on."""
        for state in self.by_rank:
            parts = restore_points.needed(state, count)
            yield (chunk for part in parts if part.step >= first for chunk in part.chunks)

    def places_of(self, chunks: Iterable[Chunk]) -> dict[Chunk, PackedAt]:
        return {chunk: self.packed[chunk] for chunk in chunks} if self.packed else {}


def has_drafts(ranks: Sequence[Rank]) -> bool:
    return any(group.is_draft for rank in ranks for group in rank.groups)
