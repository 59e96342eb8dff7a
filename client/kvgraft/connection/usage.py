"""Counting what a process uses of a registry, and reporting that from another thread."""

import atexit
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from weakref import WeakSet

from kvgraft.base.background import Periodic
from kvgraft.base.forking import PerProcess
from kvgraft.catalog import Catalog
from kvgraft.catalog.group import batches
from kvgraft.catalog.usage import LookupCounts, RequestCounts, TokenCounts, UseReport
from kvgraft.connection.circuit_breaker import CircuitBreaker
from kvgraft.connection.misses import MissReason
from kvgraft.errors import KvgraftError, Unreachable
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit

_REPORT_SECONDS = 60
_MOST_UNSENT_REPORTS = 1440
_LONGEST_MICROSECONDS = 3600 * 10**6

_open_reporters: "WeakSet[UsageReporter]" = WeakSet()


@atexit.register
def _close_all() -> None:
    for reporter in list(_open_reporters):
        reporter.close()


def microseconds_for(artifact: Artifact, tokens: int) -> int:
    """Return the time of so many tokens in an artifact's quickest deposit, so as not to overstate savings."""
    claims = [deposit.claim for deposit in artifact.claims(Deposit)]
    times = [
        tokens * claim.computed_microseconds // claim.computed_tokens
        for claim in claims
        if claim.computed_tokens > 0 and claim.computed_microseconds > 0
    ]
    return min(min(times, default=0), _LONGEST_MICROSECONDS)


@dataclass(slots=True)
class _NamespaceCounts:
    """What one namespace has yet to be told."""

    requests: dict[tuple[str, str, str], RequestCounts] = field(default_factory=dict)
    """By fingerprint, artifact and result."""
    tokens: dict[tuple[str, str], TokenCounts] = field(default_factory=dict)
    """By fingerprint and artifact."""
    lookups: LookupCounts = field(default_factory=LookupCounts)
    used_artifacts: set[str] = field(default_factory=set)

    def reports(self, namespace: str) -> Iterator[UseReport]:
        requests = batches(list(self.requests.values()))
        tokens = batches(list(self.tokens.values()))
        for some_requests, some_tokens in zip_longest(requests, tokens, fillvalue=()):
            yield UseReport(namespace, some_requests, some_tokens)


@dataclass(slots=True)
class _Pending:
    """What one process has counted and not sent. A forked child starts with none of its parent's."""

    counts: dict[str, _NamespaceCounts] = field(default_factory=lambda: defaultdict(_NamespaceCounts))
    unsent: deque[UseReport] = field(default_factory=lambda: deque(maxlen=_MOST_UNSENT_REPORTS))
    counting: threading.Lock = field(default_factory=threading.Lock)
    sending: threading.Lock = field(default_factory=threading.Lock)


class UsageReporter:
    """Counts hits, misses, prompt tokens and lookups, and reports them once a minute and at the end.

    Without `counts` it reports only which artifacts were used, which retention needs.
    """

    def __init__(self, catalog: Catalog, registry_breaker: CircuitBreaker, *, counts: bool) -> None:
        self._catalog = catalog
        self._registry_breaker = registry_breaker
        self._counts = counts
        self._pending = PerProcess(_Pending)
        self._sender = Periodic("usage", self.send)
        self._is_closed = False

    def hit(self, namespace: str, fingerprint: str, artifact: Artifact | None, tokens: int) -> None:
        """Count a request that grafted. With no artifact, the steps were the process's own."""
        digest = artifact.digest if artifact else ""
        saved = microseconds_for(artifact, tokens) if artifact else 0
        self._count_request(namespace, (fingerprint, digest, "hit"), tokens, saved)

    def miss(self, namespace: str, fingerprint: str, reason: MissReason) -> None:
        """Count a request that grafted nothing."""
        self._count_request(namespace, (fingerprint, "", reason.kind), tokens=0, microseconds=0)

    def _count_request(
        self, namespace: str, key: tuple[str, str, str], tokens: int, microseconds: int
    ) -> None:
        if self._counts:
            with self._counts_of(namespace) as counts:
                requests = counts.requests.setdefault(key, RequestCounts(*key))
                requests.requests += 1
                requests.tokens += tokens
                requests.microseconds_saved += microseconds

    def prompt(
        self,
        namespace: str,
        fingerprint: str,
        artifact: Artifact | None,
        *,
        total: int,
        from_memory: int,
        from_registry: int,
    ) -> None:
        """Count the tokens of a prompt that was run. Those that came from neither place were computed."""
        if self._counts:
            key = (fingerprint, artifact.digest if artifact else "")
            with self._counts_of(namespace) as counts:
                tokens = counts.tokens.setdefault(key, TokenCounts(*key))
                tokens.total += total
                tokens.from_memory += from_memory
                tokens.from_registry += from_registry

    def unsent_lookup(self, namespace: str, result: str, tokens: int = 0, size: int = 0) -> None:
        """Count a lookup that this process answered by itself, for the registry's metrics."""
        if self._counts:
            with self._counts_of(namespace) as counts:
                lookups = counts.lookups
                lookups.results[result] = lookups.results.get(result, 0) + 1
                lookups.tokens += tokens
                lookups.size += size

    def record_use(self, namespace: str, artifact: str) -> None:
        """Note a graft that needed no lookup, so that `gc --unused-for` keeps the artifact."""
        with self._counts_of(namespace) as counts:
            counts.used_artifacts.add(artifact)

    @contextmanager
    def _counts_of(self, namespace: str) -> Iterator[_NamespaceCounts]:
        pending = self._pending.get()
        with pending.counting:
            is_first = not pending.counts
            yield pending.counts[namespace]
        if is_first and not self._is_closed:
            _open_reporters.add(self)
            self._sender.start(_REPORT_SECONDS)

    def send(self) -> None:
        """Report now. A report of use that may not have arrived is sent again later, under the same id."""
        pending = self._pending.get()
        with pending.sending:
            with pending.counting:
                counted = dict(pending.counts)
                pending.counts.clear()
            for namespace, counts in counted.items():
                pending.unsent.extend(counts.reports(namespace))
            with suppress(Unreachable, ValueError):  # gRPC raises ValueError once its channel is closed.
                while pending.unsent and not self._registry_breaker.is_open:
                    with _ignoring_refusal():
                        self._catalog.usage.report_use(pending.unsent[0])
                    pending.unsent.popleft()
                for namespace, counts in counted.items():
                    self._send_lookups(namespace, counts)
        if pending.unsent:
            self._sender.start(_REPORT_SECONDS)

    def _send_lookups(self, namespace: str, counts: _NamespaceCounts) -> None:
        lookups = counts.lookups
        for artifacts in list(batches(list(counts.used_artifacts))) or [()]:
            if (artifacts or lookups.results) and not self._registry_breaker.is_open:
                with _ignoring_refusal():
                    self._catalog.usage.report_lookups(namespace, lookups, artifacts)
            lookups = LookupCounts()

    def close(self) -> None:
        """Report what is left, and count no more."""
        self._is_closed = True
        self._counts = False
        self._sender.close()
        self.send()
        _open_reporters.discard(self)


@contextmanager
def _ignoring_refusal() -> Iterator[None]:
    """Drop a report that the registry refuses, as on a full disk. A count must never trouble a graft."""
    try:
        yield
    except Unreachable:
        raise
    except KvgraftError:
        pass
