"""Verified state that a process keeps, in host memory or on a device.

An engine only ever gets copies, so nothing that a caller does can alter what is kept. Trust is not
remembered here: it is checked again before every graft.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvgraft.base.digest import Bytes
from kvgraft.formats.manifest import Chunk
from kvgraft_worker.base import environment, hardware

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_MOST_REMEMBERED = 100_000


@dataclass(slots=True)
class _Place(Generic[V]):
    size: int
    used: int
    value: V | None = None


class Tier(Generic[K, V]):
    """Something new displaces only what has gone unused since before its own previous use.

    So a scan displaces nothing, and neither does a round of more artifacts than fit. Of one artifact that is
    too large, the first steps stay, since later ones are of no use without them.
    """

    def __init__(self, limit: int, *, from_first_use: bool = False) -> None:
        """By default nothing is kept before its second use, so that a lone graft holds its state once."""
        self.limit = limit
        self.size = 0
        self._from_first_use = from_first_use
        self._lock = threading.Lock()
        self._clock = 0
        self._places: OrderedDict[K, _Place[V]] = OrderedDict()
        self._last_used: OrderedDict[K, int] = OrderedDict()

    def announce(self, sizes: Mapping[K, int]) -> None:
        """Note a graft's use of these, first step first, and make room for those that deserve it."""
        with self._lock:
            self._clock += 1
            self._touch(sizes)
            admitting = True
            for key, size in sizes.items():
                if key in self._places:
                    continue
                previous = self._last_used.pop(key, 0)
                admitting = admitting and bool(previous or self._from_first_use)
                if admitting := admitting and self._make_room(size, previous):
                    self._places[key] = _Place(size, self._clock)
                    self.size += size
                else:
                    self._last_used[key] = self._clock
            self._touch(sizes)
            while len(self._last_used) > _MOST_REMEMBERED:
                self._last_used.popitem(last=False)

    def _touch(self, keys: Mapping[K, int]) -> None:
        for key in reversed(list(keys)):
            if place := self._places.get(key):
                place.used = self._clock
                self._places.move_to_end(key)

    def _make_room(self, size: int, previous: int) -> bool:
        while size <= self.limit < self.size + size:
            key, oldest = next(iter(self._places.items()))
            if oldest.used >= previous:
                return False
            del self._places[key]
            self.size -= oldest.size
            self._last_used[key] = oldest.used
        return size <= self.limit

    def get(self, key: K) -> V | None:
        place = self._places.get(key)
        return place.value if place else None

    def has_room_for(self, key: K) -> bool:
        return key in self._places

    def put(self, key: K, verified: V) -> None:
        if place := self._places.get(key):
            place.value = verified

    def clear(self) -> None:
        with self._lock:
            self._places.clear()
            self._last_used.clear()
            self.size = 0


def memory_tier(*, processes: int = 1, from_first_use: bool = False) -> Tier[Chunk, Bytes]:
    """By default a quarter of the memory that is free now, shared among `processes`."""
    limit = environment.memory_cache_size()
    default = hardware.free_memory() // 4 // processes
    return Tier(default if limit is None else limit, from_first_use=from_first_use)
