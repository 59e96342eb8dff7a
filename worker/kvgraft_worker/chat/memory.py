"""What a worker remembers of the chats that it has rendered, so that a next turn does not repeat it."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from kvgraft_worker.base.caller import HashedCaller

_MOST_BYTES = 64 << 20
_BYTES_OF_AN_ENTRY = 512


@dataclass(frozen=True, slots=True)
class _Entry:
    """A remembered value, and about how many bytes it takes."""

    value: Any
    size: int


class ChatMemory:
    """The entries that were used last, of all callers, up to a bound on their size. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(_MOST_BYTES, getsizeof=lambda entry: entry.size)
        self._purges: object = None

    def of(self, caller: HashedCaller) -> "CallersMemory":
        return CallersMemory(self, caller)

    def get(self, key: Hashable) -> Any:
        with self._lock:
            entry = self._entries.get(key)
        return entry.value if entry else None

    def put(self, key: Hashable, value: object, size: int) -> None:
        entry = _Entry(value, size + _BYTES_OF_AN_ENTRY)
        if entry.size <= _MOST_BYTES:
            with self._lock:
                self._entries[key] = entry

    def follow_purges(self, purges: object) -> None:
        """Forget everything if `Home.purges` has changed, since entries hold text that may be erased."""
        with self._lock:
            if purges != self._purges:
                self._entries.clear()
            self._purges = purges


@dataclass(frozen=True, slots=True)
class CallersMemory:
    """One caller's entries. Another's are never found, so the time of a call says nothing of them."""

    _all: ChatMemory
    caller: HashedCaller

    def get(self, key: Hashable) -> Any:
        """What was put under `key`, or None."""
        return self._all.get((self.caller.identity, key))

    def put(self, key: Hashable, value: object, size: int) -> None:
        """Remember a value that nobody changes, of about `size` bytes."""
        self._all.put((self.caller.identity, key), value, size)
