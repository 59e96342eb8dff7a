"""Host buffers that chunks pass through on their way to an engine, or from it."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from kvgraft.base.digest import Bytes

_SMALLEST = 1 << 12


class Ring:
    """A buffer is lent until nothing views it, and then goes round again.

    So whoever still needs one, such as a copy that has not finished, must hold on to it. The ring grows to
    what its borrowers hold at once, which they bound themselves, and keeps up to `most` bytes.
    """

    def __init__(self, most: int, pin: Callable[[int], Bytes] | None = None) -> None:
        """`pin` allocates memory that a device can read directly."""
        self._most = most
        self._pin = pin
        self._free: dict[int, deque[Bytes]] = defaultdict(deque)

    def allocate(self, size: int) -> Bytes:
        """Memory of the same kind, for the caller to keep."""
        if self._pin:
            with suppress(RuntimeError):  # No more can be pinned. A copy from other memory is only slower.
                return self._pin(size)
        return np.empty(size, np.uint8)

    def cost(self, size: int) -> int:
        """What `allocate` really takes: torch rounds pinned memory up."""
        return _rounded(size) if self._pin else size

    def borrow(self, size: int) -> Bytes:
        try:
            memory = self._free[_rounded(size)].popleft()
        except IndexError:
            memory = self.allocate(_rounded(size))
        # Through a memoryview, so that slices of the loan keep the loan alive, and not only the memory.
        loan = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(loan, self._take_back, memory).atexit = False
        return loan[:size]

    def clear(self) -> None:
        self._free.clear()

    def _take_back(self, memory: Bytes) -> None:
        if sum(size * len(free) for size, free in list(self._free.items())) + len(memory) <= self._most:
            self._free[len(memory)].append(memory)


def _rounded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _SMALLEST)
