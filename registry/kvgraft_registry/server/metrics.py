"""One replica's Prometheus metrics. docs/monitoring.md lists them."""

import math
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Literal

import msgspec
from cachetools import LRUCache
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.registry import Collector

from kvgraft.errors import KvgraftError
from kvgraft.rpc.service import miss_kind
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.events import Events

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_RESULTS = ("hit", "nothing stored", "another fingerprint", "untrusted")


class _Chunk(msgspec.Struct, gc=False):
    """The size of a chunk in a manifest."""

    size: int


class _Step(msgspec.Struct, gc=False):
    """The sizes of a step in a manifest."""

    tokens: int
    parts: list[list[_Chunk]]


class _Sizes(msgspec.Struct):
    """The sizes in a manifest. Nothing else is read, since it was checked when it was stored."""

    steps: list[_Step] = []


_read_sizes = msgspec.json.Decoder(_Sizes).decode


def _running_sizes(manifest: bytes) -> Sequence[int]:
    """List the tokens and then the bytes of no steps, of the first, of the first two, and so on."""
    sizes = [0, 0]
    tokens = 0
    size = 0
    for step in _read_sizes(manifest).steps:
        tokens += step.tokens
        for part in step.parts:
            for chunk in part:
                size += chunk.size
        sizes += tokens, size
    return array("q", sizes)


# How the values of several processes make one. All others are added.
_COMBINED = {"kvgraft_dependency_up": min, "kvgraft_wanted_prefixes": max, "process_start_time_seconds": min}
_MOST_STEPS_KEPT = 1_000_000


class _Together(Collector):
    """Merges the metrics of a replica's processes, so that each series appears once."""

    def __init__(self, families: Callable[[], Iterable[Metric]]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        series: dict[tuple[str, str, frozenset[tuple[str, str]]], list[float]] = defaultdict(list)
        for family in self._families():
            merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                series[family.name, sample.name, frozenset(sample.labels.items())].append(sample.value)
        for (family_name, name, labels), values in series.items():
            combine = min if name.endswith("_created") else _COMBINED.get(name, math.fsum)
            merged[family_name].add_sample(name, dict(labels), combine(values))
        return merged.values()


class RegistryMetrics(Events):
    """Counts one process's events for Prometheus.

    `_running_sizes` remembers the sizes of recent artifacts, so that a hit seldom parses a manifest.
    """

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._calls = self._counter("calls", "Calls, by gRPC status.", "method", "status")
        self._seconds = Histogram(
            "kvgraft_call_seconds", "Time in a call.", ["method"], buckets=_SECONDS, registry=self._registry
        )
        self._lookups = self._by("lookups", "Prefix lookups for a graft.", "result", _RESULTS)
        self._tokens = self._by(
            "saved_tokens", "Tokens offered for a graft, and so not computed.", "by", ("prefix", "name")
        )
        self._bytes = self._by(
            "saved_bytes",
            "Uncompressed state offered for a graft, or not uploaded because it was stored already.",
            "by",
            ("prefix", "name", "deduplication"),
        )
        self._damaged = self._by(
            "integrity_failures", "Chunks that did not match their digest.", "where", ("upload", "store")
        )
        self._divergences = self._counter("divergences", "Deposits that differ from an earlier one.")
        self._disputes = self._counter("disputes", "Replays that came to other bytes.")
        self._collections = self._counter("collections", "Collections that finished.")
        self._removed = self._by(
            "collected", "What collections removed.", "kind", ("artifacts", "chunks", "orphans")
        )
        self._freed = self._counter("collected_bytes", "Stored bytes that collections freed.")
        self._up = Gauge(
            "kvgraft_dependency_up", "1 while it answers.", ["dependency"], registry=self._registry
        )
        self._wanted = Gauge(
            "kvgraft_wanted_prefixes",
            "The queue for `kvgraft work`.",
            ["in_namespace", "state"],
            registry=self._registry,
        )
        self._queues: set[tuple[str, str]] = set()
        self.watchers = Gauge("kvgraft_watchers", "Clients that watch a namespace.", registry=self._registry)
        self._reported = self._counter(
            "client_lookups", "Those of the lookups that clients answered themselves."
        )
        self._lock = threading.Lock()
        self._running_sizes: LRUCache[str, Sequence[int]] = LRUCache(
            2 * _MOST_STEPS_KEPT, lambda s: len(s) + 32
        )
        self._series = cache(
            lambda method, status: (self._calls.labels(method, status), self._seconds.labels(method))
        )

    def collect(self) -> Iterable[Metric]:
        return self._registry.collect()

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"kvgraft_{name}", about, labels, registry=self._registry)

    def _by(self, name: str, about: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
        """Make a counter for each value. Each starts at zero, or an alert would miss its first event."""
        counter = self._counter(name, about, label)
        return {value: counter.labels(value) for value in values}

    def serve(
        self, host: str, port: int, others: Callable[[], Iterable[Metric]]
    ) -> tuple[int, Callable[[], None]]:
        """Serve these metrics, merged with the `others`. Return the port, and a function that stops."""
        together = CollectorRegistry()
        together.register(_Together(lambda: [*self.collect(), *others()]))
        try:
            server, _ = start_http_server(port, host.strip("[]"), together)
        except OSError as error:
            raise KvgraftError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        return server.server_port, server.shutdown

    def called(self, method: str, status: str, seconds: float) -> None:
        calls, times = self._series(method, status)
        calls.inc()
        times.observe(seconds)

    def dependency(self, name: str, up: bool) -> None:
        self._up.labels(name).set(1 if up else 0)

    def queued(self, lengths: Mapping[tuple[str, str], int]) -> None:
        for labels in self._queues - lengths.keys():
            self._wanted.remove(*labels)
        for labels, length in lengths.items():
            self._wanted.labels(*labels).set(length)
        self._queues = set(lengths)

    def hit(
        self,
        by: Literal["prefix", "name"],
        digest: str,
        manifest: Callable[[], bytes | None],
        steps: int | None = None,
    ) -> None:
        with self._lock:
            sizes = self._running_sizes.get(digest)
        if sizes is None:
            data = manifest()
            sizes = _running_sizes(data or b"{}")
            if data:  # Or else it has just been removed.
                with self._lock:
                    self._running_sizes[digest] = sizes
        end = len(sizes) if steps is None else min(2 * steps + 2, len(sizes))
        tokens, size = sizes[end - 2 : end]
        if by == "prefix":
            self._lookups["hit"].inc()
        self._tokens[by].inc(tokens)
        self._bytes[by].inc(size)

    def reported(self, report: pb.ReportLookupsRequest) -> None:
        for result, counter in self._lookups.items():
            count = report.results.get(result, 0)
            counter.inc(count)
            self._reported.inc(count)
        self._tokens["prefix"].inc(report.tokens)
        self._bytes["prefix"].inc(report.bytes)

    def missed(self, reply: pb.LookupPrefixResponse) -> None:
        self._lookups[miss_kind(reply.other_signers, reply.other_fingerprints)].inc()

    def deduplicated(self, size: int) -> None:
        self._bytes["deduplication"].inc(size)

    def damaged(self, where: Literal["upload", "store"]) -> None:
        self._damaged[where].inc()

    def diverged(self) -> None:
        self._divergences.inc()

    def disputed(self) -> None:
        self._disputes.inc()

    def collected(self, reply: pb.CollectResponse) -> None:
        if not reply.next_page_token:
            self._collections.inc()
        for kind, counter in self._removed.items():
            counter.inc(getattr(reply, kind))
        self._freed.inc(reply.chunk_bytes + reply.orphan_bytes)
