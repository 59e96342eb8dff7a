"""Turns at a kind of work, shared fairly between tenants. What cannot be served soon is refused."""

import threading
from collections import Counter, deque

from kvgraft.errors import RateLimited


class Lane:
    """`slots` calls run at once, and no tenant has them all. The rest wait, for at most `patience` seconds.

    A free slot goes to the waiting tenant that has the fewest. Tenants share the `queue` equally.
    """

    def __init__(self, work: str, slots: int, queue: int, patience: float) -> None:
        self._work, self._queue, self._patience = work, queue, patience
        self._free, self._share = slots, slots - max(slots // 4, 1)
        self.threads = slots + 2 * queue
        """The most that can be running or waiting here."""
        self._lock = threading.Lock()
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[threading.Lock]] = {}
        self._waiters = 0

    def enter(self, tenant: str) -> None:
        with self._lock:
            if self._free and self._running[tenant] < self._share:
                self._start(tenant)
                return
            ours = self._waiting.get(tenant) or deque()
            tenants = len(self._waiting) + (not ours)
            if len(ours) >= max(self._queue // tenants, 1) or self._waiters >= 2 * self._queue:
                raise self._overloaded()
            turn = threading.Lock()
            turn.acquire()
            ours.append(turn)
            self._waiting[tenant], self._waiters = ours, self._waiters + 1
        if not turn.acquire(timeout=self._patience):
            with self._lock:
                if turn in ours:  # Or else its turn came at the last moment.
                    ours.remove(turn)
                    self._waiters -= 1
                    if not ours:
                        del self._waiting[tenant]
                    raise self._overloaded()

    def leave(self, tenant: str) -> None:
        with self._lock:
            self._free += 1
            self._running[tenant] -= 1
            if not self._running[tenant]:
                del self._running[tenant]
            chosen = min(self._waiting, key=self._running.__getitem__, default=None)
            if chosen is not None and self._running[chosen] < self._share:
                waiting = self._waiting.pop(chosen)
                waiting.popleft().release()
                if waiting:
                    self._waiting[chosen] = waiting  # At the back, so that equals take turns.
                self._waiters -= 1
                self._start(chosen)

    def _start(self, tenant: str) -> None:
        self._free -= 1
        self._running[tenant] += 1

    def _overloaded(self) -> RateLimited:
        return RateLimited(f"the registry is not keeping up with {self._work}")
