"""A replica's further processes. They share its port, and the kernel deals connections out among them."""

import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from prometheus_client import Metric

from kvgraft.base import background
from kvgraft.errors import KvgraftError

Run = Callable[["FirstProcess"], None]

_START_SECONDS = 120
_ANSWER_SECONDS = 5


class FirstProcess:
    """A worker's line to the process that started it."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def ready(self, metrics: Callable[[], Iterable[Metric]]) -> None:
        """Report that this worker is ready, and then give its metrics until the first process hangs up."""
        self._pipe.send(None)
        with suppress(EOFError, OSError):
            while True:
                question = self._pipe.recv()
                self._pipe.send((question, list(metrics())))


def _work(run: Run, pipe: Connection) -> None:
    # A terminal or a service manager may signal every process. The first one passes it on.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    try:
        run(FirstProcess(pipe))
    except KvgraftError as error:
        pipe.send(error)


class Workers:
    """The first process's hold on the others: a process and a pipe for each.

    `_asked` numbers the requests for metrics, so that a late answer is not taken for a new one.
    """

    def __init__(self, count: int, run: Run) -> None:
        """Start the workers. gRPC does not survive a fork, so they are spawned, and `run` is pickled."""
        context = multiprocessing.get_context("spawn")
        self._lock = threading.Lock()
        self._asked = 0
        self._pipes: list[Connection] = []
        self._processes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(run, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def wait_until_ready(self) -> None:
        for pipe in self._pipes:
            try:
                if not pipe.poll(_START_SECONDS):
                    raise KvgraftError("a worker did not start")
                failure = pipe.recv()
            except EOFError:
                raise KvgraftError("a worker ended as it started") from None
            if failure:
                raise failure

    def on_exit(self, then: Callable[[], None]) -> None:
        """Have `then` called as soon as any worker ends."""

        def watch() -> None:
            wait([process.sentinel for process in self._processes])
            then()

        if self._processes:
            background.start(watch, "workers")

    def metrics(self) -> list[Metric]:
        """Gather the workers' metrics. Raise if one is silent: a sum without it looks like a restart."""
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
        """Wait for the workers to end. One that takes longer than `seconds` is hanging, and is killed."""
        end = time.monotonic() + seconds
        for process in self._processes:
            process.join(max(end - time.monotonic(), 0))
            process.kill()
