"""The scheduler's running of self-checks: the step is computed, loaded into spare blocks, and compared."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvgraft_worker.engines.vllm.grafting import planning
from kvgraft_worker.engines.vllm.grafting.block_watch import BlockWatch
from kvgraft_worker.engines.vllm.grafting.finder import log
from kvgraft_worker.engines.vllm.grafting.messages import (
    Ending,
    LoadOutcome,
    LoadRequest,
    NamedAdapter,
    Orders,
)
from kvgraft_worker.engines.vllm.grafting.offer import StateOffer
from kvgraft_worker.engines.vllm.grafting.self_check import SelfCheck, StepCheck
from kvgraft_worker.engines.vllm.groups import NO_BLOCK, CacheGroup
from kvgraft_worker.engines.vllm.identity import Rank


@dataclass(slots=True)
class _Running:
    """A check that has begun."""

    check: StepCheck
    offer: StateOffer
    adapter: NamedAdapter | None
    spare: list[Any] = field(default_factory=list)
    """The blocks that it has taken from vLLM's pool."""
    outcomes: list[LoadOutcome] = field(default_factory=list)


class Checker:
    """Runs checks. `on_failure` hears of one that failed, and whether its maker had been relied on."""

    def __init__(
        self,
        standing: SelfCheck,
        watch: BlockWatch,
        pool: Any,
        groups: Sequence[CacheGroup],
        ranks: Sequence[Rank],
        seconds: float,
        counts: Counter[str],
        on_failure: Callable[[StepCheck, bool], None],
    ) -> None:
        self.standing = standing
        self._watch = watch
        self._pool = pool
        self._groups = groups
        self._ranks = ranks
        self._seconds = seconds
        self._counts = counts
        self._on_failure = on_failure
        self._running: dict[str, _Running] = {}

    @property
    def is_loading(self) -> bool:
        return any(running.spare for running in self._running.values())

    def runs(self, name: str) -> bool:
        return name in self._running

    def begin(self, check: StepCheck, offer: StateOffer, request: Any, adapter: NamedAdapter | None) -> None:
        """Have a request show its own state for the step."""
        name = secrets.token_hex(16)  # Loads go by name, and clients can name their requests.
        self.standing.begin(check)
        self._running[name] = _Running(check, offer, adapter)
        self._watch.watch(name, request, [(check.step, group.table) for group in self._groups], is_check=True)

    def fill(self, orders: Orders) -> None:
        """Order the load of each step that the ranks now have their own copy of."""
        for at, ending in enumerate(orders.endings):
            if running := self._running.get(ending.name):
                if ending.is_whole and (tables := self._spare_tables(running)):
                    orders.loads.append(self._loads(ending.name, running, tables))
                else:
                    orders.endings[at] = Ending(ending.name, is_whole=False)
                    self._end(ending.name)

    def _spare_tables(self, running: _Running) -> dict[int, list[int]] | None:
        """Make block tables that have spare blocks at the step, and none before it."""
        size = running.offer.by_rank[0].steps[0].tokens
        start = running.check.step * size
        tables = {}
        for group in self._groups:
            needed = 1 if group.mode == "snapshot" else size // group.block_size
            if needed > self._pool.get_num_free_blocks():
                return None
            spare = self._pool.get_new_blocks(needed)
            running.spare += spare
            before = 0 if group.has_one_block else (start + size) // group.block_size - needed
            tables[group.table] = [NO_BLOCK] * before + [block.block_id for block in spare]
        return tables

    def _loads(self, name: str, running: _Running, spare: dict[int, list[int]]) -> tuple[LoadRequest, ...]:
        offer = running.offer
        number = running.check.step
        tables = [spare.get(table, []) for table in range(max(spare) + 1)]
        loads = []
        for rank, state in zip(self._ranks, offer.by_rank, strict=True):
            planned = planning.plan(
                state.steps, number + 1, rank.groups, tables, number * state.steps[0].tokens
            )
            steps = tuple(step for step in planned if step.chunks)
            packed = offer.places_of(chunk for step in steps for chunk in step.chunks)
            loads.append(
                LoadRequest(
                    name, offer.namespace, steps, self._seconds, packed, running.adapter, is_check=True
                )
            )
        return tuple(loads)

    def hear(self, outcome: LoadOutcome) -> StateOffer | None:
        """Note one rank's outcome. Returns the check's offer if that is damaged."""
        running = self._running[outcome.name]
        running.outcomes.append(outcome)
        if len(running.outcomes) == len(self._ranks):
            self._end(outcome.name)
        return running.offer if outcome.reason and outcome.reason.kind == "damaged" else None

    def _end(self, name: str) -> None:
        running = self._running.pop(name)
        check = running.check
        self._pool.free_blocks(running.spare)
        drifts = [outcome.drift for outcome in running.outcomes if outcome.drift]
        worst = max(drifts, key=lambda drift: drift.amount) if len(drifts) == len(self._ranks) else None
        was_relied_on = self.standing.has_passed(check.maker)
        if failure := self.standing.end(check, worst):
            self._counts["checks:failed"] += 1
            log.error("kvgraft: %s", failure.removeprefix("damaged: "))
            self._on_failure(check, was_relied_on)
        elif worst:
            self._counts["checks:passed"] += 1
            say = log.debug if was_relied_on else log.info
            say("kvgraft: %s passed the self-check, with a drift of %.2g", check.maker, worst.amount)
        else:
            self._counts["checks:unfinished"] += 1
            why = next((outcome.reason for outcome in running.outcomes if outcome.reason), None)
            log.info(
                "kvgraft could not finish a self-check of %s: %s",
                check.maker,
                why or "vLLM dropped its request or had no spare blocks",
            )
