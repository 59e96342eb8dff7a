"""Finding a prompt's stored steps, and restoring them into a context. Only verified bytes are kept."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from kvgraft.base.moves import Span
from kvgraft.connection.lookup import Match, PrefixSearch
from kvgraft.connection.misses import MissReason
from kvgraft.connection.resolver import Resolver
from kvgraft.errors import IntegrityError, KvgraftError, KvgraftWarning, Unreachable
from kvgraft.formats import schedule
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.manifest import Chunk
from kvgraft.formats.schedule import Step
from kvgraft.transfer.fetching import Attempts
from kvgraft.transfer.source import ArtifactWithSource, ChunkSource, Progress
from kvgraft_worker.base.caller import Caller
from kvgraft_worker.base.engine import Context, StepPart
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.core import recovery, restore_points
from kvgraft_worker.core.chunk_reader import ChunkReading
from kvgraft_worker.core.deadline import Deadline
from kvgraft_worker.core.kept_steps import Origin
from kvgraft_worker.core.model_runner import GraftingRunner
from kvgraft_worker.core.restore_points import State, StepsAtHand
from kvgraft_worker.core.timed_lookup import Found, TimedLookup


@dataclass(frozen=True, slots=True)
class Hit:
    steps: int = 0
    stored: Artifact | None = None
    miss_reason: MissReason | None = None
    source: ChunkSource | None = None
    state: State | None = None
    """What the steps were taken from."""
    from_registry: int = 0
    """How many of their tokens were not in memory."""

    @property
    def artifact(self) -> str | None:
        return self.stored.digest if self.stored else None


FRESH = Hit(miss_reason=MissReason("fresh", "no graft was asked for"))
_TOO_SHORT = Hit(miss_reason=MissReason("nothing stored", "no stored step comes before the prompt's last"))
_FAILURES = ("untrusted", "damaged", "no registry", "deadline")


def graft_named(
    runner: GraftingRunner,
    context: Context,
    steps: Sequence[Step],
    resolved: ArtifactWithSource,
    caller: Caller,
    progress: Progress | None,
) -> Hit:
    """The caller asked for this artifact, so any failure is an error. It may graft all of `steps`."""
    match = Match.of(resolved, steps)
    state = _with_kept_steps(runner, match, steps, caller)
    grafted = restore(runner, context, match, len(steps), progress, state=state)
    if grafted.error:
        raise grafted.error
    if not grafted.steps:
        return _TOO_SHORT
    return Hit(grafted.steps, resolved.artifact, None, resolved.source, state, grafted.from_registry)


def _with_kept_steps(
    runner: GraftingRunner, match: Match, steps: Sequence[Step], caller: Caller
) -> StepsAtHand:
    artifact = match.resolved.artifact
    stored = artifact.state.steps[: min(match.steps, len(steps))]
    return runner.kept.after(
        StepsAtHand(artifact.state.parts, stored), steps, Origin(caller, artifact.digest)
    )


class _MemoryOnly(ChunkSource):
    def attempts(self, chunk: Chunk, target: Span | None, *, long_lived: bool = False) -> Attempts:
        raise KvgraftError("a step left memory while it was being restored")


def _graft_own(runner: GraftingRunner, context: Context, own: StepsAtHand, reason: MissReason | None) -> Hit:
    """Steps that rest on nothing but this worker's own computing."""
    count = restore_points.nearest(own, len(own.steps))
    if not count:
        return Hit(miss_reason=reason)
    with closing(
        ChunkReading(runner.reader, _MemoryOnly(), "", restore_points.needed(own, count), context)
    ) as reading:
        while not reading.ended:
            reading.advance(wait=True)
    if reading.error:
        raise reading.error
    context.resume(sum(step.tokens for step in own.steps[:count]))
    return Hit(count, None, reason if reason and reason.kind in _FAILURES else None, None, own)


def graft_prefix(
    resolver: Resolver,
    namespace: str,
    runner: GraftingRunner,
    context: Context,
    steps: Sequence[Step],
    prompt: Prompt,
    caller: Caller,
    progress: Progress | None,
) -> Hit:
    """Nobody asked for any artifact, so a failure costs only a warning, a short wait and computing."""
    if len(steps) == 1:
        return _TOO_SHORT
    opening = schedule.opening(prompt.segments)
    mine, deadline = runner.fingerprint, Deadline(runner.pace, steps[-1].start, off=runner.always_waits)

    def lookup() -> Match | MissReason:
        search = PrefixSearch(resolver, namespace, mine, steps[:-1], opening)
        return best(search, len(steps) - 1) or search.reason

    found = _look_up(resolver, lookup, deadline)
    runner.follow_purges(resolver.verifier.home)
    own = runner.kept.after(StepsAtHand(runner.engine.layout, ()), steps[:-1], Origin(caller))
    if isinstance(found, MissReason):
        hit = _graft_own(runner, context, own, found)
    else:
        state = _with_kept_steps(runner, found, steps[:-1], caller)
        count, outage = _within_reach(resolver, runner, found, state)
        if restore_points.nearest(own, len(own.steps)) > count:
            hit = _graft_own(runner, context, own, outage)
        else:
            grafted = restore(runner, context, found, count, progress, deadline=deadline, state=state)
            reason = MissReason.of(grafted.error) if grafted.error else outage
            if reason and isinstance(grafted.error, Unreachable):
                _begin_outage(resolver, runner, found, reason, lookup, deadline)
            stored = found.resolved.artifact if grafted.steps else None
            hit = Hit(grafted.steps, stored, reason, found.resolved.source, state, grafted.from_registry)
    if hit.miss_reason and hit.miss_reason.kind in _FAILURES:
        warnings.warn(f"computing instead of grafting: {hit.miss_reason}", KvgraftWarning, stacklevel=5)
    return hit


def _look_up(resolver: Resolver, lookup: Callable[[], Found], deadline: Deadline) -> Found:
    if outage := resolver.registry_breaker.reason():
        return outage
    running = TimedLookup(lookup, resolver.registry_breaker, deadline.allowance)
    if running.has_ended(within=deadline.left):
        return running.result()
    late = f"the registry {resolver.catalog.address}, or its database, did not answer in time"
    reason = MissReason("no registry", late)
    running.give_up(reason, deadline.allowance)
    return reason


def _far(runner: GraftingRunner, match: Match, state: State, count: int) -> list[StepPart]:
    needed = restore_points.needed(state, count)
    return [part for part in needed if not runner.reader.has_near(match.resolved.source, part)]


def _within_reach(
    resolver: Resolver, runner: GraftingRunner, match: Match, state: State
) -> tuple[int, MissReason | None]:
    """How many steps can be had now, and the outage that keeps it from being more."""
    whole = count = restore_points.nearest(state, len(state.steps))
    outage = resolver.bucket_breaker.reason()
    while outage and (missing := _far(runner, match, state, count)):  # What this machine holds still grafts.
        count = restore_points.nearest(state, missing[0].step)
    return count, outage if count < whole else None


def _begin_outage(
    resolver: Resolver,
    runner: GraftingRunner,
    match: Match,
    reason: MissReason,
    lookup: Callable[[], object],
    deadline: Deadline,
) -> None:
    state = match.resolved.artifact.state
    if missing := _far(runner, match, state, usable(match).steps):
        chunks = [chunk for part in missing for chunk in part.chunks]
        worth = runner.pace.seconds(missing[-1].end) - runner.pace.seconds(missing[0].start)
        source = partial(resolver.source, match.resolved.namespace, "graft")
        resolver.bucket_breaker.trip(
            reason, lambda: recovery.transfer_keeps_up(source(), chunks, deadline.allowance, worth)
        )
        # The registry locates chunks, and may carry them. If it is not at fault, this ends at once.
        resolver.registry_breaker.trip(reason, partial(recovery.lookup_is_quick, lookup, deadline.allowance))


@dataclass(frozen=True, slots=True)
class Grafted:
    steps: int = 0
    error: KvgraftError | None = None
    """What kept it from being longer."""
    from_registry: int = 0
    """How many of the steps' tokens were not in memory."""


def usable(match: Match) -> Match:
    """As far as the model can go on from: windows and recurrent state are not stored for every step."""
    return Match(match.resolved, restore_points.nearest(match.resolved.artifact.state, match.steps))


def best(matches: Iterable[Match], limit: int) -> Match | None:
    """Of matches that come longest first, the one that saves the most steps."""
    chosen, saved = None, 0
    for match in matches:
        held = min(match.steps, limit)
        if held <= saved:
            break
        count = restore_points.nearest(match.resolved.artifact.state, held)
        if count > saved:
            chosen, saved = match, count
        if count == held:
            break
    return chosen


def restore(
    runner: GraftingRunner,
    context: Context,
    match: Match,
    limit: int,
    progress: Progress | None = None,
    *,
    signing: bool = False,
    deadline: Deadline | None = None,
    state: State | None = None,
) -> Grafted:
    """Restore up to `limit` steps. If a chunk fails or is late, restore as many as can be had without it.

    Before `signing`, rows that an earlier call left in the model's buffer are not taken on trust.
    `state` is the match's steps, with those after them that are in memory.
    """
    resolved = match.resolved
    state = state or StepsAtHand(resolved.artifact.state.parts, resolved.artifact.state.steps[: match.steps])
    if state.parts != runner.engine.layout:
        return Grafted(0, IntegrityError(f"{resolved.label} does not have this model's layout of state"))
    loading = _Loading(runner, context, resolved, state, deadline, signing)
    first_error, can_fetch = None, True
    count = restore_points.nearest(state, min(len(state.steps), limit))
    while plan := loading.missing(count):
        if not can_fetch:
            count = restore_points.nearest(state, min(count - 1, plan[-1].step))
            continue
        try:
            delivered, error = loading.read(plan, progress)
        finally:
            resolved.source.abandon()
        if not error:
            break
        first_error, can_fetch = first_error or error, isinstance(error, IntegrityError)
        count = restore_points.nearest(state, plan[delivered].step)
    context.resume(loading.tokens_in(count))
    return Grafted(count, first_error, loading.tokens_from_registry(count))


class _Loading:
    """One artifact's parts, on their way into one context."""

    def __init__(
        self,
        runner: GraftingRunner,
        context: Context,
        resolved: ArtifactWithSource,
        state: State,
        deadline: Deadline | None,
        signing: bool,
    ) -> None:
        self._state, self._deadline = state, deadline
        reuse = bool(runner.reader.memory.limit) and not signing
        self._start = partial(
            ChunkReading, runner.reader, resolved.source, resolved.namespace, grafter=context, reuse=reuse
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
        needed = restore_points.needed(self._state, count)
        return [part for part in needed if (part.step, part.part) not in self._loaded]

    def read(
        self, plan: Sequence[StepPart], progress: Progress | None, *, securing: bool = True
    ) -> tuple[int, KvgraftError | None]:
        """Returns how many of the parts the context has, and what stopped the rest."""
        deadline = self._deadline
        try:
            reading = self._start(plan)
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
        """Steps buy time only once they could be used. That may take a window or a snapshot as well."""
        count = restore_points.nearest(self._state, rest[0].step)
        if count <= self._secured:
            return
        self._secured, more = count, self.missing(count)
        if sum(part.size for part in more) * 2 > sum(part.size for part in rest):
            return
        if not more or self.read(more, None, securing=False)[1] is None:
            deadline.secure(self.tokens_in(count))
