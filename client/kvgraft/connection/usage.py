"""Counting what a process uses of a registry, and reporting that from another thread."""

import atexit
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from weakref import WeakSet

from cachetools import LRUCache

from kvgraft.base import background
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
_LAST_TRY_SECONDS = 1.0
"""How long `close` waits for a registry that was failing."""
_MOST_UNSENT_REPORTS = 1440
_MOST_UNSENT_ARTIFACTS = 100_000
"""For each namespace. Those that were used last are kept."""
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


class _UnsentLookups:
    """The lookups that a process answered by itself in one namespace, and has yet to report."""

    def __init__(self) -> None:
        self.counts = LookupCounts()
        self.used_artifacts: LRUCache[str, None] = LRUCache(_MOST_UNSENT_ARTIFACTS)

    def add(self, counts: LookupCounts, used_artifacts: set[str]) -> None:
        for result, count in counts.results.items():
            self.counts.results[result] = self.counts.results.get(result, 0) + count
        self.counts.tokens += counts.tokens
        self.counts.size += counts.size
        self.used_artifacts.update(dict.fromkeys(used_artifacts))

    @property
    def is_empty(self) -> bool:
        return not self.used_artifacts and not self.counts.results


@dataclass(slots=True)
class _Pending:
    """What one process has counted and not sent. A forked child starts with none of its parent's."""

    counts: dict[str, _NamespaceCounts] = field(default_factory=lambda: defaultdict(_NamespaceCounts))
    unsent: deque[UseReport] = field(default_factory=lambda: deque(maxlen=_MOST_UNSENT_REPORTS))
    unsent_lookups: dict[str, _UnsentLookups] = field(default_factory=lambda: defaultdict(_UnsentLookups))
    counting: threading.Lock = field(default_factory=threading.Lock)
    """Guards `counts`."""
    sending: threading.Lock = field(default_factory=threading.Lock)
    """Guards `unsent` and `unsent_lookups`."""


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
        """Report now, unless the registry is failing. What is not sent waits for the next report."""
        self._send(may_call=lambda: not self._registry_breaker.is_open)

    def _send(self, may_call: Callable[[], bool]) -> None:
        pending = self._pending.get()
        with pending.sending:
            with pending.counting:
                counted = dict(pending.counts)
                pending.counts.clear()
            for namespace, counts in counted.items():
                pending.unsent.extend(counts.reports(namespace))
                pending.unsent_lookups[namespace].add(counts.lookups, counts.used_artifacts)
            with suppress(Unreachable, ValueError):  # gRPC raises ValueError once its channel is closed.
                # These go first, since retention depends on them.
                for namespace, lookups in list(pending.unsent_lookups.items()):
                    self._send_lookups(namespace, lookups, may_call)
                    if lookups.is_empty:
                        del pending.unsent_lookups[namespace]
                # A report that may not have arrived is sent again, under the same id.
                while pending.unsent and may_call():
                    with _ignoring_refusal():
                        self._catalog.usage.report_use(pending.unsent[0])
                    pending.unsent.popleft()
        if pending.unsent or pending.unsent_lookups:
            self._sender.start(_REPORT_SECONDS)

    def _send_lookups(self, namespace: str, lookups: _UnsentLookups, may_call: Callable[[], bool]) -> None:
        """Send a namespace's lookups, and take what was sent out of `lookups`."""
        for artifacts in list(batches(list(lookups.used_artifacts))) or [()]:
            if lookups.is_empty or not may_call():
                return
            # A call that fails may have arrived. Its counts would then be added twice, so they are sent only
            # once. To hear twice that an artifact was used does no harm.
            counts = lookups.counts
            lookups.counts = LookupCounts()
            with _ignoring_refusal():
                self._catalog.usage.report_lookups(namespace, counts, artifacts)
            for artifact in artifacts:
                del lookups.used_artifacts[artifact]

    def close(self) -> None:
        """Report what is left, and count no more."""
        if self._is_closed:
            return
        self._is_closed = True
        self._counts = False
        self._sender.close()
        was_failing = self._registry_breaker.is_open
        self.send()
        if was_failing:
            self._try_once_more()
        _open_reporters.discard(self)

    def _try_once_more(self) -> None:
        """Report used artifacts though the breaker is open, on a thread that an exit does not wait for."""
        unsent = list(self._pending.get().unsent_lookups.values())
        if not any(lookups.used_artifacts for lookups in unsent):
            return
        with suppress(RuntimeError):  # Some versions of Python start no thread while they exit.
            attempt = background.start(lambda: self._send(may_call=lambda: True), "usage")
            futures.wait([attempt], _LAST_TRY_SECONDS)


@contextmanager
def _ignoring_refusal() -> Iterator[None]:
    """Drop a report that the registry refuses, as on a full disk. A count must never trouble a graft."""
    try:
        yield
    except Unreachable:
        raise
    except KvgraftError:
        pass
