"""Running a prompt: graft what is stored, and compute the rest."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from kvgraft.connection.connection import Connection
from kvgraft.connection.lookup import Match, MissReason, PrefixSearch
from kvgraft.errors import InvalidInput, KvgraftError, KvgraftWarning
from kvgraft.formats import schedule
from kvgraft.formats.schedule import Step
from kvgraft.transfer.source import ArtifactWithSource, ChunkSource, Progress
from kvgraft_worker.base.engine import Context, Logits
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.core import graft, restore_points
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
    grafted = graft.restore(runner, context, Match.of(resolved, steps), len(steps) - 1, progress)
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
        match = graft.best(search, len(steps) - 1)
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
    grafted = graft.restore(runner, context, match, match.steps, progress)
    reason = MissReason.of(grafted.error) if grafted.error else None
    return Hit(
        grafted.steps,
        match.resolved.artifact.digest if grafted.steps else None,
        reason,
        match.resolved.source,
    )


def compute(context: Context, steps: Sequence[Step], progress: Progress | None) -> Logits:
    for step in steps[:-1]:
        context.advance(step.tokens)
        if progress:
            progress(step.end, steps[-1].end)
    return context.run(steps[-1].tokens)
