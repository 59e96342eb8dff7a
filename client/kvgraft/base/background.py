"""Work that may hang on a server, and that its caller may stop waiting for."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeVar

from kvgraft.errors import KvgraftError

R = TypeVar("R")


def start(work: Callable[[], R]) -> Future[R]:
    """On a daemon thread. Python would wait at its exit for one of an executor's."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="kvgraft-background", daemon=True).start()
    return future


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

    def run(self, work: Callable[[], R]) -> R:
        """Return its result, or raise as soon as this is cancelled."""
        woken = threading.Event()
        with self.calling(woken.set):
            future = start(work)
            future.add_done_callback(lambda _: woken.set())
            woken.wait()
        self.check()
        return future.result()
