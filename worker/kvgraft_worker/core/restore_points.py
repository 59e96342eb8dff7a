"""Which parts of which steps a deposit stores, and which of them a graft needs.

Full attention needs every step's rows. A recurrent layer needs one snapshot, and a sliding window only its
last rows, so those are stored only for the schedule's restore points.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from kvgraft.formats.manifest import Part, StateManifest, StoredStep
from kvgraft.formats.schedule import Step
from kvgraft_worker.base.engine import StepPart


@dataclass(frozen=True, slots=True)
class StepsAtHand:
    """A prompt's first steps, from an artifact or from memory."""

    parts: Sequence[Part]
    steps: Sequence[StoredStep]


State: TypeAlias = StateManifest | StepsAtHand


def to_store(layout: Sequence[Part], steps: Sequence[Step]) -> list[list[bool]]:
    """Tell, for each step, whether each part is stored."""

    def is_stored(part: Part, step: Step, next_point: int) -> bool:
        if part.mode == "snapshot":
            return step.is_restore_point
        return not part.window or next_point - step.end < part.window - 1

    found = []
    next_point = steps[-1].end
    for step in reversed(steps):
        if step.is_restore_point:
            next_point = step.end
        found.append([is_stored(part, step, next_point) for part in layout])
    return found[::-1]


def _steps_needed(state: State, part: Part, count: int) -> range:
    """Return the steps whose `part` the model needs, to go on after `count` steps."""
    if part.mode == "snapshot":
        return range(count - 1, count)
    if part.window is None:
        return range(count)
    first = count
    rows = 0
    while first and rows < part.window - 1:
        first -= 1
        rows += state.steps[first].tokens
    return range(first, count)


def nearest(state: State, limit: int) -> int:
    """Return the most steps, up to `limit`, after which the model can go on from what `state` holds."""
    sparse = [(index, part) for index, part in enumerate(state.parts) if part.window or part.mode != "append"]

    def holds(count: int) -> bool:
        needed = ((step, index) for index, part in sparse for step in _steps_needed(state, part, count))
        return all(state.steps[step].parts[index] for step, index in needed)

    return next(filter(holds, range(limit, 0, -1)), 0)


def needed(state: State, count: int) -> list[StepPart]:
    """Return the parts that a graft of `count` steps reads, in order."""
    ranges = [_steps_needed(state, part, count) for part in state.parts] if count else []
    starts = accumulate((step.tokens for step in state.steps), initial=0)
    return [
        StepPart(number, index, start, step.tokens, step.parts[index])
        for number, (step, start) in enumerate(zip(state.steps[:count], starts, strict=False))
        for index, steps in enumerate(ranges)
        if number in steps
    ]


def owed_to_registry(steps: range, needed: Set[int], fetched: Set[int]) -> list[int]:
    """Return those of a graft's steps that the worker's memory could not supply.

    A step of which no part is `needed` lies behind a window or a snapshot, and so comes from where that does.
    """
    if fetched.isdisjoint(steps):
        return []
    return [step for step in steps if step in fetched or step not in needed]
