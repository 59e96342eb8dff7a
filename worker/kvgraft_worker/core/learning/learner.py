"""A server's side of learning. A request only hands its prompt over, and one thread does the rest."""

import logging
import queue
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kvgraft.base import background
from kvgraft.connection.connection import Connection
from kvgraft.connection.lookup import PrefixSearch
from kvgraft.errors import KvgraftError
from kvgraft.formats import schedule
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.manifest import Part
from kvgraft.formats.schedule import Step
from kvgraft_worker.base.caller import NOBODY, HashedCaller
from kvgraft_worker.core import graft
from kvgraft_worker.core.learning.counting import LearningPolicy, PrefixCounter

_MOST_WAITING = 256
_AGAIN_SECONDS = 300
"""How long before a prefix that was posted, or found stored, is looked at again."""
_PAUSE_SECONDS = 5
"""How long nothing is posted after the registry has refused, or failed."""
_QUIET_SECONDS = 600


@dataclass(frozen=True, slots=True)
class _Seen:
    """A request's prompt, while it waits to be counted."""

    fingerprint: Fingerprint
    layout: Sequence[Part]
    segments: Sequence[Sequence[int]]
    caller: HashedCaller
    instructions: Callable[[], int]


def _cut(segments: Sequence[Sequence[int]], count: int) -> list[Sequence[int]]:
    """Return the first `count` tokens, in their segments."""
    kept = []
    for segment in segments:
        if count > 0:
            kept.append(segment[:count])
        count -= len(segment)
    return kept


class Learner:
    """Counts a server's prompts, and asks the registry for the prefixes that recur.

    `_waiting` has the prompts that its thread has yet to count. After a failure nothing is posted before
    `_paused_until`, and no other warning is logged before `_quiet_until`.
    """

    def __init__(self, connection: Connection, policy: LearningPolicy, log: logging.Logger) -> None:
        self._connection = connection
        self._log = log
        self._counter = PrefixCounter(policy)
        self._least_tokens = policy.tokens
        self._waiting: queue.Queue[_Seen | None] = queue.Queue(_MOST_WAITING)
        self._closed = False
        self._paused_until = 0.0
        self._quiet_until = 0.0
        background.start(self._run, "learn")

    def see(
        self,
        fingerprint: Fingerprint,
        layout: Sequence[Part],
        segments: Sequence[Sequence[int]],
        caller: HashedCaller = NOBODY,
        instructions: Callable[[], int] = lambda: 0,
    ) -> None:
        """Count a prompt, unless it is salted. It never waits: if the thread is behind, it is not counted.

        `instructions` gives how many of its first tokens are the system prompt and tools. That thread calls
        it, and only if the caller names no person.
        """
        if not caller.is_salted and sum(map(len, segments)) > self._least_tokens:
            with suppress(queue.Full):
                self._waiting.put_nowait(_Seen(fingerprint, layout, segments, caller, instructions))

    def close(self) -> None:
        self._closed = True
        with suppress(queue.Full):
            self._waiting.put_nowait(None)

    def _run(self) -> None:
        while (seen := self._waiting.get()) and not self._closed:
            try:
                self._consider(seen)
            except Exception as error:  # Whatever it is, serving goes on.
                self._pause(str(error) if isinstance(error, KvgraftError) else repr(error))
            finally:
                self._waiting.task_done()

    def _pause(self, why: str) -> None:
        now = time.monotonic()
        self._paused_until = now + _PAUSE_SECONDS
        if now >= self._quiet_until and not self._closed:
            self._quiet_until = now + _QUIET_SECONDS
            self._log.warning("kvgraft cannot ask for a prefix that recurs: %s", why)

    def _consider(self, seen: _Seen) -> None:
        size = int(seen.fingerprint["step"])
        now = time.monotonic()
        steps = schedule.plan(seen.fingerprint.digest, seen.segments, size)
        steps = steps[: self._counter.count(steps, size, now, seen.caller, seen.instructions)]
        if not steps or now < self._paused_until or self._connection.resolver.registry_breaker.reason():
            return
        learning = self._connection.catalog.learning
        namespace = self._connection.namespace
        # First, so that no token leaves this machine for a namespace that does not learn.
        if not learning.get(namespace, fail_fast=True).enabled:
            return self._pause(f"learning is off until an admin runs `kvgraft namespace learn {namespace}`")
        if not self._is_stored(seen, steps):
            learning.post(namespace, seen.fingerprint, _cut(seen.segments, steps[-1].end))
            self._log.info("kvgraft wants %s: %s tokens", steps[-1].key.short, f"{steps[-1].end:,}")
        self._counter.keep_quiet(steps[-1], seen.caller, now + _AGAIN_SECONDS)

    def _is_stored(self, seen: _Seen, steps: Sequence[Step]) -> bool:
        connection = self._connection
        opening = schedule.opening(seen.segments)
        search = PrefixSearch(connection.resolver, connection.namespace, seen.fingerprint, steps, opening)
        match = graft.best(search, len(steps))
        return match is not None and graft.usable(match).steps == len(steps)
