"""A replica's further processes. They share its port, and the kernel deals connections out among them."""

import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from prometheus_client import Metric

from kvgraft.errors import KvgraftError

Run = Callable[["FirstProcess"], None]

_START_SECONDS, _ANSWER_SECONDS = 120, 5


class FirstProcess:
    """A worker's line to the process that started it."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def ready(self, metrics: Callable[[], Iterable[Metric]]) -> None:
        """Answers for its metrics until the first process hangs up, or is gone."""
        self._pipe.send(None)
        with suppress(EOFError, OSError):
            while True:
                self._pipe.send((self._pipe.recv(), list(metrics())))


def _work(run: Run, pipe: Connection) -> None:
    # A terminal or a service manager may signal every process. The first one passes it on.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    try:
        run(FirstProcess(pipe))
    except KvgraftError as error:
        pipe.send(error)


class Workers:
    def __init__(self, count: int, run: Run) -> None:
        """`run` is pickled. Each is a new interpreter, since gRPC does not survive a fork."""
        context = multiprocessing.get_context("spawn")
        self._lock = threading.Lock()
        self._asked = 0
        self._pipes: list[Connection] = []
        self._processes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_work, args=(run, theirs)))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def wait_until_ready(self) -> None:
        for pipe in self._pipes:
            try:
                failure = pipe.recv() if pipe.poll(_START_SECONDS) else KvgraftError("a worker did not start")
            except EOFError:
                failure = KvgraftError("a worker ended as it started")
            if failure:
                raise failure

    def on_exit(self, then: Callable[[], None]) -> None:
        def watch() -> None:
            wait([process.sentinel for process in self._processes])
            then()

        if self._processes:
            threading.Thread(target=watch, name="kvgraft-workers", daemon=True).start()

    def metrics(self) -> list[Metric]:
        """Raises if one does not answer, since a sum without it would look like a restart."""
        with self._lock:
            self._asked += 1
            for pipe in self._pipes:
                pipe.send(self._asked)
            return [family for pipe in self._pipes for family in self._answer(pipe)]

    def _answer(self, pipe: Connection) -> list[Metric]:
        while pipe.poll(_ANSWER_SECONDS):
            question, families = pipe.recv()
            if question == self._asked:
                return list(families)
        raise KvgraftError("a worker did not give its metrics")

    def stop(self) -> None:
        with self._lock:
            for pipe in self._pipes:
                pipe.close()

    def join(self, seconds: float) -> None:
        """One that takes longer is hanging, and is killed."""
        end = time.monotonic() + seconds
        for process in self._processes:
            process.join(max(end - time.monotonic(), 0))
            process.kill()
