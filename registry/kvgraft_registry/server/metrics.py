"""One replica's Prometheus metrics. docs/monitoring.md lists them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import msgspec
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    start_http_server,
)

from kvgraft.errors import KvgraftError
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.events import Events

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_RESULTS = ("hit", "nothing stored", "another fingerprint", "untrusted")


class _Chunk(msgspec.Struct):
    size: int


class _Step(msgspec.Struct):
    tokens: int
    parts: list[list[_Chunk]]


class _Sizes(msgspec.Struct):
    """As little of a manifest as can be read: it was checked when it was stored."""

    steps: list[_Step] = []


class Metrics(Events):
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

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"kvgraft_{name}", about, labels, registry=self._registry)

    def _by(self, name: str, about: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
        """Every series starts at zero, or an alert on its increase would miss the first event."""
        counter = self._counter(name, about, label)
        return {value: counter.labels(value) for value in values}

    def serve(self, host: str, port: int) -> tuple[int, Callable[[], None]]:
        """Returns the port, and a function that stops serving."""
        try:
            server, _ = start_http_server(port, host.strip("[]"), self._registry)
        except OSError as error:
            raise KvgraftError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        return server.server_port, server.shutdown

    def called(self, method: str, status: str, seconds: float) -> None:
        self._calls.labels(method, status).inc()
        self._seconds.labels(method).observe(seconds)

    def dependency(self, name: str, up: bool) -> None:
        self._up.labels(name).set(up)

    def queued(self, lengths: Mapping[tuple[str, str], int]) -> None:
        for labels in self._queues - lengths.keys():
            self._wanted.remove(*labels)
        for labels, length in lengths.items():
            self._wanted.labels(*labels).set(length)
        self._queues = set(lengths)

    def hit(self, by: Literal["prefix", "name"], manifest: bytes, steps: int | None = None) -> None:
        offered = msgspec.json.decode(manifest, type=_Sizes).steps[:steps]
        self._lookups["hit"].inc(by == "prefix")
        self._tokens[by].inc(sum(step.tokens for step in offered))
        self._bytes[by].inc(sum(chunk.size for step in offered for part in step.parts for chunk in part))

    def missed(self, reply: pb.LookupPrefixResponse) -> None:
        elsewhere = "another fingerprint" if reply.other_fingerprints else "nothing stored"
        self._lookups["untrusted" if reply.other_signers else elsewhere].inc()

    def deduplicated(self, size: int) -> None:
        self._bytes["deduplication"].inc(size)

    def damaged(self, where: Literal["upload", "store"]) -> None:
        self._damaged[where].inc()

    def diverged(self) -> None:
        self._divergences.inc()

    def disputed(self) -> None:
        self._disputes.inc()

    def collected(self, reply: pb.CollectResponse) -> None:
        self._collections.inc()
        for kind, counter in self._removed.items():
            counter.inc(getattr(reply, kind))
        self._freed.inc(reply.chunk_bytes + reply.orphan_bytes)
