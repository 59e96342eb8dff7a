"""Loading stored steps into a context. Only verified bytes are kept."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Self

from kvgraft.connection.lookup import Match
from kvgraft.connection.misses import MissReason
from kvgraft.errors import IntegrityError, KvgraftError
from kvgraft.formats.artifact import Artifact
from kvgraft.transfer.source import ChunkSource, Progress
from kvgraft_worker.base.engine import Context, StepPart
from kvgraft_worker.core import restore_points
from kvgraft_worker.core.chunk_reader import ChunkReading
from kvgraft_worker.core.deadline import Deadline
from kvgraft_worker.core.model_runner import GraftingRunner
from kvgraft_worker.core.restore_points import StepsAtHand


@dataclass(frozen=True, slots=True)
class Supply:
    """Trusted steps that a prompt starts with, and where their chunks are."""

    state: StepsAtHand
    source: ChunkSource
    namespace: str
    label: str
    artifact: Artifact | None
    """The artifact that has its first steps. A conversation may start from none."""
    rests_on: str | None
    """The digest of the artifact or turn that must be trusted to use what is computed after it."""
    outage: MissReason | None = None
    """If set, only what this machine holds of it can be had now."""

    @classmethod
    def of(cls, match: Match) -> Self:
        resolved = match.resolved
        artifact = resolved.artifact
        state = StepsAtHand(artifact.state.parts, artifact.state.steps[: match.steps])
        return cls(state, resolved.source, resolved.namespace, resolved.label, artifact, artifact.digest)


@dataclass(frozen=True, slots=True)
class Grafted:
    """How far `restore` got."""

    steps: int = 0
    error: KvgraftError | None = None
    """What kept it from being longer."""
    from_registry: int = 0
    """How many of the steps' tokens were not in memory."""


def restore(
    runner: GraftingRunner,
    context: Context,
    supply: Supply,
    limit: int,
    progress: Progress | None = None,
    *,
    signing: bool = False,
    deadline: Deadline | None = None,
) -> Grafted:
    """Restore up to `limit` steps. If a chunk fails or is late, restore as many as can be had without it.

    Before `signing`, rows that an earlier call left in the model's buffer are not taken on trust.
    """
    state = supply.state
    if state.parts != runner.engine.layout:
        return Grafted(0, IntegrityError(f"{supply.label} does not have this model's layout of state"))
    loading = _Loading(runner, context, supply, deadline, signing)
    first_error = None
    can_fetch = True
    count = restore_points.nearest(state, min(len(state.steps), limit))
    while plan := loading.missing(count):
        if not can_fetch:
            # Step back until the context already has every part that is needed.
            count = restore_points.nearest(state, min(count - 1, plan[-1].step))
            continue
        try:
            delivered, error = loading.read(plan, progress)
        finally:
            supply.source.abandon()
        if not error:
            break
        first_error = first_error or error
        # After a damaged chunk the others can still be fetched. After an outage or the deadline they cannot.
        can_fetch = isinstance(error, IntegrityError)
        count = restore_points.nearest(state, plan[delivered].step)
    context.resume(loading.tokens_in(count))
    return Grafted(count, first_error, loading.tokens_from_registry(count))


class _Loading:
    """One supply's parts, on their way into one context.

    `_loaded` has the step and the number of each part that the context holds. `_fetched_steps` are the steps
    of which some part was not in memory. `_secured` is the most steps that `_secure` has been tried for.
    """

    def __init__(
        self,
        runner: GraftingRunner,
        context: Context,
        supply: Supply,
        deadline: Deadline | None,
        signing: bool,
    ) -> None:
        self._state = supply.state
        self._deadline = deadline
        self._memory = runner.reader.memory
        reuse = bool(self._memory.limit) and not signing
        self._start_reading = partial(
            ChunkReading, runner.reader, supply.source, supply.namespace, grafter=context, reuse=reuse
        )
        self._loaded: set[tuple[int, int]] = set()
        self._fetched_steps: set[int] = set()
        self._secured = 0

    def tokens_in(self, count: int) -> int:
        return sum(step.tokens for step in self._state.steps[:count])

    def tokens_from_registry(self, count: int) -> int:
        needed = {part.step for part in restore_points.needed(self._state, count)}
        owed = restore_points.owed_to_registry(range(count), needed, self._fetched_steps)
        return sum(self._state.steps[number].tokens for number in owed)

    def missing(self, count: int) -> list[StepPart]:
        """Return the parts that a graft of `count` steps needs, and that the context does not have yet."""
        needed = restore_points.needed(self._state, count)
        return [part for part in needed if (part.step, part.part) not in self._loaded]

    def read(
        self, plan: Sequence[StepPart], progress: Progress | None, *, securing: bool = True
    ) -> tuple[int, KvgraftError | None]:
        """Load parts in order. Return how many of them the context has, and what stopped the rest."""
        # A slow lookup may have used the deadline up, and what is in memory is worth having all the same.
        is_in_memory = all(self._memory.get(chunk) is not None for part in plan for chunk in part.chunks)
        deadline = None if is_in_memory else self._deadline
        try:
            reading = self._start_reading(plan)
        except IntegrityError as error:
            return 0, error
        with closing(reading):
            while not reading.ended:
                if deadline and securing and deadline.is_running_out:
                    self._secure(deadline, plan[reading.delivered :])
                reading.allow(deadline.left if deadline else math.inf)
                if reading.advance(wait=True):
                    part = plan[reading.delivered - 1]
                    self._loaded.add((part.step, part.part))
                    if progress:
                        progress(part.end, plan[-1].end)
        self._fetched_steps.update(plan[place].step for place in reading.fetched_parts)
        return reading.delivered, reading.error

    def _secure(self, deadline: Deadline, rest: Sequence[StepPart]) -> None:
        """Win more time from the deadline, by making the steps that have arrived usable.

        Steps buy time only once the model could go on from them. That may take a window or a snapshot as
        well.
        """
        count = restore_points.nearest(self._state, rest[0].step)
        if count <= self._secured:
            return
        self._secured = count
        extra = self.missing(count)
        # The detour is not worth more than half of what is left to load anyway.
        if sum(part.size for part in extra) * 2 > sum(part.size for part in rest):
            return
        if extra:
            _, error = self.read(extra, None, securing=False)
            if error is not None:
                return
        deadline.secure(self.tokens_in(count))
