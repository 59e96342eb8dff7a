"""Work on threads, with a bound on how much is under way."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from kvgraft.base import container

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 64
"""A thread holds up to two chunks, so this bounds the memory of a transfer on any machine."""

CALL_THREADS = 8
"""The most for one call to a registry, which serves many at a time."""


@cache
def cores() -> int:
    """Those that this process may keep busy: a container can see more than its quota allows."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [math.ceil(quota) for quota in container.cpu_quotas()]
    return min(usable, *quotas, MOST_THREADS // 2)


def transfers(local: bool) -> int:
    """Over a network, threads also wait. Each holds a chunk meanwhile, so more would cost memory."""
    return cores() if local else cores() + (cores() + 1) // 2


def ordered(
    work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int = 0
) -> Generator[R, None, None]:
    """`map`, with at most `threads + ahead` results in hand. Nothing still runs once it is closed."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, "kvgraft")
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads + ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
