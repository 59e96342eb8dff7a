"""The probe that must vouch for a worker's model before the prompts that it ran are signed."""

import time
from contextlib import suppress

from kvgraft.base import background
from kvgraft.errors import KvgraftError
from kvgraft_worker.core.conversations.backlog import Backlog
from kvgraft_worker.core.model_runner import GraftingRunner

# A probe holds the model, so it waits for a lull. A model that is never idle gives it this share of its time.
_BUSY_SHARE = 0.01
_SHORTEST_LULL_SECONDS = 0.02
_LONGEST_LULL_SECONDS = 0.1


class Prober:
    """Confirms a backlog's prompts. One probe serves all that wait."""

    def __init__(self, runner: GraftingRunner, backlog: Backlog) -> None:
        self._runner = runner
        self._backlog = backlog
        self._probe_seconds = 0.0
        self._probed_at = time.monotonic()

    @property
    def lull(self) -> float:
        """The seconds for which the model must have been idle before a probe."""
        return min(max(self._probe_seconds, _SHORTEST_LULL_SECONDS), _LONGEST_LULL_SECONDS)

    def confirm_if_due(self) -> None:
        """Probe the model if it has been idle for a moment, or if the last probe was long ago."""
        if not self._backlog.has_unconfirmed:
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
        if self._backlog.has_unconfirmed:
            with self._runner.working():
                # The engine keeps one buffer for the next prompt, which a small one would replace.
                self.confirm(self._runner.last_capacity)

    def confirm(self, capacity: int) -> None:
        """Probe the model, while the runner is working."""
        runner = self._runner
        started = time.monotonic()
        is_unchanged = False
        with suppress(KvgraftError):
            runner.require_unchanged(runner.fingerprint, signing=True, capacity=capacity)
            is_unchanged = True
        self._probed_at = time.monotonic()
        self._probe_seconds = self._probed_at - started
        self._backlog.settle(
            lambda computed: is_unchanged and computed.sent.fingerprint == runner.fingerprint.digest
        )
