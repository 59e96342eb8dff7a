"""Admission control: which calls run now, which wait, and which are refused.

Each kind of work has a `FairQueue` of its own. Lookups also go through a `Batcher`, which answers several
in one statement, and whose `Throttle` stops one tenant from taking the whole process.

A tenant is whoever the work is shared between: usually a namespace.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from kvgraft.errors import RateLimited
from kvgraft.rpc.calls import Queue

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueLimits:
    """How much of one kind of work a process takes on."""

    slots: int
    """How many calls run at once."""
    slots_per_tenant: int
    """Fewer than `slots`, so that a tenant with a flood of calls leaves room for the others."""
    places: int
    """How many calls may wait. The tenants that wait share these equally."""
    max_wait_seconds: float
    batch_size: int = 1
    """How many calls one slot serves together."""

    @property
    def max_waiting(self) -> int:
        """The hard limit. A tenant that came first may still hold more than its share of the places."""
        return 2 * self.places

    @property
    def max_threads(self) -> int:
        """The most calls that can be running or waiting, each on its own thread."""
        return self.slots * self.batch_size + self.max_waiting


LIMITS: Mapping[Queue, QueueLimits] = {
    # With one slot to a tenant, all its lookups that arrive during one batch are answered in the next.
    Queue.LOOKUPS: QueueLimits(slots=3, slots_per_tenant=1, places=384, max_wait_seconds=1, batch_size=64),
    Queue.TOKENS: QueueLimits(slots=3, slots_per_tenant=2, places=128, max_wait_seconds=2),
    Queue.READS: QueueLimits(slots=8, slots_per_tenant=6, places=256, max_wait_seconds=10),
    Queue.LISTINGS: QueueLimits(slots=4, slots_per_tenant=3, places=32, max_wait_seconds=30),
    Queue.CHANGES: QueueLimits(slots=8, slots_per_tenant=6, places=64, max_wait_seconds=30),
    Queue.COLLECTIONS: QueueLimits(slots=4, slots_per_tenant=3, places=4, max_wait_seconds=2),
    # The slots of these four also bound the chunks in memory.
    Queue.DOWNLOADS: QueueLimits(slots=24, slots_per_tenant=18, places=64, max_wait_seconds=2),
    Queue.UPLOADS: QueueLimits(slots=12, slots_per_tenant=9, places=64, max_wait_seconds=60),
    Queue.CONFIRMATIONS: QueueLimits(slots=4, slots_per_tenant=3, places=32, max_wait_seconds=120),
    Queue.TURNS: QueueLimits(slots=4, slots_per_tenant=3, places=16, max_wait_seconds=10),
}


class Waiter:
    """A call that sleeps in a queue until it gets a slot, or until another call has done its job."""

    __slots__ = ("_asleep", "job", "outcome")

    def __init__(self, job: object) -> None:
        self.job: Any = job
        self.outcome: object = None
        """Its job's result or error. It stays None if the call gets a slot of its own."""
        self._asleep = threading.Lock()  # An Event would do, but costs each lookup more.
        self._asleep.acquire()

    def sleep(self, seconds: float = -1) -> bool:
        """Block until `wake`, by default without a limit. Return False if the time ran out first."""
        return self._asleep.acquire(timeout=seconds)

    def wake(self, outcome: object = None) -> None:
        self.outcome = outcome
        self._asleep.release()


class FairQueue:
    """Lets a few calls run at once, and shares those slots fairly between tenants.

    A free slot goes to the waiting tenant that holds the fewest. A call that finds no place to wait, or that
    waits too long, is refused with `RateLimited`.

    `_held` counts each tenant's slots. `_waiting` has each tenant's waiters, oldest first, and its order is
    the order in which equal tenants are served. Neither keeps an empty entry.
    """

    def __init__(self, work: str, limits: QueueLimits) -> None:
        self.limits = limits
        self.num_running = 0
        self.num_waiting = 0
        self._work = work
        self._lock = threading.Lock()
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[Waiter]] = {}

    @contextmanager
    def slot(self, tenant: str) -> Iterator[None]:
        """Hold a slot for the length of a block."""
        self.enter(tenant)
        try:
            yield
        finally:
            self.leave(tenant)

    def enter(self, tenant: str, job: object = None) -> object:
        """Wait for a slot, and return None once the caller holds it.

        If another call takes the `job` over meanwhile, return its outcome instead. No slot is held then.
        """
        with self._lock:
            if self.num_running < self.limits.slots and self._may_have_more(tenant):
                self._give_slot(tenant)
                return None
            waiter = self._add_waiter(tenant, job)
        if not waiter.sleep(self.limits.max_wait_seconds):
            with self._lock:
                if waiter in self._waiting.get(tenant, ()):
                    self._remove_waiter(tenant, waiter)
                    raise self._overloaded()
            # Its job is under way, or it got a slot at the last moment.
            waiter.sleep()
        return waiter.outcome

    def leave(self, tenant: str) -> None:
        """Give a slot back, and pass it on if somebody is waiting."""
        with self._lock:
            self.num_running -= 1
            self._held[tenant] -= 1
            if not self._held[tenant]:
                del self._held[tenant]
            chosen = min(self._waiting, key=self._held.__getitem__, default=None)
            if chosen is None or not self._may_have_more(chosen):
                return
            waiters = self._waiting.pop(chosen)
            waiters.popleft().wake()
            if waiters:
                self._waiting[chosen] = waiters  # At the back, so that equals take turns.
            self.num_waiting -= 1
            self._give_slot(chosen)

    def has_waiters(self, tenant: str) -> bool:
        return tenant in self._waiting

    def take_waiters(self, tenant: str, most: int) -> list[Waiter]:
        """Take a tenant's oldest waiters out of the queue. The caller must wake each with its outcome."""
        with self._lock:
            waiters = self._waiting.get(tenant)
            if not waiters:
                return []
            taken = [waiters.popleft() for _ in range(min(most, len(waiters)))]
            self.num_waiting -= len(taken)
            if not waiters:
                del self._waiting[tenant]
            return taken

    def _may_have_more(self, tenant: str) -> bool:
        return self._held[tenant] < self.limits.slots_per_tenant

    def _give_slot(self, tenant: str) -> None:
        self.num_running += 1
        self._held[tenant] += 1

    def _add_waiter(self, tenant: str, job: object) -> Waiter:
        num_tenants = len(self._waiting)
        waiters = self._waiting.get(tenant)
        if waiters is None:
            waiters = deque()
            num_tenants += 1
        fair_share = max(self.limits.places // num_tenants, 1)
        if len(waiters) >= fair_share or self.num_waiting >= self.limits.max_waiting:
            raise self._overloaded()
        waiter = Waiter(job)
        waiters.append(waiter)
        self._waiting[tenant] = waiters
        self.num_waiting += 1
        return waiter

    def _remove_waiter(self, tenant: str, waiter: Waiter) -> None:
        self._waiting[tenant].remove(waiter)
        self.num_waiting -= 1
        if not self._waiting[tenant]:
            del self._waiting[tenant]

    def _overloaded(self) -> RateLimited:
        return RateLimited(f"the registry is not keeping up with {self._work}")


class Throttle:
    """Slows a busy tenant down, but only while another tenant is using the process too.

    Large batches let one tenant keep the interpreter busy, and the calls of others would then wait behind
    its calls before they even reached a queue. So for a while after the tenant has changed, batches are
    small, and a tenant with a backlog rests for as long as it has worked.

    It needs no lock: a race only puts the throttling off until the next change of tenant.
    """

    _SECONDS_AFTER_CHANGE = 10
    _BATCH_SIZE = 4
    _LONGEST_REST_SECONDS = 0.01

    def __init__(self) -> None:
        self._last_tenant: str | None = None
        self._throttled_until = 0.0

    def begin_batch(self, tenant: str, now: float, full_size: int) -> int:
        """Note whose batch begins, and return how many jobs it may have."""
        if self._last_tenant not in (None, tenant):
            self._throttled_until = now + self._SECONDS_AFTER_CHANGE
        self._last_tenant = tenant
        return self._BATCH_SIZE if now < self._throttled_until else full_size

    def rest_after_batch(self, started: float) -> None:
        if started < self._throttled_until:
            time.sleep(min(time.monotonic() - started, self._LONGEST_REST_SECONDS))


class Batcher(Generic[Job, Result]):
    """Does a tenant's waiting jobs together, which costs less than doing them one by one.

    It has no thread. The call that gets a slot does its own job and those of its tenant's waiters.
    """

    def __init__(self, queue: FairQueue, do_jobs: Callable[[Sequence[Job]], Sequence[Result]]) -> None:
        """`do_jobs` returns the results of the first few jobs, and is called again for the rest."""
        self._queue = queue
        self._do_jobs = do_jobs
        self._throttle = Throttle()

    def run(self, tenant: str, job: Job) -> Result:
        """Return a job's result or raise its error, whichever call does the work."""
        outcome = self._queue.enter(tenant, job)
        if outcome is None:
            try:
                outcome = self._lead_batch(tenant, job)
            finally:
                self._queue.leave(tenant)
        if isinstance(outcome, Exception):
            raise outcome
        return cast(Result, outcome)

    def _lead_batch(self, tenant: str, job: Job) -> object:
        """Do this job with those that wait, wake their calls, and return this job's outcome."""
        started = time.monotonic()
        size = self._throttle.begin_batch(tenant, started, self._queue.limits.batch_size)
        leader = Waiter(job)
        unanswered = [leader, *self._queue.take_waiters(tenant, size - 1)]
        try:
            while unanswered:
                for result in self._do_jobs([waiter.job for waiter in unanswered]):
                    unanswered.pop(0).wake(result)
        except Exception as error:
            for waiter in unanswered:
                waiter.wake(error)
        else:
            if self._queue.has_waiters(tenant):
                self._throttle.rest_after_batch(started)
        return leader.outcome
