"""Spacing out a long run of small jobs, so that lookups seldom wait for the interpreter's lock."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE_OF_A_CORE = 0.5
_WEIGHT_OF_LAST_JOB = 1 / 8


class Pace:
    """Holds jobs on any number of threads to half a core. Their waits on the network still overlap.

    `_cost` is a moving average of a job's processor time, and `_free_at` is when the next job may start.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at = 0.0
        self._cost = 0.0

    @contextmanager
    def job(self) -> Iterator[None]:
        with self._lock:
            now = time.monotonic()
            start = max(now, self._free_at)
            self._free_at = start + self._cost / _SHARE_OF_A_CORE
        time.sleep(start - now)
        before = time.thread_time()
        try:
            yield
        finally:
            cost = time.thread_time() - before
            self._cost += (cost - self._cost) * _WEIGHT_OF_LAST_JOB
