"""The scheduler's half of the connector: finding trusted prefixes without ever making it wait."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from kvgraft.base import files
from kvgraft.connection import purging
from kvgraft.connection.connection import Connection
from kvgraft.connection.lookup import Match, PrefixSearch
from kvgraft.connection.misses import MissReason
from kvgraft.errors import IntegrityError, InvalidInput, KvgraftError, Unreachable
from kvgraft.formats import fingerprint, schedule
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.manifest import Part
from kvgraft.formats.schedule import Step
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft_worker.core import graft, recovery

log = logging.getLogger("vllm.kvgraft")

_THREADS = 4
_TRUST_SECONDS = 2
_MOST_EXPLAINED = 8


@dataclass(slots=True)
class Lookup:
    future: "Future[tuple[Match | MissReason, float]] | None"
    """The registry's answer, and when it came."""
    started: float
    held: Match | None = None
    """The best of what was preloaded."""
    seconds: float = 0
    """How long it took to have a verdict. The time that it then waited in vLLM's queue does not count."""
    verdict: Match | MissReason | None = None
    miss: MissReason | None = None
    """Why the registry had nothing, even if `held` stood in."""
    again: Callable[[], object] = object
    """Asks the registry once more."""


class Finder:
    def __init__(
        self, connection: Connection, mine: Fingerprint, layout: Sequence[Part], deadline: float
    ) -> None:
        self._connection = connection
        self._mine = mine
        self._layout = tuple(layout)
        self._deadline = deadline
        self._step = int(mine["step"])
        self._pool = ThreadPoolExecutor(_THREADS, "kvgraft-lookup")
        self._running: WeakValueDictionary[str, Future[tuple[Match | MissReason, float]]]
        self._running = WeakValueDictionary()
        self._preloaded: list[ArtifactWithSource] = []
        self._trusted: list[ArtifactWithSource] = []
        self._closed = threading.Event()
        self._purges = self._purges_checked = connection.home.purges()
        self._look_at = 0.0

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def was_purged(self) -> bool:
        """Whether the home was, since this last said so. It is asked at every step, and seldom looks."""
        before, now = self._purges, time.monotonic()
        if now >= self._look_at:
            self._purges, self._look_at = self._connection.home.purges(), now + _TRUST_SECONDS
        return before != self._purges

    def most(self, prompt: Sequence[int]) -> int:
        """The tokens that could be grafted: whole steps, and never the last token, which gives the logits."""
        return (len(prompt) - 1) // self._step * self._step

    def start(self, prompt: Sequence[int]) -> Lookup:
        tokens, now = prompt[: self.most(prompt)], time.monotonic()
        steps = schedule.plan(self._mine.digest, [tokens], self._step)
        matches = (graft.usable(Match.of(resolved, steps)) for resolved in self._trusted)
        held = max((match for match in matches if match.steps), key=lambda m: m.steps, default=None)
        if held and held.steps == len(steps):
            return Lookup(None, now, verdict=held)
        if outage := self._connection.resolver.registry_breaker.reason():
            return Lookup(None, now, verdict=held or outage, miss=outage)
        future = self._running.get(steps[-1].key)
        if future is None or future.done():
            future = self._running[steps[-1].key] = self._pool.submit(self._find, prompt, steps, now)
        return Lookup(future, now, held, again=partial(self._in_registry, prompt, steps))

    def poll(self, lookup: Lookup) -> Match | MissReason | None:
        """None while it is still worth waiting."""
        if lookup.verdict is None and lookup.future:
            # What was preloaded keeps half the deadline to be loaded in.
            now, held, patience = time.monotonic(), lookup.held, self._deadline / (2 if lookup.held else 1)
            if lookup.future.done():
                found, ended = lookup.future.result()
            elif now > lookup.started + patience:
                found, ended = self._late(), now
                self._leave_alone(found, lookup.again, patience)
            else:
                return None
            lookup.miss = found if isinstance(found, MissReason) else None
            better = held and (isinstance(found, MissReason) or held.steps >= found.steps)
            lookup.verdict, lookup.seconds = held if better else found, min(ended - lookup.started, patience)
        return lookup.verdict

    def _leave_alone(self, reason: MissReason, lookup: Callable[[], object], seconds: float) -> None:
        self._connection.resolver.registry_breaker.trip(
            reason, partial(recovery.lookup_is_quick, lookup, seconds)
        )

    def _late(self) -> MissReason:
        return MissReason("deadline", f"the registry has not been answering within {self._deadline:g} s")

    def _find(
        self, prompt: Sequence[int], steps: Sequence[Step], started: float
    ) -> tuple[Match | MissReason, float]:
        try:
            late = time.monotonic() > started + self._deadline
            found = self._late() if late else self._in_registry(prompt, steps)
        except Unreachable as error:
            found = MissReason.of(error)
            self._leave_alone(found, partial(self._in_registry, prompt, steps), self._deadline)
        except Exception as error:  # Whatever it is, it must cost only a recompute.
            log.exception("kvgraft failed in a lookup")
            found = MissReason("no registry", repr(error))
        return found, time.monotonic()

    def _still_trusted(self, resolved: ArtifactWithSource) -> bool:
        try:
            self._connection.verifier.check(resolved)
        except Exception as error:
            if resolved in self._trusted:
                log.warning("kvgraft no longer grafts %s: %s", resolved.label, error)
            return False
        return True

    def _watch_trust(self) -> None:
        """A key may be revoked at any time. Reading the log can block, so no request waits for it."""
        while not self._closed.wait(_TRUST_SECONDS):
            trusted = list(filter(self._still_trusted, self._preloaded))
            if (purges := self._connection.home.purges()) != self._purges_checked:
                self._trusted = []
                try:
                    self._preloaded = list(filter(self._still_stored, self._preloaded))
                except KvgraftError:
                    continue
                self._purges_checked = purges
            self._trusted = [resolved for resolved in trusted if resolved in self._preloaded]

    def _still_stored(self, resolved: ArtifactWithSource) -> bool:
        catalog = self._connection.catalog
        return bool(purging.still_stored(catalog, resolved.namespace, [resolved.artifact.digest]).stored)

    def _in_registry(self, prompt: Sequence[int], steps: Sequence[Step]) -> Match | MissReason:
        namespace = self._connection.namespace
        search = PrefixSearch(
            self._connection.resolver, namespace, self._mine, steps, schedule.opening([prompt])
        )
        try:
            match = graft.best(search, len(steps))
            if match:
                self._require_layout(match.resolved)
        except Unreachable:
            raise
        except KvgraftError as error:
            return MissReason.of(error)
        return graft.usable(match) if match else search.reason

    def _require_layout(self, resolved: ArtifactWithSource) -> None:
        if resolved.artifact.state.parts != self._layout:
            raise IntegrityError(f"{resolved.label} does not have this server's layout of state")

    def preload(self, references: Sequence[str]) -> None:
        """Into the local cache. A server must start even if that fails."""
        for reference in references:
            try:
                if files.is_archive(reference):
                    raise InvalidInput("it is an archive: run `kvgraft publish` first")
                resolved = self._connection.resolver.resolve_for(reference, self._mine)
                self._require_layout(resolved)
                source = self._connection.resolver.source(resolved.namespace, "pull")
                source.check_all(resolved.artifact.chunks)
            except KvgraftError as error:
                log.warning("kvgraft did not preload %s: %s", reference, error)
            else:
                self._preloaded.append(resolved)
                log.info("kvgraft preloaded %s: %s tokens", reference, f"{resolved.artifact.tokens:,}")
        self._trusted = list(self._preloaded)
        if self._preloaded:
            threading.Thread(target=self._watch_trust, name="kvgraft-trust", daemon=True).start()

    def report(self) -> None:
        """So that an upgrade does not silently empty the cache."""
        connection, namespace = self._connection, self._connection.namespace
        tags: dict[str, set[str]] = defaultdict(set)
        examples = {}
        try:
            for row in connection.catalog.artifacts.listing(namespace):
                if row.kind == "state" and row.tags:
                    tags[row.fingerprint].update(row.tags)
                    examples[row.fingerprint] = row.digest
            ours = tags.pop(self._mine.digest, set())
            others = sorted(
                ((held - ours, key) for key, held in tags.items() if held - ours), key=lambda p: -len(p[0])
            )
            total = len(ours.union(*tags.values()))
            say = log.warning if others else log.info
            say("kvgraft: %d of %d tags in the namespace %s match this server", len(ours), total, namespace)
            for names, key in others[:_MOST_EXPLAINED]:
                theirs = connection.catalog.artifacts.get(namespace, examples[key]).fingerprint
                difference = fingerprint.summarise_mismatch(theirs, self._mine)
                log.warning("kvgraft: for %d tags, such as %s, %s", len(names), min(names), difference)
        except KvgraftError as error:
            log.warning("kvgraft cannot say which tags match this server: %s", error)
