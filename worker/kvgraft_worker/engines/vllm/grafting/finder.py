"""The scheduler's half of the connector: finding trusted prefixes without ever making it wait."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from kvgraft.base import files
from kvgraft.base.background import Periodic, Pool
from kvgraft.connection import purging
from kvgraft.connection.connection import Connection
from kvgraft.connection.lookup import Match, PrefixSearch
from kvgraft.connection.misses import MissReason
from kvgraft.errors import IntegrityError, InvalidInput, KvgraftError
from kvgraft.formats import fingerprint, schedule
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.manifest import Chunk, Part
from kvgraft.formats.schedule import Step
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft_worker.core import graft
from kvgraft_worker.core.timed_lookup import Found, TimedLookup

log = logging.getLogger("vllm.kvgraft")

_THREADS = 4
_TRUST_SECONDS = 2
_MOST_EXPLAINED = 8
_QUIET_SECONDS = 60

T = TypeVar("T")


@dataclass(slots=True)
class RequestLookup:
    """The search for one request's prefix, among what was preloaded and in the registry."""

    running: TimedLookup[Found] | None
    """None if the registry was not asked."""
    started: float
    steps: Sequence[Step]
    preloaded: Match | None = None
    """The best of what was preloaded."""
    seconds: float = 0
    """How long it took to have a verdict. The time that it then waited in vLLM's queue does not count."""
    verdict: Match | MissReason | None = None
    miss: MissReason | None = None
    """Why the registry had nothing, even if `preloaded` stood in."""

    @property
    def match(self) -> Match | None:
        """All the steps that the artifact shares with the prompt, even past its last restore point."""
        return Match.of(self.verdict.resolved, self.steps) if isinstance(self.verdict, Match) else None


class Warnings:
    """Logs each kind of trouble at most once a minute."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def say(self, kind: str, text: str) -> None:
        now = time.monotonic()
        if now >= self._quiet_until.get(kind, now):
            self._quiet_until[kind] = now + _QUIET_SECONDS
            log.warning("%s", text)

    def of_miss(self, reason: MissReason) -> None:
        self.say(reason.kind, f"kvgraft is computing instead of grafting: {reason}")


def _result_of(running: TimedLookup[T]) -> T | MissReason:
    """Return a lookup's result. Whatever went wrong in it must cost only a recompute."""
    try:
        return running.result()
    except KvgraftError as error:
        return MissReason.of(error)
    except Exception as error:
        log.exception("kvgraft failed in a lookup")
        return MissReason("no registry", repr(error))


class Finder:
    """Finds prefixes for one server. `_trusted` has the preloaded artifacts that may still be grafted."""

    def __init__(
        self, connection: Connection, server_fingerprint: Fingerprint, layout: Sequence[Part], deadline: float
    ) -> None:
        self._connection = connection
        self._fingerprint = server_fingerprint
        self._layout = tuple(layout)
        self._deadline = deadline
        self._step = int(server_fingerprint["step"])
        self._pool = Pool(_THREADS, "lookup")
        self._running: WeakValueDictionary[str, TimedLookup[Found]] = WeakValueDictionary()
        """By each prompt's last step, so that equal prompts share a lookup."""
        self._preloaded: list[ArtifactWithSource] = []
        self._trusted: list[ArtifactWithSource] = []
        self._trust_checker = Periodic("trust", self._check_trust)
        self._purges = connection.home.purges()
        """The home's mark of erasures, as `was_purged` last saw it."""
        self._purges_checked = self._purges
        """The mark under which the preloaded artifacts were last found to be still stored."""
        self._next_purge_check = 0.0

    def close(self) -> None:
        self._trust_checker.close()
        self._pool.close(drop_unstarted=True)

    def was_purged(self) -> bool:
        """Tell whether something was erased since this last said so. Most calls do not read the home."""
        before = self._purges
        now = time.monotonic()
        if now >= self._next_purge_check:
            self._purges = self._connection.home.purges()
            self._next_purge_check = now + _TRUST_SECONDS
        return before != self._purges

    def most(self, prompt: Sequence[int]) -> int:
        """Return how many tokens could be grafted: whole steps, and never the last token."""
        # State holds no logits, so the last token must run.
        return (len(prompt) - 1) // self._step * self._step

    def start(self, prompt: Sequence[int]) -> RequestLookup:
        """Begin a prompt's lookup, unless what was preloaded covers it or the registry is down."""
        tokens = prompt[: self.most(prompt)]
        now = time.monotonic()
        steps = schedule.plan(self._fingerprint.digest, [tokens], self._step)
        matches = (graft.usable(Match.of(resolved, steps)) for resolved in self._trusted)
        preloaded = max((match for match in matches if match.steps), key=lambda m: m.steps, default=None)
        if preloaded and preloaded.steps == len(steps):
            return RequestLookup(None, now, steps, verdict=preloaded)
        if outage := self.outage():
            return RequestLookup(None, now, steps, verdict=preloaded or outage, miss=outage)
        running = self._running.get(steps[-1].key)
        if running is None or running.has_ended():
            running = self.run(partial(self._in_registry, prompt, steps))
            self._running[steps[-1].key] = running
        return RequestLookup(running, now, steps, preloaded)

    def outage(self) -> MissReason | None:
        """Return why the registry is not being asked, if it is not."""
        return self._connection.resolver.registry_breaker.reason()

    def run(self, find: Callable[[], T]) -> TimedLookup[T]:
        """Start any lookup on this finder's threads."""
        return TimedLookup(find, self._connection.resolver.registry_breaker, self._deadline, self._submit)

    def result_within(
        self, running: TimedLookup[T], started: float, patience: float | None = None
    ) -> T | MissReason | None:
        """Return a lookup's result, or None while it is still worth waiting."""
        patience = patience or self._deadline
        if running.has_ended():
            return _result_of(running)
        if time.monotonic() <= started + patience:
            return None
        late = MissReason("deadline", f"the registry has not been answering within {self._deadline:g} s")
        running.give_up(late, patience)
        return late

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        """Queue a lookup. Once the finder is closed, none ever ends."""
        return self._pool.submit(work) or Future()

    def poll(self, lookup: RequestLookup) -> Found | None:
        """Return a lookup's verdict, or None while it is still worth waiting."""
        if lookup.verdict is not None or lookup.running is None:
            return lookup.verdict
        preloaded = lookup.preloaded
        # What was preloaded keeps half the deadline to be loaded in.
        patience = self._deadline / 2 if preloaded else self._deadline
        found = self.result_within(lookup.running, lookup.started, patience)
        if found is None:
            return None
        if isinstance(found, MissReason):
            lookup.miss = found
            lookup.verdict = preloaded or found
        else:
            lookup.verdict = preloaded if preloaded and preloaded.steps >= found.steps else found
        lookup.seconds = min(lookup.running.ended_at - lookup.started, patience)
        return lookup.verdict

    def _still_trusted(self, resolved: ArtifactWithSource) -> bool:
        try:
            self._connection.verifier.check(resolved)
        except Exception as error:
            if resolved in self._trusted:
                log.warning("kvgraft no longer grafts %s: %s", resolved.label, error)
            return False
        return True

    def _check_trust(self) -> float:
        """Check again what was preloaded. Reading the log can block, so no request waits for this."""
        trusted = list(filter(self._still_trusted, self._preloaded))
        purges = self._connection.home.purges()
        if purges != self._purges_checked:
            self._trusted = []
            try:
                self._preloaded = list(filter(self._still_stored, self._preloaded))
            except KvgraftError:
                return _TRUST_SECONDS
            self._purges_checked = purges
        self._trusted = [resolved for resolved in trusted if resolved in self._preloaded]
        return _TRUST_SECONDS

    def _still_stored(self, resolved: ArtifactWithSource) -> bool:
        catalog = self._connection.catalog
        return bool(purging.still_stored(catalog, resolved.namespace, [resolved.artifact.digest]).stored)

    def _in_registry(self, prompt: Sequence[int], steps: Sequence[Step]) -> Match | MissReason:
        namespace = self._connection.namespace
        search = PrefixSearch(
            self._connection.resolver, namespace, self._fingerprint, steps, schedule.opening([prompt])
        )
        match = graft.best(search, len(steps))
        if match is None:
            return search.reason
        self._require_layout(match.resolved)
        return graft.usable(match)

    def _require_layout(self, resolved: ArtifactWithSource) -> None:
        if resolved.artifact.state.parts != self._layout:
            raise IntegrityError(f"{resolved.label} does not have this server's layout of state")

    def preload(self, references: Sequence[str]) -> list[Chunk]:
        """Pull artifacts into the local cache, and return their chunks. A failure must not stop a server."""
        for reference in references:
            try:
                if files.is_archive(reference):
                    raise InvalidInput("it is an archive: run `kvgraft publish` first")
                resolved = self._connection.resolver.resolve_for(reference, self._fingerprint)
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
            self._trust_checker.start(_TRUST_SECONDS)
        return [chunk for resolved in self._preloaded for chunk in resolved.artifact.chunks]

    def report(self) -> None:
        """Log how many tags match this server, so that an upgrade does not silently empty the cache."""
        connection = self._connection
        namespace = self._connection.namespace
        tags: dict[str, set[str]] = defaultdict(set)
        examples = {}
        try:
            for row in connection.catalog.artifacts.listing(namespace):
                if row.kind == "state" and row.tags:
                    tags[row.fingerprint].update(row.tags)
                    examples[row.fingerprint] = row.digest
            matching = tags.pop(self._fingerprint.digest, set())
            others = [(names - matching, key) for key, names in tags.items() if names - matching]
            others.sort(key=lambda other: -len(other[0]))
            total = len(matching.union(*tags.values()))
            say = log.warning if others else log.info
            say(
                "kvgraft: %d of %d tags in the namespace %s match this server",
                len(matching),
                total,
                namespace,
            )
            for names, key in others[:_MOST_EXPLAINED]:
                stored = connection.catalog.artifacts.get(namespace, examples[key]).fingerprint
                difference = fingerprint.summarise_mismatch(stored, self._fingerprint)
                log.warning("kvgraft: for %d tags, such as %s, %s", len(names), min(names), difference)
        except KvgraftError as error:
            log.warning("kvgraft cannot say which tags match this server: %s", error)
