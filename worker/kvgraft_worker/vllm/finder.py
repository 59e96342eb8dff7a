"""The scheduler's half of the connector: finding trusted prefixes without ever making it wait."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

from kvgraft import archive, fingerprint, schedule
from kvgraft.connection import Connection
from kvgraft.errors import IntegrityError, InvalidInput, KvgraftError
from kvgraft.fingerprint import Fingerprint
from kvgraft.lookup import Match, MissReason, PrefixSearch
from kvgraft.manifest import Part
from kvgraft.schedule import Step
from kvgraft.source import Located

log = logging.getLogger("vllm.kvgraft")

_THREADS = 4
_MOST_EXPLAINED = 8


@dataclass(slots=True)
class Lookup:
    future: "Future[Match | MissReason]"
    started: float
    seconds: float | None = None
    """How long it took to have a verdict."""
    verdict: Match | MissReason | None = None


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
        self._running: WeakValueDictionary[str, Future[Match | MissReason]] = WeakValueDictionary()
        self._preloaded: list[Located] = []

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def most(self, prompt: Sequence[int]) -> int:
        """The tokens that could be grafted: whole steps, and never the last token, which gives the logits."""
        return (len(prompt) - 1) // self._step * self._step

    def start(self, prompt: Sequence[int]) -> Lookup:
        tokens, now = prompt[: self.most(prompt)], time.monotonic()
        steps = schedule.plan(self._mine.digest, [tokens], self._step)
        future = self._running.get(steps[-1].key)
        if future is None or future.done():
            future = self._running[steps[-1].key] = self._pool.submit(self._find, prompt, steps, now)
        return Lookup(future, now)

    def poll(self, lookup: Lookup) -> Match | MissReason | None:
        """None while it is still worth waiting."""
        if lookup.verdict is None:
            seconds = time.monotonic() - lookup.started
            if lookup.future.done():
                lookup.verdict, lookup.seconds = lookup.future.result(), min(seconds, self._deadline)
            elif seconds > self._deadline:
                lookup.verdict = self._late()
        return lookup.verdict

    def _late(self) -> MissReason:
        return MissReason("deadline", f"the registry did not answer within {self._deadline:g} s")

    def _find(self, prompt: Sequence[int], steps: Sequence[Step], started: float) -> Match | MissReason:
        try:
            held = self._among_preloaded(steps)
            if held and held.steps == len(steps):
                return held
            if time.monotonic() > started + self._deadline:
                return held or self._late()
            found = self._in_registry(prompt, steps)
            return held if held and (isinstance(found, MissReason) or held.steps >= found.steps) else found
        except Exception as error:  # Whatever it is, it must cost only a recompute.
            log.exception("kvgraft failed in a lookup")
            return MissReason("no registry", repr(error))

    def _among_preloaded(self, steps: Sequence[Step]) -> Match | None:
        for match in sorted((Match.of(found, steps) for found in self._preloaded), key=lambda m: -m.steps):
            try:
                if match.steps:
                    self._connection.check(match.located)  # Its key may have been revoked since.
                    return match
            except KvgraftError:
                continue
        return None

    def _in_registry(self, prompt: Sequence[int], steps: Sequence[Step]) -> Match | MissReason:
        namespace = self._connection.namespace
        search = PrefixSearch(self._connection, namespace, self._mine, steps, schedule.opening([prompt]))
        try:
            match = next(iter(search), None)
            if match:
                self._require_layout(match.located)
        except KvgraftError as error:
            return MissReason.of(error)
        return match or search.reason

    def _require_layout(self, located: Located) -> None:
        if located.artifact.state.parts != self._layout:
            raise IntegrityError(f"{located.label} does not have this server's layout of state")

    def preload(self, references: Sequence[str]) -> None:
        """Into the local cache. A server must start even if that fails."""
        for reference in references:
            try:
                if archive.is_archive(reference):
                    raise InvalidInput("it is an archive: run `kvgraft publish` first")
                located = self._connection.resolve_for(reference, self._mine)
                self._require_layout(located)
                source = self._connection.source(located.namespace, "pull")
                source.each(source.check, located.artifact.chunks, None)
            except KvgraftError as error:
                log.warning("kvgraft did not preload %s: %s", reference, error)
            else:
                self._preloaded.append(located)
                log.info("kvgraft preloaded %s: %s tokens", reference, f"{located.artifact.tokens:,}")

    def report(self) -> None:
        """So that an upgrade does not silently empty the cache."""
        connection, namespace = self._connection, self._connection.namespace
        tags: dict[str, set[str]] = defaultdict(set)
        examples = {}
        try:
            for row in connection.listing(namespace):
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
                theirs = connection.get(namespace, examples[key]).fingerprint
                difference = fingerprint.summarise_mismatch(theirs, self._mine)
                log.warning("kvgraft: for %d tags, such as %s, %s", len(names), min(names), difference)
        except KvgraftError as error:
            log.warning("kvgraft cannot say which tags match this server: %s", error)
