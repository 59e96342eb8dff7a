"""The prompts that wait to be stored, and the probe that must vouch for the model before they are signed."""

import threading
import time
from collections import deque
from contextlib import suppress

from kvgraft.base import background
from kvgraft.catalog.conversations import StoringTerms
from kvgraft.errors import KvgraftError
from kvgraft_worker.core.conversations.drafting import ComputedPrompt
from kvgraft_worker.core.model_runner import GraftingRunner

_MOST_PROMPTS = 1024
_MOST_TOKENS = 2_000_000

# A probe holds the model, so it waits for a lull. A model that is never idle gives it this share of its time.
_BUSY_SHARE = 0.01
_SHORTEST_LULL_SECONDS = 0.02
_LONGEST_LULL_SECONDS = 0.1


class Backlog:
    """A bounded queue that drops its oldest prompts.

    A prompt is `_unconfirmed` until a probe that ran after it has shown the model to be unchanged. One probe
    serves all that wait, unless the program holds the model too, and so could change it and change it back.
    """

    def __init__(self, runner: GraftingRunner) -> None:
        self._runner = runner
        self._lock = threading.Lock()
        self._unconfirmed: deque[ComputedPrompt] = deque()
        self._confirmed: deque[ComputedPrompt] = deque()
        self._tokens = 0
        self._probe_seconds = 0.0
        self._probed_at = time.monotonic()
        self.dropped = 0

    def __len__(self) -> int:
        return len(self._unconfirmed) + len(self._confirmed)

    @property
    def lull(self) -> float:
        """The seconds for which the model must have been idle before a probe."""
        return min(max(self._probe_seconds, _SHORTEST_LULL_SECONDS), _LONGEST_LULL_SECONDS)

    def add(self, computed: ComputedPrompt) -> None:
        """Queue a prompt. It is called while the runner is working."""
        with self._lock:
            self._unconfirmed.append(computed)
            self._tokens += computed.prompt.token_count
            while len(self) > 1 and (len(self) > _MOST_PROMPTS or self._tokens > _MOST_TOKENS):
                self._drop((self._confirmed or self._unconfirmed).popleft())
        if self._runner.is_shared:
            self._confirm(capacity=0)

    def take(self) -> ComputedPrompt | None:
        """Remove and return the oldest prompt that may be signed."""
        with self._lock:
            if not self._confirmed:
                return None
            computed = self._confirmed.popleft()
            self._tokens -= computed.prompt.token_count
            return computed

    def drop_stale(self, terms: StoringTerms | None) -> None:
        """Drop the prompts that ran on earlier terms than these, or before the memory was last emptied."""

        def is_stale(computed: ComputedPrompt) -> bool:
            was_forgotten = computed.memory_era is not self._runner.kept.era
            return terms is None or computed.terms.era < terms.era or was_forgotten

        with self._lock:
            for queue in (self._confirmed, self._unconfirmed):
                for computed in list(filter(is_stale, queue)):
                    queue.remove(computed)
                    self._drop(computed)

    def confirm_if_due(self) -> None:
        """Probe the model if it has been idle for a moment, or if the last probe was long ago."""
        if not self._unconfirmed:
            return
        now = time.monotonic()
        if now - self._probed_at < self._probe_seconds / _BUSY_SHARE:
            if now - self._runner.idle_since < self.lull or not self._runner.lock.acquire(blocking=False):
                return
            self._runner.lock.release()
        # On a thread that then ends: torch gives each a pool, and a lasting one would slow the model's.
        background.start(self.confirm_now, "probe").result()

    def confirm_now(self) -> None:
        """Wait for the model, and probe it."""
        if self._unconfirmed:
            with self._runner.working():
                # The engine keeps one buffer for the next prompt, which a small one would replace.
                self._confirm(self._runner.last_capacity)

    def _confirm(self, capacity: int) -> None:
        runner = self._runner
        started = time.monotonic()
        is_unchanged = False
        with suppress(KvgraftError):
            runner.require_unchanged(runner.fingerprint, signing=True, capacity=capacity)
            is_unchanged = True
        self._probed_at = time.monotonic()
        self._probe_seconds = self._probed_at - started
        with self._lock:
            while self._unconfirmed:
                computed = self._unconfirmed.popleft()
                is_of_this_model = computed.sent.fingerprint == runner.fingerprint.digest
                if is_unchanged and is_of_this_model and computed.memory_era is runner.kept.era:
                    self._confirmed.append(computed)
                else:
                    self._drop(computed)

    def _drop(self, computed: ComputedPrompt) -> None:
        self._tokens -= computed.prompt.token_count
        self.dropped += 1
