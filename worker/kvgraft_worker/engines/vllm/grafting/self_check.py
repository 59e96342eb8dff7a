"""Which state this server has compared with its own, and so may rely on.

A hash cannot show that good bytes went to the wrong place. So a real request computes a stored step, the
ranks load that step into spare blocks as any graft would, and compare the two.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from kvgraft.connection.misses import MissReason
from kvgraft_worker.engines.vllm.grafting.messages import Drift
from kvgraft_worker.engines.vllm.grafting.offer import Maker, StateOffer

TOLERANCE = 0.25
"""docs/self-check.md has the measurements on either side of it."""
_SAMPLE_EVERY = 100


@dataclass(frozen=True, slots=True)
class StepCheck:
    """A stored step that a request is to compute."""

    maker: Maker
    step: int


@dataclass(frozen=True, slots=True)
class Clearance:
    """How many of an offer's steps a request may graft."""

    steps: int = 0
    check: StepCheck | None = None
    refusal: MissReason | None = None


class SelfCheck:
    """The standing of each maker.

    The first step has no position to get wrong. It is checked only where there is no other, and then clears
    nothing but first steps. `_grafts` counts each maker's since its last check.
    """

    def __init__(self, tolerance: float, *, has_sparse_parts: bool) -> None:
        self._tolerance = tolerance
        self._has_sparse_parts = has_sparse_parts
        self._passed: dict[Maker, Literal["first step", "all"]] = {}
        self._failed: dict[Maker, MissReason] = {}
        self._under_way: set[Maker] = set()
        self._grafts: Counter[Maker] = Counter()

    def has_passed(self, maker: Maker) -> bool:
        return maker in self._passed

    def clear(self, offer: StateOffer, count: int, held: int) -> Clearance:
        """Decide on a graft of `count` steps, after `held` tokens. This changes nothing."""
        size = offer.by_rank[0].steps[0].tokens
        supplied: dict[Maker, list[int]] = {}
        for number in range(held // size, count + offer.has_drafts):
            for maker in offer.makers[number]:
                supplied.setdefault(maker, []).append(number)
        if failed := supplied.keys() & self._failed.keys():
            return Clearance(0, refusal=self._failed[failed.pop()])

        def computable(maker: Maker) -> list[int]:
            is_free = maker not in self._under_way
            return [number for number in supplied[maker] if is_free and held <= number * size < count * size]

        unchecked = [
            maker
            for maker in supplied
            if not self._covers(maker, [n for n in supplied[maker] if n < count] or supplied[maker])
        ]
        if unchecked:
            checks = (
                StepCheck(maker, self._soonest(steps)) for maker in unchecked if (steps := computable(maker))
            )
            return Clearance(0, next(checks, None))
        for maker in offer.makers[count - 1]:
            if self._grafts[maker] >= _SAMPLE_EVERY and count - 1 in computable(maker):
                return Clearance(offer.nearest(count - 1), StepCheck(maker, count - 1))
        return Clearance(count)

    def _covers(self, maker: Maker, steps: list[int]) -> bool:
        return self._passed.get(maker) == "all" or (maker in self._passed and steps == [0])

    def _soonest(self, steps: list[int]) -> int:
        """Windows and recurrent state are stored only near the end. Otherwise one pass can settle it."""
        later = [number for number in steps if number] or steps
        return later[-1 if self._has_sparse_parts else 0]

    def note_graft(self, offer: StateOffer, count: int) -> None:
        self._grafts.update(offer.makers[count - 1])

    def begin(self, check: StepCheck) -> None:
        self._under_way.add(check.maker)

    def end(self, check: StepCheck, drift: Drift | None) -> MissReason | None:
        """Record a check, which has no `drift` if it could not compare. Returns why it failed, if it did."""
        maker = check.maker
        self._under_way.discard(maker)
        if drift is None:
            return None
        self._grafts[maker] = 0
        if drift.amount <= self._tolerance:
            if check.step or maker not in self._passed:
                self._passed[maker] = "all" if check.step else "first step"
            return None
        self._failed[maker] = MissReason(
            "damaged",
            f"{maker} failed the self-check, and is not grafted until vLLM restarts: in {drift.layer} its "
            f"drift from this server's own is {drift.amount:.2g}, where {self._tolerance:g} is allowed",
        )
        return self._failed[maker]
