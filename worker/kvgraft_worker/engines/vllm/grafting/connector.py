"""The KV connector that `--kv-transfer-config` names. It never stores state."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
)

import kvgraft
from kvgraft.connection.lookup import Match
from kvgraft.connection.misses import MissReason
from kvgraft.errors import InvalidInput
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.core import restore_points
from kvgraft_worker.core.learning.counting import LearningPolicy
from kvgraft_worker.core.learning.instructions import Instructions
from kvgraft_worker.core.learning.learner import Learner
from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
from kvgraft_worker.engines.vllm import identity, options, settings
from kvgraft_worker.engines.vllm.base import PagedConnector
from kvgraft_worker.engines.vllm.grafting import loader, metric_names, metrics, ranks
from kvgraft_worker.engines.vllm.grafting.finder import Finder, RequestLookup, log
from kvgraft_worker.engines.vllm.grafting.live_model import LiveModel
from kvgraft_worker.engines.vllm.grafting.loader import Loader, LoadOutcome, LoadRequest

_QUIET_SECONDS = 60
_ORDINARY = ("nothing stored", "another fingerprint")


@dataclass
class LoadRequests(KVConnectorMetadata):
    """What the scheduler tells the ranks at each of vLLM's steps: the loads to begin."""

    loads: list[LoadRequest]
    idle: bool
    """Whether no forward pass goes with them."""
    purge: bool = False
    """Whether something has been erased."""


@dataclass
class Outcomes(KVConnectorWorkerMetadata):
    """What the ranks tell the scheduler: the loads that have ended."""

    outcomes: list[LoadOutcome]

    def aggregate(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(self.outcomes + other.outcomes)


@dataclass(slots=True)
class _Request:
    """What the scheduler knows of one request.

    Until it finishes or is preempted, a request gets one try. So a failure is never retried for ever.
    """

    preemptions: int
    lookup: RequestLookup | None = None
    held: int = 0
    """The tokens that vLLM's own prefix cache has."""
    decided: bool = False
    is_counted: bool = False
    """Whether its prompt's tokens are in the statistics, or will be when its load ends."""


@dataclass(slots=True)
class _Loading:
    """A load that the ranks have been asked for, and what they have said of it."""

    tokens: int
    resolved: ArtifactWithSource
    held: int
    steps: frozenset[int]
    prompt_tokens: int
    """Zero if they have been counted before."""
    outcomes: list[LoadOutcome] = field(default_factory=list)


def _bypass(request: Any) -> str | None:
    """Return why a request cannot be grafted, if it has more than the tokens that step keys cover."""
    uses = (
        request.lora_request,
        request.cache_salt,
        request.mm_features,
        request.prompt_embeds is not None,
        request.skip_reading_prefix_cache,
    )
    return next((name for name, used in zip(metric_names.BYPASSES, uses, strict=True) if used), None)


def _caller(request: Any) -> HashedCaller:
    """Return who sent a request. vLLM hands a connector its `vllm_xargs`, and not its `user`."""
    return HashedCaller.of_request(request.sampling_params.extra_args or {})


def _instructions(model_config: Any) -> Instructions:
    from vllm.tokenizers import cached_tokenizer_from_config

    native = cached_tokenizer_from_config(model_config)  # None with --skip-tokenizer-init.
    return Instructions(TransformersTokenizer(native) if hasattr(native, "added_tokens_decoder") else None)


class KvgraftConnector(PagedConnector):
    """Grafts stored prefixes into a vLLM server. vLLM makes one in its scheduler, and one on each rank.

    The scheduler's finds a request's prefix with a `Finder`. `_loads` are the loads that it has yet to send
    to the ranks, and `_loading` those that have not ended. A rank's runs them with a `Loader`, and collects
    their `_outcomes` and the blocks that stayed `_unwritten`.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        # A registry that is slow or down must never fail a request. vLLM reads this after it has made us.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        self._unpinned = " ".join(settings.inexact(vllm_config, self.options.step))
        if self.options.exact and self._unpinned:
            raise InvalidInput(f"kvgraft's exact needs a pinned schedule: start vLLM with {self._unpinned}")
        self._registry = kvgraft.connect(self.options.registry, namespace=self.options.namespace)
        # Otherwise vLLM can only compute the whole prompt again.
        self._keeps_a_partial_load = len(self.groups) == 1 and self.groups[0].keeps_every_block
        self._counts = Counter[str]()
        self._warned: dict[str, float] = {}
        self._closing: list[Finder | Loader | Learner] = []
        # The scheduler's.
        self._requests: dict[str, _Request] = {}
        self._loading: dict[str, _Loading] = {}
        self._loads: list[LoadRequest] = []
        self._learner: Learner | None = None
        # A rank's.
        self._model: LiveModel | None = None
        self._unwritten: set[int] = set()
        self._outcomes: list[LoadOutcome] = []

    def shutdown(self) -> None:
        for half in self._closing:
            half.close()
        self._registry.close()

    # On each rank.

    def describe(self, worker: Any) -> identity.Rank:
        described = super().describe(worker)
        rank_count = self._vllm_config.parallel_config.world_size_across_dp
        self._loader = Loader(self._registry.connection, self.rank, rank_count, self.pages, self.writer)
        self._closing.append(self._loader)
        options.require_a_usable_place(worker.vllm_config.kv_transfer_config)
        self._model = LiveModel(worker, is_quantised=bool(self._vllm_config.model_config.quantization))
        return described

    def start_load_kv(self, forward_context: Any, **more: Any) -> None:
        given = self._get_connector_metadata()
        if given.purge:
            self._loader.purge()
        change = self._model.known_change() if given.loads and self._model else None
        for load in given.loads:
            if change:
                self._loader.refuse(load, change)
            else:
                self._loader.start(load)
        if given.idle:
            self._loader.rest()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = list(self._loader.poll())
        # As late as can be, since the weights may also change while a load is under way.
        if ended and self._model and (change := self._model.change()):
            self._warn(change)
            ended = [outcome.given_up(change) for outcome in ended]
        self._outcomes += ended
        self._counts["fetched_bytes"] += self._loader.fetched()
        results = KVConnectorTransferResults(finished_recving={outcome.request for outcome in ended})
        if self._keeps_a_partial_load:
            self._unwritten.update(block for outcome in ended for block in outcome.unwritten)
        else:
            results.failed_recving = {outcome.request for outcome in ended if outcome.unwritten}
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        unwritten = self._unwritten
        self._unwritten = set()
        return unwritten

    def build_connector_worker_meta(self) -> Outcomes | None:
        outcomes = self._outcomes
        self._outcomes = []
        return Outcomes(outcomes) if outcomes else None

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: object) -> None:
        """Start finding prefixes. vLLM calls this once its ranks are ready."""
        described = ranks.describe_all()
        fingerprint = Fingerprint(identity.combined(described) | {"step": self.options.step})
        layout = [part for rank in described for part in rank.parts]
        connection = self._registry.connection
        self._finder = Finder(connection, fingerprint, layout, self.options.deadline)
        self._closing.append(self._finder)
        if self.options.learn:
            policy = LearningPolicy(self.options.learn_tokens, self.options.learn_requests)
            self._learner = Learner(connection, policy, log)
            self._instructions = _instructions(self._vllm_config.model_config)
            self._closing.append(self._learner)
        self._fingerprint = fingerprint
        self._layout = layout
        log.info("kvgraft reads from %s, with the fingerprint %s", self._registry.address, fingerprint.digest)
        if self._unpinned:
            log.warning(
                "kvgraft grafts verified state, but this server batches requests, so its logits vary as "
                'vLLM\'s own do. For exact logits, set the option "exact" and start it with %s',
                self._unpinned,
            )
        self._finder.report()
        self._finder.preload(self.options.preload)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        known = self._requests.get(request.request_id)
        if known is None or known.preemptions != request.num_preemptions:
            known = _Request(request.num_preemptions, is_counted=request.num_preemptions > 0)
            self._requests[request.request_id] = known
            if reason := _bypass(request):
                self._counts[f"bypasses:{reason}"] += 1
                known.decided = True
            elif self._learner and not request.num_preemptions:
                # Also what vLLM's own cache has: another server, or this one after a restart, would miss it.
                tokens = request.prompt_token_ids
                instructions = partial(self._instructions.count, tokens)
                self._learner.see(self._fingerprint, self._layout, [tokens], _caller(request), instructions)
        known.held = num_computed_tokens
        if known.decided or self._finder.most(request.prompt_token_ids) <= num_computed_tokens:
            return 0, False
        known.lookup = known.lookup or self._finder.start(request.prompt_token_ids)
        verdict = self._finder.poll(known.lookup)
        if verdict is None:
            return None, False
        found = verdict.steps * self.options.step if isinstance(verdict, Match) else 0
        more = max(found - num_computed_tokens, 0)
        if not more and known.lookup.miss:
            self._miss(known.lookup.miss)
            known.decided = True
        return more, more > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        known = self._requests.get(request.request_id)
        if known is None:
            return
        prompt_tokens = 0 if known.is_counted else request.num_prompt_tokens
        known.is_counted = True
        if not (num_external_tokens and known.lookup and isinstance(known.lookup.verdict, Match)):
            if prompt_tokens:
                self._registry.connection.usage.prompt(
                    self._registry.namespace,
                    self._fingerprint.digest,
                    None,
                    total=prompt_tokens,
                    from_memory=known.held,
                    from_registry=0,
                )
            return
        match = known.lookup.verdict
        stored = match.resolved.artifact.state.steps[: match.steps]
        steps = tuple(loader.plan(stored, self.groups, blocks.get_block_ids(), known.held))
        seconds = self.options.deadline - known.lookup.seconds
        self._loads.append(LoadRequest(request.request_id, match.resolved.namespace, steps, seconds))
        self._loading[request.request_id] = _Loading(
            num_external_tokens,
            match.resolved,
            known.held,
            frozenset(step.number for step in steps),
            prompt_tokens,
        )
        known.lookup = None
        known.decided = True

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """Name every group as loaded. vLLM would zero any other's blocks, perhaps after they were written."""
        return tuple(range(len(self.groups)))

    def build_connector_meta(self, scheduler_output: Any) -> LoadRequests:
        loads = self._loads
        self._loads = []
        return LoadRequests(loads, not scheduler_output.total_num_scheduled_tokens, self._finder.was_purged())

    def update_connector_output(self, connector_output: Any) -> None:
        if said := connector_output.kv_connector_worker_meta:
            for outcome in said.outcomes:
                self._loading[outcome.request].outcomes.append(outcome)
        for name in connector_output.finished_recving or ():
            loading = self._loading.pop(name, None)
            if loading is None:
                continue
            worst = max(loading.outcomes, key=lambda outcome: len(outcome.unwritten))
            usable = self._keeps_a_partial_load or not worst.unwritten
            tokens = loading.tokens - len(worst.unwritten) * self.groups[0].block_size if usable else 0
            self._counts["grafted_tokens"] += tokens
            self._counts["grafted_bytes"] += sum(outcome.size for outcome in loading.outcomes)
            if tokens:
                resolved = loading.resolved
                usage = self._registry.connection.usage
                usage.hit(resolved.namespace, self._fingerprint.digest, resolved.artifact, tokens)
            if loading.prompt_tokens:
                self._count_prompt(loading, tokens)
            if worst.reason:
                self._miss(worst.reason, in_part=bool(tokens))
            else:
                self._counts["hits"] += 1

    def _count_prompt(self, loading: _Loading, grafted: int) -> None:
        size = self.options.step
        loaded = range(loading.held, loading.held + grafted)
        steps = range(loaded.start // size, math.ceil(loaded.stop / size))
        fetched = {number for outcome in loading.outcomes for number in outcome.fetched_steps}
        from_registry = sum(
            min((number + 1) * size, loaded.stop) - max(number * size, loaded.start)
            for number in restore_points.owed_to_registry(steps, loading.steps, fetched)
        )
        self._registry.connection.usage.prompt(
            loading.resolved.namespace,
            self._fingerprint.digest,
            loading.resolved.artifact if grafted else None,
            total=loading.prompt_tokens,
            from_memory=loading.held + grafted - from_registry,
            from_registry=from_registry,
        )

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._requests.pop(request.request_id, None)
        return False, None

    def _miss(self, reason: MissReason, *, in_part: bool = False) -> None:
        if not in_part:
            self._registry.connection.usage.miss(self._registry.namespace, self._fingerprint.digest, reason)
        self._counts[f"misses:{reason.kind}"] += 1
        if reason.kind not in _ORDINARY:
            self._warn(reason)

    # In both.

    def _warn(self, reason: MissReason) -> None:
        now = time.monotonic()
        if now >= self._warned.get(reason.kind, now):
            self._warned[reason.kind] = now + _QUIET_SECONDS
            log.warning("kvgraft is computing instead of grafting: %s", reason)

    def get_kv_connector_stats(self) -> metrics.ConnectorStats | None:
        counts = +self._counts
        self._counts = Counter()
        return metrics.ConnectorStats(dict(counts)) if counts else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> metrics.ConnectorStats:
        return metrics.ConnectorStats(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> metrics.ConnectorMetrics:
        return metrics.ConnectorMetrics(*arguments)
