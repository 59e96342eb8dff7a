"""Spacing out a long run of small jobs, so that lookups seldom wait for the interpreter's lock."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Pace:
    """Jobs on any number of threads take at most half a core. Their waits on the network still overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at = self._cost = 0.0

    @contextmanager
    def job(self) -> Iterator[None]:
        with self._lock:
            now = time.monotonic()
            start = max(now, self._free_at)
            self._free_at = start + 2 * self._cost
        time.sleep(start - now)
        before = time.thread_time()
        try:
            yield
        finally:
            self._cost += (time.thread_time() - before - self._cost) / 8
