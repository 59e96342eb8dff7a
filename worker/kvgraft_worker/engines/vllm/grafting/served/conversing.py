"""The scheduler's side of served state: looking a request's conversation up, and ordering its turn."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from cachetools import LRUCache

from kvgraft.base.digest import Digest
from kvgraft.catalog.conversations import StoringTerms
from kvgraft.connection.connection import Connection
from kvgraft.connection.misses import MissReason
from kvgraft.formats import schedule
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.core.timed_lookup import TimedLookup
from kvgraft_worker.engines.vllm.grafting import offer, requests
from kvgraft_worker.engines.vllm.grafting.block_watch import BlockWatch
from kvgraft_worker.engines.vllm.grafting.finder import Finder, Warnings, log
from kvgraft_worker.engines.vllm.grafting.lineage import BlockLineages, Lineage
from kvgraft_worker.engines.vllm.grafting.messages import NamedAdapter, Orders, TurnOrder
from kvgraft_worker.engines.vllm.grafting.offer import StateOffer
from kvgraft_worker.engines.vllm.grafting.served.adapters import Adapters
from kvgraft_worker.engines.vllm.grafting.served.finding import FoundServed, ServedFinder
from kvgraft_worker.engines.vllm.groups import CacheGroup
from kvgraft_worker.engines.vllm.identity import Rank

_MOST_DAMAGED = 1024
_NOTHING = MissReason("nothing stored", "this caller has no conversation that starts so")


@dataclass(slots=True)
class ServedVisit:
    """One request's dealings with its caller's conversation."""

    request: Any
    caller: HashedCaller
    terms: StoringTerms
    lookup: TimedLookup[FoundServed] | None = None
    started: float = 0
    seconds: float = 0
    """How long the lookup took."""
    found: FoundServed | None = None
    miss: MissReason | None = None
    is_spoilt: bool = False
    """Whether the conversation that was found must not be added to."""

    @property
    def offer(self) -> StateOffer | None:
        return self.found.offer if self.found and not self.is_spoilt else None


@dataclass(slots=True)
class _Blocks:
    """The lineage of a request that vLLM is running."""

    lineage: Lineage
    held: list[int] = field(default_factory=list)
    """Those of its blocks that were in vLLM's own cache, if any of them had been grafted."""


class Conversing:
    """Finds and stores served state. `_damaged` has turns of which a pack could not be read."""

    def __init__(
        self,
        connection: Connection,
        served: Fingerprint,
        ranks: Sequence[Rank],
        groups: Sequence[CacheGroup],
        lookups: Finder,
        watch: BlockWatch,
        pool: Any,
    ) -> None:
        self._namespace = connection.namespace
        self._finder = ServedFinder(connection, served, ranks)
        self._step = int(served["step"])
        self._groups = groups
        self._has_drafts = offer.has_drafts(ranks)
        self._lookups = lookups
        self._watch = watch
        self._pool = pool
        self._adapters = Adapters()
        self._lineages = BlockLineages()
        self._running: dict[str, _Blocks] = {}
        self._just_noted: set[str] = set()
        """The requests that got blocks in this pass. For one that resumes, vLLM calls all of them new."""
        self._damaged: LRUCache[Digest, None] = LRUCache(_MOST_DAMAGED)
        self._turns: list[TurnOrder] = []
        self._numbers = count()
        self._is_storing = True
        self._warnings = Warnings()
        self.awaits_probe = False
        """Whether the ranks have prompts to sign, and need an idle pass in which to probe the model."""

    def close(self) -> None:
        self._finder.close()

    def stop_storing(self) -> None:
        if self._is_storing:
            log.error(
                "kvgraft stores no more conversations, since its own kind of state failed the self-check"
            )
        self._is_storing = False

    def visit(self, request: Any) -> ServedVisit | None:
        """Return None for a request that can have no conversation."""
        terms = self._finder.terms
        caller = requests.caller(request)
        if terms is None or not terms.settings.enabled or request.num_prompt_tokens < self._step:
            return None
        if caller.identity is None and not terms.settings.one_user:
            self._warnings.say(
                "no caller",
                "kvgraft is not storing a request that names no caller: set its `cache_salt`, or `user` in "
                "its `vllm_xargs`, or have an admin run "
                f"`kvgraft namespace conversations {self._namespace} --one-user`",
            )
            return None
        return ServedVisit(request, caller, terms)

    def adapter(self, visit: ServedVisit) -> NamedAdapter | None:
        lora = visit.request.lora_request
        digest = lora and self._adapters.last_read(lora.lora_name)
        return NamedAdapter(lora.lora_name, digest) if digest else None

    def _find(self, visit: ServedVisit) -> FoundServed:
        lora = visit.request.lora_request
        digest = self._adapters.read(lora) if lora else None
        if lora and not digest:
            return FoundServed()
        return self._finder.find(visit.terms, visit.caller, visit.request.prompt_token_ids, digest)

    def poll(self, visit: ServedVisit) -> bool:
        """Begin the lookup if need be, and tell whether it is over."""
        if visit.found or visit.miss:
            return True
        if visit.lookup is None:
            visit.miss = self._lookups.outage()
            if visit.miss:
                return True
            visit.started = time.monotonic()
            visit.lookup = self._lookups.run(lambda: self._find(visit))
        found = self._lookups.result_within(visit.lookup, visit.started)
        if found is None:
            return False
        visit.seconds = min(visit.lookup.ended_at, time.monotonic()) - visit.started
        if isinstance(found, MissReason):
            visit.miss = found
            return True
        visit.found = found
        visit.miss = None if found.offer else _NOTHING
        turns = {at.turn for at in found.offer.packed.values()} if found.offer and self._damaged else set()
        visit.is_spoilt = found.was_refused or not turns.isdisjoint(self._damaged)
        return True

    def note_damage(self, damaged: StateOffer) -> None:
        """Have the caller's next request store the conversation anew."""
        if damaged.last_turn:
            self._damaged[damaged.last_turn] = None

    def note_blocks(self, request: Any, tables: Sequence[Sequence[int]], held: int, loaded: Lineage) -> None:
        """Note the blocks that vLLM has given a request, after it had `held` tokens, and what is `loaded`."""
        shared: list[int] = []
        new: list[int] = []
        for group in self._groups:
            cut = 0 if group.has_one_block else held // group.block_size
            shared += tables[group.table][:cut]
            new += tables[group.table][cut:]
        inherited = self._lineages.of(shared)
        lineage = Lineage.union([inherited, loaded])
        if earlier := self._running.get(request.request_id):  # vLLM says this again once a load has ended.
            lineage = Lineage.union([lineage, earlier.lineage])
            if lineage != earlier.lineage:
                self._watch.cancel(request)
        blocks = _Blocks(lineage, shared if inherited else [])
        self._running[request.request_id] = blocks
        self._just_noted.add(request.request_id)
        self._lineages.note_filled(new, blocks.lineage)

    def snapshots(self, visit: ServedVisit) -> range:
        """Return the steps after which a request's recurrent state is stored."""
        steps = visit.request.num_prompt_tokens // self._step
        stored = len(visit.offer.makers) if visit.offer else 0
        return range(max(steps - 2, 0), steps) if self._is_storing and stored < steps else range(0)

    def _wanted(self, first: int, steps: int) -> Iterator[tuple[int, int]]:
        """Yield each step and table of a turn. What is not in every step is kept for the last two."""
        for group in self._groups:
            if group.keeps_every_block:
                start = first - self._has_drafts
            else:
                start = steps - 1 - math.ceil(((group.window or 2) - 1) / self._step)
            yield from ((number, group.table) for number in range(max(start, 0), steps))

    def begin_turn(self, visit: ServedVisit) -> None:
        """Have the ranks store what a request adds."""
        request = visit.request
        blocks = self._running[request.request_id]
        adapter = self.adapter(visit)
        if not self._is_storing or blocks.lineage.is_foreign or (request.lora_request and not adapter):
            return
        if visit.found and visit.found.was_refused and blocks.held:
            # vLLM's own cache may have the very state that is no longer trusted.
            self._pool.evict_blocks(set(blocks.held))
            return
        tokens = request.prompt_token_ids
        steps = len(tokens) // self._step
        if visit.found:
            stored = first = len(visit.offer.makers) if visit.offer else 0
        else:
            stored = None
            first = self._finder.steps_seen(
                visit.terms, visit.caller, tokens, adapter.digest if adapter else None
            )
        if first >= steps:
            return
        name = f"turn {next(self._numbers)}"
        packed = schedule.pack_tokens(tokens[: steps * self._step])
        self._turns.append(
            TurnOrder(
                name, visit.terms.era, visit.caller, packed, adapter, blocks.lineage, stored, visit.is_spoilt
            )
        )
        self._watch.watch(name, request, list(self._wanted(first, steps)), is_check=False)

    def before_pass(self, orders: Orders, scheduled: Any) -> None:
        orders.turns = [] if orders.purge else self._turns
        self._turns = []
        running = scheduled.scheduled_cached_reqs
        for name, tables in zip(running.req_ids, running.new_block_ids, strict=True):
            if tables and name in self._running and name not in self._just_noted:
                self._lineages.note_filled(
                    (block for table in tables for block in table), self._running[name].lineage
                )
        self._just_noted.clear()

    def note_ordered(self, orders: Orders) -> None:
        self.awaits_probe = not orders.is_drained and (self.awaits_probe or bool(orders.endings))

    def finished(self, request: Any) -> None:
        self._running.pop(request.request_id, None)
