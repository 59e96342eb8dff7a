"""Work on threads, with a bound on how much is under way."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 8
"""Each thread holds about two chunks, so this also bounds the memory of a transfer."""


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, MOST_THREADS)


def transfers(local: bool) -> int:
    """Over a network, threads also wait."""
    return cores() if local else min(2 * cores(), MOST_THREADS)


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
