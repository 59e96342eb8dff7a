"""Host memory for caches."""

import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from kvgraft.digest import Bytes

_ROUND_TO = 2 << 20


class Buffers:
    """Keeps the last freed buffer for the next prompt: faulting in new pages costs more than filling them."""

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=1)
        self._reserved: tuple[mmap.mmap, threading.Thread] | None = None

    def reserve(self, size: int) -> None:
        """Fault in a buffer on another thread, for a prompt that is known to be coming."""
        memory = _map(size)
        pages = np.frombuffer(memory, np.uint8)[: size + size // 16 : mmap.PAGESIZE]
        toucher = threading.Thread(target=pages.fill, args=(0,), daemon=True)
        toucher.start()
        self._reserved = memory, toucher

    def take(self, size: int) -> Bytes:
        """Page-aligned memory of any content. It is taken back once nothing views it."""
        if self._reserved and _fits(self._reserved[0], size):
            (memory, toucher), self._reserved = self._reserved, None
            toucher.join()
        elif self._spare and _fits(self._spare[0], size):
            memory = self._spare.pop()
        else:
            self._spare.clear()
            memory = _map(size)
        array = np.frombuffer(memory, np.uint8)
        weakref.finalize(array, self._spare.append, memory).atexit = False
        return array[:size]


def _fits(memory: mmap.mmap, size: int) -> bool:
    return size <= len(memory) <= 2 * size + 2 * _ROUND_TO


def _map(size: int) -> mmap.mmap:
    # Pages cost nothing until they are touched, and the slack lets a longer question fit.
    size += size // 4 + _ROUND_TO
    size -= size % _ROUND_TO
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
