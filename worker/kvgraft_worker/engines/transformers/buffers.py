"""Host memory for caches."""

import math
import mmap
import weakref
from bisect import bisect_left, bisect_right
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from operator import itemgetter

import numpy as np

from kvgraft.base import background
from kvgraft.base.digest import Bytes

_ROUND_TO = 2 << 20
_START = itemgetter(0)
_END = itemgetter(1)


class VerifiedRows:
    """The rows of a buffer that hold verified state, each run with a label for that state.

    Anything that may write to rows forgets them.
    """

    def __init__(self, layout: object = None) -> None:
        self.layout = layout
        self._rows: list[tuple[int, int, object]] = []
        """The start, end and label of runs that do not overlap, in order."""

    def holds(self, start: int, end: int, label: object) -> bool:
        at = bisect_left(self._rows, start, key=_START)
        return self._rows[at : at + 1] == [(start, end, label)]

    def note(self, start: int, end: int, label: object) -> None:
        self._rows[self._meeting(start, end)] = [(start, end, label)]

    def forget(self, start: int = 0, end: float = math.inf) -> None:
        del self._rows[self._meeting(start, end)]

    def _meeting(self, start: int, end: float) -> slice:
        return slice(bisect_right(self._rows, start, key=_END), bisect_left(self._rows, end, key=_START))


class Buffers:
    """Keeps the last freed buffer for the next prompt: faulting in new pages costs more than filling them."""

    def __init__(self) -> None:
        self._spare: deque[tuple[mmap.mmap, VerifiedRows]] = deque(maxlen=1)
        self._reserved: tuple[mmap.mmap, Future[None]] | None = None
        """A buffer for the next prompt, and the work of faulting it in."""

    def reserve(self, size: int) -> None:
        """Fault in a buffer on another thread, for a prompt that is known to be coming."""
        memory = _map(size)
        pages = np.frombuffer(memory, np.uint8)[: size + size // 16 : mmap.PAGESIZE]
        self._reserved = memory, background.start(partial(pages.fill, 0), "reserve")

    def cancel(self) -> None:
        """Give back what was reserved, if it will not be used."""
        self._reserved = None

    def drop_spare(self) -> None:
        """Let go of the spare buffer, and of each that is in use once it is freed."""
        self._spare = deque(maxlen=1)  # Those in use go back to the old deque, which goes with them.

    def take(self, size: int, layout: object) -> tuple[Bytes, VerifiedRows]:
        """Return page-aligned memory, and what it is known to hold. It comes back once nothing views it."""
        verified = VerifiedRows(layout)
        spare = self._spare.pop() if self._spare else None
        if self._reserved and size > len(self._reserved[0]):
            self.cancel()
        if self._reserved and _fits(self._reserved[0], size):
            memory, faulting_in = self._reserved
            self._reserved = None
            faulting_in.result()
        elif spare and _fits(spare[0], size):
            memory, earlier = spare
            verified = earlier if earlier.layout == layout else verified
        else:
            del spare  # Unmapped before the new one is mapped.
            memory = _map(size)
        array = np.frombuffer(memory, np.uint8)
        weakref.finalize(array, self._spare.append, (memory, verified)).atexit = False
        return array[:size], verified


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
