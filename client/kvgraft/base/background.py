"""Work that may hang on a server, and that its caller may stop waiting for.

It runs on daemon threads, because Python waits at its exit for those of an executor.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from kvgraft.errors import KvgraftError

R = TypeVar("R")


def _fulfil(future: Future[R], work: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def start(work: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()
    threading.Thread(target=_fulfil, args=(future, work), name="kvgraft-background", daemon=True).start()
    return future


class Pool:
    """A few threads, used again. A thread for each download would spread its buffers over malloc's arenas."""

    def __init__(self, threads: int) -> None:
        self._most = threads
        self._lock = threading.Lock()
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = self._dropping = False

    def submit(self, work: Callable[[], R]) -> Future[R] | None:
        """None once it is closed."""
        future: Future[R] = Future()
        with self._lock:
            if self._closed:
                return None
            self._queue.put(partial(_fulfil, future, work))
            if len(self._threads) < self._most:
                self._threads.append(threading.Thread(target=self._serve, name="kvgraft-fetch", daemon=True))
                self._threads[-1].start()
        return future

    def _serve(self) -> None:
        while (task := self._queue.get()) and not self._dropping:
            task()
            del task

    def close(self, *, wait: float = 0, drop_unstarted: bool = False) -> None:
        """`wait` is the most seconds to wait for the threads to end."""
        with self._lock:
            self._closed, self._dropping = True, drop_unstarted
        for _ in self._threads:
            self._queue.put(None)
        end = time.monotonic() + wait
        for thread in self._threads if wait else ():
            thread.join(max(end - time.monotonic(), 0))


class Cancelled(KvgraftError):
    """Ends work that nobody waits for."""


class Cancellation:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cancelled = False
        self._stops: list[Callable[[], object]] = []

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for stop in self._stops:
                with suppress(OSError, ValueError, RuntimeError):  # It has just ended by itself.
                    stop()

    def check(self) -> None:
        if self._cancelled:
            raise Cancelled("the transfer was given up")

    @contextmanager
    def calling(self, stop: Callable[[], object]) -> Iterator[None]:
        """`stop` interrupts the block, from the thread that cancels."""
        with self._lock:
            self.check()
            self._stops.append(stop)
        try:
            yield
        finally:
            with self._lock:
                self._stops.remove(stop)
