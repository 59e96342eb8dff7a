"""Finding a prompt's stored steps, and restoring them into a context. Only verified bytes are kept.

There are two ways in. `graft_named` takes the artifact that the caller asked for, and raises if it fails.
`graft_prefix` looks one up, and settles for fewer steps if the registry or the bucket fails or is slow.
Both load an artifact's steps with `restore`.
"""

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
from kvgraft.transfer.candidate import Candidate
from kvgraft.transfer.source import ArtifactWithSource, ChunkSource, Progress
from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.base.engine import Context, StepPart
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.core import recovery, restore_points
from kvgraft_worker.core.chunk_reader import ChunkReading
from kvgraft_worker.core.deadline import Deadline
from kvgraft_worker.core.kept_steps import StepOrigin
from kvgraft_worker.core.model_runner import GraftingRunner
from kvgraft_worker.core.restore_points import State, StepsAtHand
from kvgraft_worker.core.timed_lookup import Found, TimedLookup


@dataclass(frozen=True, slots=True)
class Hit:
    """What a graft gave a prompt: how many of its first steps, from where, and why not more."""

    steps: int = 0
    stored: Artifact | None = None
    """The artifact that the steps rest on. It is None if this worker computed them all."""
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
"""The kinds of miss that are worth a warning, because something went wrong."""


def graft_named(
    runner: GraftingRunner,
    context: Context,
    steps: Sequence[Step],
    resolved: ArtifactWithSource,
    caller: HashedCaller,
    progress: Progress | None,
) -> Hit:
    """Graft up to all of `steps` from an artifact. The caller asked for it, so any failure is an error."""
    match = Match.of(resolved, steps)
    state = _with_kept_steps(runner, match, steps, caller)
    grafted = restore(runner, context, match, len(steps), progress, state=state)
    if grafted.error:
        raise grafted.error
    if not grafted.steps:
        return _TOO_SHORT
    return Hit(
        steps=grafted.steps,
        stored=resolved.artifact,
        source=resolved.source,
        state=state,
        from_registry=grafted.from_registry,
    )


def _with_kept_steps(
    runner: GraftingRunner, match: Match, steps: Sequence[Step], caller: HashedCaller
) -> StepsAtHand:
    """Return a match's steps, followed by those that this worker computed after them and kept."""
    artifact = match.resolved.artifact
    stored = artifact.state.steps[: min(match.steps, len(steps))]
    return runner.kept.after(
        StepsAtHand(artifact.state.parts, stored), steps, StepOrigin(caller, artifact.digest)
    )


class _MemoryOnly(ChunkSource):
    """The source for kept steps. They exist only in memory, so there is nowhere to fetch them from."""

    def read(self, chunk: Chunk, target: Span | None, *, long_lived: bool = False) -> Candidate:
        raise KvgraftError("a step left memory while it was being restored")


def _graft_kept(
    runner: GraftingRunner, context: Context, kept: StepsAtHand, reason: MissReason | None
) -> Hit:
    """Graft steps that this worker computed by itself, and that rest on no artifact."""
    count = restore_points.nearest(kept, len(kept.steps))
    if not count:
        return Hit(miss_reason=reason)
    parts = restore_points.needed(kept, count)
    with closing(ChunkReading(runner.reader, _MemoryOnly(), "", parts, context)) as reading:
        while not reading.ended:
            reading.advance(wait=True)
    if reading.error:
        raise reading.error
    context.resume(sum(step.tokens for step in kept.steps[:count]))
    failure = reason if reason and reason.kind in _FAILURES else None
    return Hit(steps=count, miss_reason=failure, state=kept)


def graft_prefix(
    resolver: Resolver,
    namespace: str,
    runner: GraftingRunner,
    context: Context,
    steps: Sequence[Step],
    prompt: Prompt,
    caller: HashedCaller,
    progress: Progress | None,
) -> Hit:
    """Graft the longest start of a prompt that the registry or this worker's memory has.

    Nobody asked for any artifact, so a failure costs only a warning, a short wait and computing.
    """
    if len(steps) == 1:
        return _TOO_SHORT
    graftable = steps[:-1]  # State holds no logits, so the last step always runs.
    opening = schedule.opening(prompt.segments)
    fingerprint = runner.fingerprint
    deadline = Deadline(runner.pace, steps[-1].start, off=runner.always_waits)

    def lookup() -> Match | MissReason:
        search = PrefixSearch(resolver, namespace, fingerprint, graftable, opening)
        return best(search, len(graftable)) or search.reason

    found = _look_up(resolver, lookup, deadline)
    # The lookup read the log, which may have told of an erasure.
    runner.follow_purges(resolver.verifier.home)
    kept = runner.kept.after(StepsAtHand(runner.engine.layout, ()), graftable, StepOrigin(caller))
    if isinstance(found, MissReason):
        hit = _graft_kept(runner, context, kept, found)
    else:
        state = _with_kept_steps(runner, found, graftable, caller)
        reachable, outage = _within_reach(resolver, runner, found, state)
        if restore_points.nearest(kept, len(kept.steps)) > reachable:
            hit = _graft_kept(runner, context, kept, outage)
        else:
            grafted = restore(runner, context, found, reachable, progress, deadline=deadline, state=state)
            reason = MissReason.of(grafted.error) if grafted.error else outage
            if reason and isinstance(grafted.error, Unreachable):
                _trip_breakers(resolver, runner, found, reason, lookup, deadline)
            hit = Hit(
                steps=grafted.steps,
                stored=found.resolved.artifact if grafted.steps else None,
                miss_reason=reason,
                source=found.resolved.source,
                state=state,
                from_registry=grafted.from_registry,
            )
    if hit.miss_reason and hit.miss_reason.kind in _FAILURES:
        warnings.warn(f"computing instead of grafting: {hit.miss_reason}", KvgraftWarning, stacklevel=5)
    return hit


def _look_up(resolver: Resolver, lookup: Callable[[], Found], deadline: Deadline) -> Found:
    """Run a lookup until the deadline. While the registry's circuit breaker is open, it is not asked."""
    if outage := resolver.registry_breaker.reason():
        return outage
    running = TimedLookup(lookup, resolver.registry_breaker, deadline.allowance)
    if running.has_ended(within=deadline.left):
        return running.result()
    late = f"the registry {resolver.catalog.address}, or its database, did not answer in time"
    reason = MissReason("no registry", late)
    running.give_up(reason, deadline.allowance)
    return reason


def _parts_to_download(runner: GraftingRunner, match: Match, state: State, count: int) -> list[StepPart]:
    """Return the parts that a graft of `count` steps needs, and that this machine does not hold."""
    needed = restore_points.needed(state, count)
    return [part for part in needed if not runner.reader.has_near(match.resolved.source, part)]


def _within_reach(
    resolver: Resolver, runner: GraftingRunner, match: Match, state: State
) -> tuple[int, MissReason | None]:
    """Return how many steps can be had now, and the bucket's outage if that keeps it from being more."""
    stored = restore_points.nearest(state, len(state.steps))
    outage = resolver.bucket_breaker.reason()
    if not outage:
        return stored, None
    # What this machine holds still grafts, up to the first part that it lacks.
    reachable = stored
    while missing := _parts_to_download(runner, match, state, reachable):
        reachable = restore_points.nearest(state, missing[0].step)
    if reachable < stored:
        return reachable, outage
    return reachable, None


def _trip_breakers(
    resolver: Resolver,
    runner: GraftingRunner,
    match: Match,
    reason: MissReason,
    lookup: Callable[[], object],
    deadline: Deadline,
) -> None:
    """After a download failed, open both circuit breakers, each with the probe that closes it again."""
    state = match.resolved.artifact.state
    if missing := _parts_to_download(runner, match, state, usable(match).steps):
        chunks = [chunk for part in missing for chunk in part.chunks]
        seconds_to_compute = runner.pace.seconds(missing[-1].end) - runner.pace.seconds(missing[0].start)
        source = partial(resolver.source, match.resolved.namespace, "graft")
        resolver.bucket_breaker.trip(
            reason,
            lambda: recovery.transfer_keeps_up(source(), chunks, deadline.allowance, seconds_to_compute),
        )
        # The registry locates chunks, and may carry them. If it is not at fault, this ends at once.
        resolver.registry_breaker.trip(reason, partial(recovery.lookup_is_quick, lookup, deadline.allowance))


@dataclass(frozen=True, slots=True)
class Grafted:
    """How far `restore` got."""

    steps: int = 0
    error: KvgraftError | None = None
    """What kept it from being longer."""
    from_registry: int = 0
    """How many of the steps' tokens were not in memory."""


def usable(match: Match) -> Match:
    """Cut a match back to a restore point, since windows and recurrent state are stored only there."""
    return Match(match.resolved, restore_points.nearest(match.resolved.artifact.state, match.steps))


def best(matches: Iterable[Match], limit: int) -> Match | None:
    """Choose the match that saves the most steps, up to `limit`. `matches` come longest first."""
    chosen = None
    saved = 0
    for match in matches:
        shared = min(match.steps, limit)
        if shared <= saved:  # No later match is longer.
            break
        count = restore_points.nearest(match.resolved.artifact.state, shared)
        if count > saved:
            chosen = match
            saved = count
        if count == shared:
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
            resolved.source.abandon()
        if not error:
            break
        first_error = first_error or error
        # After a damaged chunk the others can still be fetched. After an outage or the deadline they cannot.
        can_fetch = isinstance(error, IntegrityError)
        count = restore_points.nearest(state, plan[delivered].step)
    context.resume(loading.tokens_in(count))
    return Grafted(count, first_error, loading.tokens_from_registry(count))


class _Loading:
    """One artifact's parts, on their way into one context.

    `_loaded` has the step and the number of each part that the context holds. `_fetched_steps` are the steps
    of which some part was not in memory. `_secured` is the most steps that `_secure` has been tried for.
    """

    def __init__(
        self,
        runner: GraftingRunner,
        context: Context,
        resolved: ArtifactWithSource,
        state: State,
        deadline: Deadline | None,
        signing: bool,
    ) -> None:
        self._state = state
        self._deadline = deadline
        reuse = bool(runner.reader.memory.limit) and not signing
        self._start_reading = partial(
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
        """Return the parts that a graft of `count` steps needs, and that the context does not have yet."""
        needed = restore_points.needed(self._state, count)
        return [part for part in needed if (part.step, part.part) not in self._loaded]

    def read(
        self, plan: Sequence[StepPart], progress: Progress | None, *, securing: bool = True
    ) -> tuple[int, KvgraftError | None]:
        """Load parts in order. Return how many of them the context has, and what stopped the rest."""
        deadline = self._deadline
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
