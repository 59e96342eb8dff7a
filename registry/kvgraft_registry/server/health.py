"""Readiness: a replica serves while its database and store answer. The empty name only means alive."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait

from grpc_health.v1 import health, health_pb2

from kvgraft.rpc.grpc_service import SERVICE

_log = logging.getLogger(__name__)

_PAUSE_SECONDS = 3
_ANSWER_SECONDS = 10
_STATUS = health_pb2.HealthCheckResponse


def _started(check: Callable[[], object]) -> "Future[str | None]":
    """What is wrong, if anything. On a daemon thread, so that a check that hangs cannot hold up the exit."""
    trouble: Future[str | None] = Future()

    def run() -> None:
        try:
            check()
        except Exception as error:
            trouble.set_result(str(error) or repr(error))
        else:
            trouble.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return trouble


class Health:
    def __init__(self, checks: Mapping[str, Callable[[], object]], tell: Callable[[str, bool], None]) -> None:
        self.servicer = health.HealthServicer()
        self._checks = checks
        self._tell = tell
        self._stopping = threading.Event()

    def start(self) -> None:
        self.servicer.set(SERVICE, _STATUS.SERVING)
        for name in self._checks:
            self._tell(name, True)
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        self.servicer.set(SERVICE, _STATUS.NOT_SERVING)

    def _watch(self) -> None:
        down: set[str] = set()
        running: dict[str, Future[str | None]] = {}
        while not self._stopping.wait(_PAUSE_SECONDS):
            running = {name: running.get(name) or _started(check) for name, check in self._checks.items()}
            wait(running.values(), _ANSWER_SECONDS)
            for name in self._checks:
                late = f"the {name} has not answered in {_ANSWER_SECONDS} s"
                trouble = running.pop(name).result() if running[name].done() else late
                if trouble and name not in down:
                    _log.warning("not serving: %s", trouble)
                elif name in down and not trouble:
                    _log.warning("the %s answers again", name)
                down = down | {name} if trouble else down - {name}
                self._tell(name, not trouble)
            self.servicer.set(SERVICE, _STATUS.NOT_SERVING if down else _STATUS.SERVING)
        self.stop()  # In case it was stopped during a check.
