"""Finding a prompt's stored steps, and restoring them into a context. Only verified bytes are kept."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

from kvgraft.connection.connection import Connection
from kvgraft.connection.lookup import Match, MissReason, PrefixSearch
from kvgraft.errors import IntegrityError, InvalidInput, KvgraftError, KvgraftWarning
from kvgraft.formats import schedule
from kvgraft.formats.schedule import Step
from kvgraft.transfer.source import ArtifactWithSource, ChunkSource, Progress
from kvgraft_worker.base.engine import Context
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.core import restore_points
from kvgraft_worker.core.chunk_reader import ChunkReading
from kvgraft_worker.core.model_runner import GraftingRunner


@dataclass(frozen=True, slots=True)
class Hit:
    steps: int = 0
    artifact: str | None = None
    miss_reason: MissReason | None = None
    source: ChunkSource | None = None


FRESH = Hit(miss_reason=MissReason("fresh", "no graft was asked for"))
_TOO_SHORT = Hit(miss_reason=MissReason("nothing stored", "no stored step comes before the prompt's last"))


def graft_named(
    runner: GraftingRunner,
    context: Context,
    steps: Sequence[Step],
    resolved: ArtifactWithSource,
    progress: Progress | None,
) -> Hit:
    """The caller asked for this artifact, so any failure is an error."""
    # The last step always runs: state holds no logits.
    grafted = restore(runner, context, Match.of(resolved, steps), len(steps) - 1, progress)
    if grafted.error:
        raise grafted.error
    return (
        Hit(grafted.steps, resolved.artifact.digest, None, resolved.source) if grafted.steps else _TOO_SHORT
    )


def graft_prefix(
    connection: Connection,
    namespace: str,
    runner: GraftingRunner,
    context: Context,
    steps: Sequence[Step],
    prompt: Prompt,
    progress: Progress | None,
) -> Hit:
    """Nobody asked for any artifact, so a failure costs only a warning and the time to compute."""
    if len(steps) == 1:
        return _TOO_SHORT
    opening, formats = schedule.opening(prompt.segments), restore_points.formats(runner.engine.layout)
    search = PrefixSearch(connection, namespace, runner.fingerprint, steps[:-1], opening, formats=formats)
    try:
        match = best(search, len(steps) - 1)
    except InvalidInput:
        raise  # A broken trust file is the user's to mend, and would otherwise make every call a miss.
    except KvgraftError as error:
        hit = Hit(miss_reason=MissReason.of(error))
    else:
        hit = (
            Hit(miss_reason=search.reason)
            if match is None
            else _graft_match(runner, context, match, progress)
        )
    if hit.miss_reason and hit.miss_reason.kind in ("untrusted", "damaged", "no registry"):
        warnings.warn(f"computing instead of grafting: {hit.miss_reason}", KvgraftWarning, stacklevel=4)
    return hit


def _graft_match(runner: GraftingRunner, context: Context, match: Match, progress: Progress | None) -> Hit:
    grafted = restore(runner, context, match, match.steps, progress)
    reason = MissReason.of(grafted.error) if grafted.error else None
    return Hit(
        grafted.steps,
        match.resolved.artifact.digest if grafted.steps else None,
        reason,
        match.resolved.source,
    )


@dataclass(frozen=True, slots=True)
class Grafted:
    steps: int = 0
    error: KvgraftError | None = None
    """What kept it from being longer."""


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
) -> Grafted:
    """Restore up to `limit` steps. If a chunk fails, restore as many as can be had without it.

    Before `signing`, rows that an earlier call left in the model's buffer are not taken on trust.
    """
    resolved, state = match.resolved, match.resolved.artifact.state
    if state.parts != runner.engine.layout:
        return Grafted(0, IntegrityError(f"{resolved.label} does not have this model's layout of state"))
    loaded: set[tuple[int, int]] = set()
    first_error, can_fetch = None, True
    count = restore_points.nearest(state, min(match.steps, limit))
    while plan := [
        part for part in restore_points.needed(state, count) if (part.step, part.part) not in loaded
    ]:
        if not can_fetch:
            count = restore_points.nearest(state, min(count - 1, plan[-1].step))
            continue
        reuse = bool(runner.reader.memory.limit) and not signing
        reading = ChunkReading(runner.reader, resolved.source, resolved.namespace, plan, context, reuse=reuse)
        with closing(reading):
            while reading.advance(wait=True):
                if progress:
                    progress(plan[reading.delivered - 1].end, plan[-1].end)
        loaded.update((part.step, part.part) for part in plan[: reading.delivered])
        if not reading.error:
            break
        first_error, can_fetch = first_error or reading.error, isinstance(reading.error, IntegrityError)
        count = restore_points.nearest(state, plan[reading.delivered].step)
    context.resume(sum(step.tokens for step in state.steps[:count]))
    return Grafted(count, first_error)
