"""Counting what became of requests, for vLLM's metrics and the registry's statistics."""

import math
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

from kvgraft.connection.connection import Connection
from kvgraft.connection.misses import MissReason
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft_worker.core import restore_points
from kvgraft_worker.engines.vllm.grafting import planning
from kvgraft_worker.engines.vllm.grafting.finder import Warnings
from kvgraft_worker.engines.vllm.grafting.messages import LoadOutcome
from kvgraft_worker.engines.vllm.grafting.offer import StateOffer
from kvgraft_worker.engines.vllm.groups import CacheGroup

_ORDINARY = ("nothing stored", "another fingerprint")


@dataclass(frozen=True, slots=True)
class OrderedGraft:
    """A load of so many `tokens`, after those that vLLM `held`."""

    offer: StateOffer
    held: int
    tokens: int
    prompt_tokens: int
    """Zero if they have been counted before."""


class Tally:
    """`counts` has what vLLM's metrics have yet to hear of."""

    def __init__(
        self, connection: Connection, fingerprint: Fingerprint, groups: Sequence[CacheGroup]
    ) -> None:
        self._connection = connection
        self._fingerprint = fingerprint.digest
        self._step = int(fingerprint["step"])
        self._groups = groups
        self._warnings = Warnings()
        self.counts = Counter[str]()

    def miss(self, reason: MissReason, *, in_part: bool = False) -> None:
        if not in_part:
            self._connection.usage.miss(self._connection.namespace, self._fingerprint, reason)
        self.counts[f"misses:{reason.kind}"] += 1
        if reason.kind not in _ORDINARY:
            self._warnings.of_miss(reason)

    def count_computed(self, prompt_tokens: int, held: int) -> None:
        self._connection.usage.prompt(
            self._connection.namespace,
            self._fingerprint,
            None,
            total=prompt_tokens,
            from_memory=held,
            from_registry=0,
        )

    def count_load(
        self, load: OrderedGraft, steps: Set[int], outcomes: Sequence[LoadOutcome]
    ) -> MissReason | None:
        """Count a load of these steps that has ended on every rank. Returns what cut it short."""
        worst = max(outcomes, key=lambda outcome: len(set(outcome.unwritten)))
        usable = planning.keeps_a_partial_load(self._groups) or not worst.unwritten
        tokens = load.tokens - len(set(worst.unwritten)) * self._groups[0].block_size if usable else 0
        self.counts["grafted_tokens"] += tokens
        self.counts["grafted_bytes"] += sum(outcome.size for outcome in outcomes)
        resolved = load.offer.resolved
        artifact = resolved.artifact if resolved and tokens else None
        if artifact:
            self._connection.usage.hit(load.offer.namespace, self._fingerprint, artifact, tokens)
        elif not resolved:
            self.counts["served_tokens"] += tokens
        if load.prompt_tokens:
            fetched = {number for outcome in outcomes for number in outcome.fetched_steps}
            from_registry = self._from_registry(range(load.held, load.held + tokens), steps, fetched)
            self._connection.usage.prompt(
                load.offer.namespace,
                self._fingerprint,
                artifact,
                total=load.prompt_tokens,
                from_memory=load.held + tokens - from_registry,
                from_registry=from_registry,
            )
        if worst.reason:
            self.miss(worst.reason, in_part=bool(tokens))
        else:
            self.counts["hits"] += 1
        return worst.reason

    def _from_registry(self, loaded: range, needed: Set[int], fetched: Set[int]) -> int:
        size = self._step
        steps = range(loaded.start // size, math.ceil(loaded.stop / size))
        return sum(
            min((number + 1) * size, loaded.stop) - max(number * size, loaded.start)
            for number in restore_points.owed_to_registry(steps, needed, fetched)
        )
