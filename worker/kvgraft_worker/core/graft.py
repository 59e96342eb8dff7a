"""Restoring stored steps into a context. Only verified bytes are ever kept."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass

from kvgraft.connection.lookup import Match
from kvgraft.errors import IntegrityError, KvgraftError
from kvgraft.transfer.source import Progress
from kvgraft_worker.base.engine import Context
from kvgraft_worker.core import restore_points
from kvgraft_worker.core.chunk_reader import ChunkReading
from kvgraft_worker.core.model_runner import GraftingRunner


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
