"""Readiness is a replica's own. What it depends on is only reported.

A database or a bucket fails for all replicas at once. If they all went unready, the calls that still work
would stop too, and clients would get no error that names the cause.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait

from grpc_health.v1 import health, health_pb2

from kvgraft.base import background
from kvgraft.rpc.grpc_service import SERVICE

_log = logging.getLogger(__name__)

_PAUSE_SECONDS = 3
_ANSWER_SECONDS = 10
_STATUS = health_pb2.HealthCheckResponse


def _trouble(name: str, check: "Future[object]") -> str | None:
    if not check.done():
        return f"the {name} has not answered in {_ANSWER_SECONDS} s"
    error = check.exception()
    return None if error is None else str(error) or repr(error)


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
        running: dict[str, Future[object]] = {}
        while not self._stopping.wait(_PAUSE_SECONDS):
            running = {n: running.get(n) or background.start(check) for n, check in self._checks.items()}
            wait(running.values(), _ANSWER_SECONDS)
            for name in self._checks:
                trouble = _trouble(name, running.pop(name) if running[name].done() else running[name])
                if trouble and name not in down:
                    _log.warning("calls that need the %s will fail: %s", name, trouble)
                elif name in down and not trouble:
                    _log.warning("the %s answers again", name)
                down = down | {name} if trouble else down - {name}
                self._tell(name, not trouble)
