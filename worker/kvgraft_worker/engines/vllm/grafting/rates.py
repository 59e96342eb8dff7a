"""How fast this server has lately computed and loaded, and so whether a load is worth its wait."""

import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from cachetools import LRUCache

from kvgraft.formats.manifest import Chunk

_QUICK_SECONDS = 0.25
"""A load that takes less is never declined, and says more of the link's latency than of its rate."""
_LEAST_PATIENCE_SECONDS = 1
_PATIENCE = 1.5
"""A load is given up once it has taken so many times as long as computing would have."""
_LOADS = 3
_LOAD_MEMORY_SECONDS = 60
"""After this long a link is tried again."""
_DECAY = 0.8
_MOST_CHUNKS = 100_000


@dataclass(frozen=True, slots=True)
class _Load:
    """One measurement of the link."""

    bytes_a_second: float
    ended_at: float


class Rates:
    """Sums that fade for computing, and the last few loads. `_loaded` has chunks that are probably near."""

    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0
        self._loads: deque[_Load] = deque(maxlen=_LOADS)
        self._loaded: LRUCache[Chunk, None] = LRUCache(_MOST_CHUNKS)

    def note_computed(self, tokens: int, seconds: float) -> None:
        """Note the time from a prompt's first pass to its first token, with all that shared those passes."""
        self._tokens = _DECAY * self._tokens + tokens
        self._seconds = _DECAY * self._seconds + seconds

    def note_fetched(self, size: int, waited: float) -> None:
        rate = size / waited if waited >= _QUICK_SECONDS else math.inf
        self._loads.append(_Load(rate, time.monotonic()))

    def note_near(self, chunks: Iterable[Chunk]) -> None:
        self._loaded.update(dict.fromkeys(chunks))

    def seconds_to_compute(self, tokens: int) -> float:
        return tokens * self._seconds / self._tokens if self._tokens else math.inf

    def seconds_to_load(self, chunks: Iterable[Chunk]) -> float:
        """Estimate one rank's load by the fastest of the last few, so that one hiccup declines nothing."""
        since = time.monotonic() - _LOAD_MEMORY_SECONDS
        rate = max((load.bytes_a_second for load in self._loads if load.ended_at > since), default=math.inf)
        if rate == math.inf:
            return 0
        return sum(chunk.size for chunk in chunks if chunk not in self._loaded) / rate

    def is_worth_loading(self, seconds: float, tokens: int) -> bool:
        return seconds <= max(self.seconds_to_compute(tokens), _QUICK_SECONDS)

    def patience(self, tokens: int) -> float:
        """Return how long to wait for a load that was expected to pay."""
        return max(_PATIENCE * self.seconds_to_compute(tokens), _LEAST_PATIENCE_SECONDS)
