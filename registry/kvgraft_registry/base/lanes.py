"""Turns at a kind of work, shared fairly between tenants. What cannot be served soon is refused."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from kvgraft.errors import RateLimited

Job = TypeVar("Job")
Result = TypeVar("Result")

# Long turns let one tenant fill the process, and others would queue behind its calls before they reach a
# lane. So once two tenants have been seen, turns are short, and one with a backlog rests as long as it works.
_SHARED_SECONDS, _JOBS_A_SHARED_TURN, _LONGEST_REST = 10, 4, 0.01


class _Waiter:
    __slots__ = ("job", "outcome", "woken")

    def __init__(self, job: object) -> None:
        self.job: Any = job
        self.outcome: object = None
        """A result or an error, if another call has done the job."""
        self.woken = threading.Lock()
        self.woken.acquire()

    def finish(self, outcome: object) -> None:
        self.outcome = outcome
        self.woken.release()


class Lane:
    """`slots` calls run at once, and no tenant has them all. The rest wait, for at most `patience` seconds.

    A free slot goes to the waiting tenant that has the fewest. Tenants share the `queue` equally.
    """

    def __init__(self, work: str, slots: int, queue: int, patience: float, jobs_a_turn: int = 1) -> None:
        self._work, self._queue, self._patience, self._jobs_a_turn = work, queue, patience, jobs_a_turn
        # With one slot to a tenant, all that arrives during a turn is done in the next.
        self._free, self._share = slots, 1 if jobs_a_turn > 1 else slots - max(slots // 4, 1)
        self.threads = slots * jobs_a_turn + 2 * queue
        """The most that can be running or waiting here."""
        self._lock = threading.Lock()
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[_Waiter]] = {}
        self._waiters = 0
        self._last_tenant: str | None = None
        self._shared_until = 0.0

    def enter(self, tenant: str) -> None:
        self._wait(tenant, None)

    def together(self, tenant: str, job: Job, do: Callable[[Sequence[Job]], Sequence[Result]]) -> Result:
        """Whoever gets a turn also does the jobs that its tenant has waiting, which costs less.

        `do` gives the results of the first few jobs, and is called again for the rest. A lane is used either
        in this way or with `enter`.
        """
        outcome = self._wait(tenant, job)
        if outcome is None:
            started = time.monotonic()
            waiters = [own := _Waiter(job), *self._take_jobs(tenant, started)]
            try:
                while waiters:
                    for result in do([waiter.job for waiter in waiters]):
                        waiters.pop(0).finish(result)
                if tenant in self._waiting and started < self._shared_until:
                    time.sleep(min(time.monotonic() - started, _LONGEST_REST))
            except Exception as error:
                for waiter in waiters:
                    waiter.finish(error)
            finally:
                self.leave(tenant)
            outcome = own.outcome
        if isinstance(outcome, Exception):
            raise outcome
        return cast(Result, outcome)

    def _wait(self, tenant: str, job: object) -> object:
        """None once it is this call's turn, or else the outcome of its job."""
        with self._lock:
            if self._free and self._running[tenant] < self._share:
                self._start(tenant)
                return None
            ours = self._waiting.get(tenant) or deque()
            tenants = len(self._waiting) + (not ours)
            if len(ours) >= max(self._queue // tenants, 1) or self._waiters >= 2 * self._queue:
                raise self._overloaded()
            ours.append(waiter := _Waiter(job))
            self._waiting[tenant], self._waiters = ours, self._waiters + 1
        if not waiter.woken.acquire(timeout=self._patience):
            with self._lock:
                if waiter in ours:  # Or else its job is under way, or its turn came at the last moment.
                    ours.remove(waiter)
                    self._waiters -= 1
                    if not ours:
                        del self._waiting[tenant]
                    raise self._overloaded()
            waiter.woken.acquire()
        return waiter.outcome

    def _take_jobs(self, tenant: str, now: float) -> list[_Waiter]:
        taken: list[_Waiter] = []
        with self._lock:
            if self._last_tenant not in (None, tenant):
                self._shared_until = now + _SHARED_SECONDS
            self._last_tenant, ours = tenant, self._waiting.get(tenant)
            most = _JOBS_A_SHARED_TURN if now < self._shared_until else self._jobs_a_turn
            while ours and len(taken) + 1 < most:
                taken.append(ours.popleft())
            self._waiters -= len(taken)
            if taken and not ours:
                del self._waiting[tenant]
        return taken

    def leave(self, tenant: str) -> None:
        with self._lock:
            self._free += 1
            self._running[tenant] -= 1
            if not self._running[tenant]:
                del self._running[tenant]
            chosen = min(self._waiting, key=self._running.__getitem__, default=None)
            if chosen is not None and self._running[chosen] < self._share:
                waiting = self._waiting.pop(chosen)
                waiting.popleft().woken.release()
                if waiting:
                    self._waiting[chosen] = waiting  # At the back, so that equals take turns.
                self._waiters -= 1
                self._start(chosen)

    def _start(self, tenant: str) -> None:
        self._free -= 1
        self._running[tenant] += 1

    def _overloaded(self) -> RateLimited:
        return RateLimited(f"the registry is not keeping up with {self._work}")
