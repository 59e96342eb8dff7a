"""Fair queues, batches and the throttle, without a server."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvgraft.errors import RateLimited
from kvgraft.rpc.calls import Queue
from kvgraft_registry.base.admission import LIMITS, Batcher, FairQueue, QueueLimits, Throttle
from tests.support.servers import wait_until


def small_queue(max_wait_seconds=60, batch_size=1):
    limits = QueueLimits(
        slots=2, slots_per_tenant=1, places=8, max_wait_seconds=max_wait_seconds, batch_size=batch_size
    )
    return FairQueue("work", limits)


def is_idle(queue):
    return not (queue.num_running or queue.num_waiting or queue._held or queue._waiting)


def test_every_queue_has_limits_that_leave_a_slot_for_a_second_tenant():
    assert set(LIMITS) == set(Queue)
    assert all(0 < limits.slots_per_tenant < limits.slots for limits in LIMITS.values())


def test_a_tenant_never_has_every_slot_and_waiting_tenants_take_turns():
    queue = small_queue()
    order = []

    def work(tenant):
        with queue.slot(tenant):
            order.append(tenant)

    queue.enter("flood")
    with ThreadPoolExecutor(9) as pool:
        for _ in range(8):
            pool.submit(work, "flood")
        wait_until(lambda: queue.num_waiting == 8)
        with pytest.raises(RateLimited, match="not keeping up with work"):
            queue.enter("flood")
        queue.enter("second")
        pool.submit(work, "third")
        wait_until(lambda: queue.num_waiting == 9)
        queue.leave("flood")
    assert order[:2] == ["flood", "third"] and len(order) == 9


def test_a_call_that_has_waited_too_long_is_refused_and_leaves_no_trace():
    queue = small_queue(max_wait_seconds=0.01)
    with queue.slot("a"), pytest.raises(RateLimited):
        queue.enter("a")
    assert is_idle(queue)


@pytest.mark.parametrize(
    ("other_tenant", "expected"),
    [
        (False, [[0], [1, 2, 3, 4, 5], [3, 4, 5], [5], [6, 7]]),
        (True, [[0], [9], [1, 2, 3, 4], [3, 4], [5, 6, 7]]),
    ],
)
def test_jobs_that_wait_are_done_together_and_each_gets_its_own_outcome(other_tenant, expected):
    batches = []
    go = threading.Event()

    def do_jobs(jobs):
        batches.append(list(jobs))
        if jobs[0] == 0:
            go.wait(60)
        if jobs[0] == 5:
            raise LookupError
        return [-job for job in jobs[:2]]

    queue = small_queue(batch_size=5)
    batcher = Batcher(queue, do_jobs)
    with ThreadPoolExecutor(8) as pool:
        calls = []
        for job in range(8):
            calls.append(pool.submit(batcher.run, "a", job))
            wait_until(lambda job=job: batches and queue.num_waiting == job)
        if other_tenant:
            assert batcher.run("b", 9) == -9
        go.set()
    failed = next(batch for batch in batches if batch[0] == 5)
    assert batches == expected
    assert all(isinstance(calls[job].exception(), LookupError) for job in failed)
    assert all(call.result() == -job for job, call in enumerate(calls) if job not in failed)
    assert is_idle(queue)


def test_batches_are_small_only_for_a_while_after_the_tenant_has_changed():
    throttle = Throttle()
    arrivals = [("a", 100), ("a", 101), ("b", 102), ("b", 111), ("b", 112)]
    assert [throttle.begin_batch(tenant, now, 64) for tenant, now in arrivals] == [64, 64, 4, 4, 64]
