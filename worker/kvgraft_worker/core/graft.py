"""Finding a prompt's stored steps, and choosing which of them to restore.

There are two ways in. `graft_named` takes the artifact that the caller asked for, and raises if it fails.
`graft_prefix` looks one up, and settles for fewer steps if the registry or the bucket fails or is slow.
So does `graft_conversation`, which goes on after a named artifact.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from kvgraft.base.moves import Span
from kvgraft.connection.lookup import Match, PrefixSearch
from kvgraft.connection.misses import MissReason
from kvgraft.connection.resolver import Resolver
from kvgraft.errors import KvgraftError, KvgraftWarning, Unreachable
from kvgraft.formats import schedule
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.manifest import Chunk
from kvgraft.formats.schedule import Step
from kvgraft.transfer.candidate import Candidate
from kvgraft.transfer.packs import PackGone
from kvgraft.transfer.source import ArtifactWithSource, ChunkSource, Progress
from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.base.engine import Context, StepPart
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.core import recovery, restore_points, timed_lookup
from kvgraft_worker.core.chunk_reader import ChunkReading
from kvgraft_worker.core.deadline import Deadline
from kvgraft_worker.core.kept_steps import StepOrigin
from kvgraft_worker.core.model_runner import GraftingRunner
from kvgraft_worker.core.restore_points import State, StepsAtHand
from kvgraft_worker.core.restoring import Grafted, Supply, restore


@dataclass(frozen=True, slots=True)
class Hit:
    """What a graft gave a prompt: how many of its first steps, from where, and why not more."""

    steps: int = 0
    stored: Artifact | None = None
    """The artifact that has the first of the steps, if any has."""
    rests_on: str | None = None
    """As in `Supply`. It is None if this worker computed all the steps."""
    miss_reason: MissReason | None = None
    source: ChunkSource | None = None
    state: State | None = None
    """What the steps were taken from."""
    from_registry: int = 0
    """How many of their tokens were not in memory."""

    @property
    def artifact(self) -> str | None:
        return self.stored.digest if self.stored else None


class CallersConversation(Protocol):
    """The stored conversation that one prompt may go on from."""

    def look_up(self, offered: Artifact | None, deadline: Deadline) -> None:
        """Find it, without failing. `offered` is an artifact that has just been found trusted."""

    def supply(self) -> Supply | None:
        """Return the prompt's steps that it has."""


@dataclass(frozen=True, slots=True)
class _Reach:
    """How many of a supply's steps can be had now, and the outage that keeps it from being more."""

    supply: Supply
    steps: int
    outage: MissReason | None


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
    supply = _with_kept_steps(runner, Supply.of(Match.of(resolved, steps)), steps, caller)
    grafted = restore(runner, context, supply, len(steps), progress)
    if grafted.error:
        raise grafted.error
    return _hit(supply, grafted, None) if grafted.steps else _TOO_SHORT


def graft_conversation(
    resolver: Resolver,
    runner: GraftingRunner,
    context: Context,
    steps: Sequence[Step],
    named: ArtifactWithSource,
    conversation: CallersConversation,
    caller: HashedCaller,
    progress: Progress | None,
) -> Hit | None:
    """Graft a stored conversation, if that gets further than `graft_named` would.

    Otherwise it returns None. The context may then hold a part of it, and is of no more use.
    """
    graftable = steps[:-1]
    deadline = Deadline(runner.pace, steps[-1].start, off=runner.always_waits)
    conversation.look_up(named.artifact, deadline)
    runner.follow_purges(resolver.verifier.home)
    supply = conversation.supply()
    if supply is None:
        return None
    without = _with_kept_steps(runner, Supply.of(Match.of(named, graftable)), graftable, caller).state
    least = restore_points.nearest(without, len(without.steps))
    reach = _reach(resolver, runner, _with_kept_steps(runner, supply, graftable, caller))
    if reach.steps <= least:
        return None
    hit = _graft_reach(resolver, runner, context, reach, progress, deadline, None)
    return _after_warning(hit) if hit.steps > least else None


def graft_prefix(
    resolver: Resolver,
    namespace: str,
    runner: GraftingRunner,
    context: Context,
    steps: Sequence[Step],
    prompt: Prompt,
    conversation: CallersConversation | None,
    caller: HashedCaller,
    progress: Progress | None,
) -> Hit:
    """Graft the longest start of a prompt that an artifact, a conversation or this worker's memory has.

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

    found = timed_lookup.until_deadline(resolver, lookup, deadline)
    miss = found if isinstance(found, MissReason) else None
    supplies = [Supply.of(found)] if isinstance(found, Match) else []
    if conversation:
        conversation.look_up(supplies[0].artifact if supplies else None, deadline)
    # The lookups read the log, which may have told of an erasure.
    runner.follow_purges(resolver.verifier.home)
    if conversation and (supply := conversation.supply()):
        supplies.append(supply)

    reaches = [
        _reach(resolver, runner, _with_kept_steps(runner, each, graftable, caller)) for each in supplies
    ]
    reach = max(reaches, key=lambda each: each.steps, default=None)
    kept = runner.kept.after(StepsAtHand(runner.engine.layout, ()), graftable, StepOrigin(caller))
    if reach is None or restore_points.nearest(kept, len(kept.steps)) > reach.steps:
        return _after_warning(_graft_kept(runner, context, kept, (reach and reach.outage) or miss))
    hit = _graft_reach(resolver, runner, context, reach, progress, deadline, lookup)
    if miss and not hit.miss_reason and (not hit.steps or miss.kind in _FAILURES):
        hit = replace(hit, miss_reason=miss)
    return _after_warning(hit)


def _after_warning(hit: Hit) -> Hit:
    if hit.miss_reason and hit.miss_reason.kind in _FAILURES:
        warnings.warn(f"computing instead of grafting: {hit.miss_reason}", KvgraftWarning, stacklevel=6)
    return hit


def _hit(supply: Supply, grafted: Grafted, reason: MissReason | None) -> Hit:
    return Hit(
        steps=grafted.steps,
        stored=supply.artifact if grafted.steps else None,
        rests_on=supply.rests_on if grafted.steps else None,
        miss_reason=reason,
        source=supply.source,
        state=supply.state,
        from_registry=grafted.from_registry,
    )


def _with_kept_steps(
    runner: GraftingRunner, supply: Supply, steps: Sequence[Step], caller: HashedCaller
) -> Supply:
    """Return a supply of at most `steps`, with those that this worker computed after its own and kept."""
    return replace(supply, state=runner.kept.after(supply.state, steps, StepOrigin(caller, supply.rests_on)))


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


def _graft_reach(
    resolver: Resolver,
    runner: GraftingRunner,
    context: Context,
    reach: _Reach,
    progress: Progress | None,
    deadline: Deadline,
    lookup: Callable[[], object] | None,
) -> Hit:
    """Restore what is within reach. If a download fails, the bucket and the registry are left alone."""
    grafted = restore(runner, context, reach.supply, reach.steps, progress, deadline=deadline)
    if isinstance(grafted.error, PackGone):
        reason = None if grafted.steps else MissReason("nothing stored", str(grafted.error))
        return _hit(reach.supply, grafted, reason)
    reason = MissReason.of(grafted.error) if grafted.error else reach.outage
    if reason and isinstance(grafted.error, Unreachable):
        _trip_breakers(resolver, runner, reach, reason, lookup, deadline)
    return _hit(reach.supply, grafted, reason)


def _parts_to_download(runner: GraftingRunner, supply: Supply, count: int) -> list[StepPart]:
    """Return the parts that a graft of `count` steps needs, and that this machine does not hold."""
    needed = restore_points.needed(supply.state, count)
    return [part for part in needed if not runner.reader.has_near(supply.source, part)]


def _reach(resolver: Resolver, runner: GraftingRunner, supply: Supply) -> _Reach:
    state = supply.state
    stored = restore_points.nearest(state, len(state.steps))
    outage = supply.outage or resolver.bucket_breaker.reason()
    if not outage:
        return _Reach(supply, stored, None)
    # What this machine holds still grafts, up to the first part that it lacks.
    reachable = stored
    while missing := _parts_to_download(runner, supply, reachable):
        reachable = restore_points.nearest(state, missing[0].step)
    return _Reach(supply, reachable, outage if reachable < stored else None)


def _trip_breakers(
    resolver: Resolver,
    runner: GraftingRunner,
    reach: _Reach,
    reason: MissReason,
    lookup: Callable[[], object] | None,
    deadline: Deadline,
) -> None:
    """After a download failed, open the circuit breakers, each with the probe that closes it again."""
    missing = _parts_to_download(runner, reach.supply, reach.steps)
    if not missing:
        return
    chunks = [chunk for part in missing for chunk in part.chunks]
    worth = runner.pace.seconds(missing[-1].end) - runner.pace.seconds(missing[0].start)
    is_back = partial(recovery.transfer_keeps_up, reach.supply.source, chunks, deadline.allowance, worth)
    resolver.bucket_breaker.trip(reason, is_back)
    if lookup:
        # The registry locates chunks, and may carry them. If it is not at fault, this ends at once.
        resolver.registry_breaker.trip(reason, partial(recovery.lookup_is_quick, lookup, deadline.allowance))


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
