"""The prompts that wait to be stored."""

import threading
from collections import deque
from collections.abc import Callable

from kvgraft.catalog.conversations import StoringTerms
from kvgraft_worker.core.conversations.drafting import ComputedPrompt
from kvgraft_worker.core.kept_steps import KeptSteps

_MOST_PROMPTS = 1024
_MOST_TOKENS = 2_000_000


class Backlog:
    """A bounded queue that drops its oldest prompts. Their state is in `kept`.

    A prompt is `_unconfirmed` until a probe that ran after it has shown the model to be unchanged.
    """

    def __init__(self, kept: KeptSteps) -> None:
        self._kept = kept
        self._lock = threading.Lock()
        self._unconfirmed: deque[ComputedPrompt] = deque()
        self._confirmed: deque[ComputedPrompt] = deque()
        self._tokens = 0
        self.dropped = 0

    def __len__(self) -> int:
        return len(self._unconfirmed) + len(self._confirmed)

    @property
    def has_unconfirmed(self) -> bool:
        return bool(self._unconfirmed)

    def add(self, computed: ComputedPrompt) -> None:
        with self._lock:
            self._unconfirmed.append(computed)
            self._tokens += computed.prompt.token_count
            while len(self) > 1 and (len(self) > _MOST_PROMPTS or self._tokens > _MOST_TOKENS):
                self._drop((self._confirmed or self._unconfirmed).popleft())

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
            was_forgotten = computed.memory_era is not self._kept.era
            return terms is None or computed.terms.era < terms.era or was_forgotten

        with self._lock:
            for queue in (self._confirmed, self._unconfirmed):
                for computed in list(filter(is_stale, queue)):
                    queue.remove(computed)
                    self._drop(computed)

    def settle(self, is_sound: Callable[[ComputedPrompt], bool]) -> None:
        """Confirm or drop each prompt that waits for a probe."""
        with self._lock:
            while self._unconfirmed:
                computed = self._unconfirmed.popleft()
                if is_sound(computed) and computed.memory_era is self._kept.era:
                    self._confirmed.append(computed)
                else:
                    self._drop(computed)

    def _drop(self, computed: ComputedPrompt) -> None:
        self._tokens -= computed.prompt.token_count
        self.dropped += 1
