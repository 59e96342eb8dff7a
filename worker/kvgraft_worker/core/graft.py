"""Restoring stored steps into a context. Only verified bytes are ever kept."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate

from kvgraft import codec, parallel
from kvgraft.errors import IntegrityError, KvgraftError
from kvgraft.lookup import Match
from kvgraft.manifest import Part, StateManifest
from kvgraft.source import Progress
from kvgraft_worker.base.engine import Context
from kvgraft_worker.core.machine import Machine

_Piece = tuple[int, int]
"""The index of a step, and of one of its parts."""


@dataclass(frozen=True, slots=True)
class Grafted:
    steps: int = 0
    error: KvgraftError | None = None
    """What kept it from being longer."""


def reach(manifest: StateManifest, limit: int) -> int:
    """The most steps, up to `limit`, after which the model can go on: recurrent layers need a snapshot."""
    return next((count for count in range(limit, 0, -1) if all(manifest.steps[count - 1].parts)), 0)


def best(matches: Iterable[Match], limit: int) -> Match | None:
    """Of matches that come longest first, the one that saves the most steps."""
    chosen, saved = None, 0
    for match in matches:
        held = min(match.steps, limit)
        if held <= saved:
            break
        count = reach(match.located.artifact.state, held)
        if count > saved:
            chosen, saved = match, count
        if count == held:
            break
    return chosen


def _needed(manifest: StateManifest, starts: Sequence[int], count: int) -> list[_Piece]:
    def needs(step: int, part: Part) -> bool:
        if part.mode == "snapshot":
            return step == count - 1
        return part.window is None or starts[step + 1] > starts[count] - (part.window - 1)

    return [
        (step, index)
        for step in range(count)
        for index, part in enumerate(manifest.parts)
        if needs(step, part)
    ]


def restore(
    machine: Machine,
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
    manifest, source = match.located.artifact.state, match.located.source
    if manifest.parts != machine.engine.layout:
        return Grafted(0, IntegrityError(f"{match.located.label} does not have this model's layout of state"))
    starts = list(accumulate((step.tokens for step in manifest.steps), initial=0))
    memory, artifact = machine.memory, match.located.artifact
    admitted = memory.admits(artifact.digest, artifact.size)

    def load(piece: _Piece) -> KvgraftError | None:
        step, part = piece
        chunks = manifest.steps[step].parts[part]
        size, label = sum(chunk.size for chunk in chunks), chunks if memory.limit and not signing else None
        slot = context.slot(part, starts[step], manifest.steps[step].tokens, size, label)
        if slot.filled:
            return None
        try:
            for chunk, targets in zip(chunks, codec.split(slot.targets), strict=True):
                if not memory.read_into(chunk, targets):
                    source.read_into(chunk, targets, slot.lasting)
                    if admitted:
                        memory.keep(chunk, targets)
        except KvgraftError as error:
            return error
        slot.keep()
        return None

    loaded: set[_Piece] = set()
    first_error, can_fetch = None, True
    count = reach(manifest, min(match.steps, limit))
    while wanted := [piece for piece in _needed(manifest, starts, count) if piece not in loaded]:
        if not can_fetch:
            count = reach(manifest, min(count - 1, wanted[-1][0]))
            continue
        chunks = (chunk for step, part in wanted for chunk in manifest.steps[step].parts[part])
        source.expect([chunk for chunk in chunks if chunk not in memory])
        with closing(parallel.ordered(load, wanted, source.threads, ahead=source.threads)) as results:
            for piece, error in zip(wanted, results, strict=True):
                if error:
                    first_error, can_fetch = first_error or error, isinstance(error, IntegrityError)
                    count = reach(manifest, piece[0])
                    break
                loaded.add(piece)
                if progress:
                    progress(starts[piece[0] + 1], starts[count])
    if count:
        try:
            context.resume(starts[count])
        except IntegrityError as error:  # It is what was signed, but the engine cannot read it.
            return Grafted(0, error)
    return Grafted(count, first_error)
