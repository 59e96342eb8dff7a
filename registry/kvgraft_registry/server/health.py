"""Readiness is a replica's own. What it depends on is only reported.

A database or a bucket fails for all replicas at once. If they all went unready, the calls that still work
would stop too, and clients would get no error that names the cause.
"""

import logging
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
    if error is None:
        return None
    return str(error) or repr(error)


class RegistryHealth:
    """Answers gRPC's health checks, and looks at each dependency every few seconds.

    `_running` has the checks that have not ended, so that a dependency that hangs holds only one thread.
    `_down` has the dependencies whose trouble has been logged.
    """

    def __init__(self, checks: Mapping[str, Callable[[], object]], tell: Callable[[str, bool], None]) -> None:
        """`tell` gets each dependency's name, and whether it is up."""
        self.servicer = health.HealthServicer()
        self._checks = checks
        self._tell = tell
        self._running: dict[str, Future[object]] = {}
        self._down: set[str] = set()
        self._loop = background.Periodic("health", self._check_all)

    def start(self) -> None:
        self.servicer.set(SERVICE, _STATUS.SERVING)
        for name in self._checks:
            self._tell(name, True)
        self._loop.start(_PAUSE_SECONDS)

    def stop(self) -> None:
        self._loop.close()
        self.servicer.set(SERVICE, _STATUS.NOT_SERVING)

    def _check_all(self) -> float:
        for name, check in self._checks.items():
            if name not in self._running:
                self._running[name] = background.start(check, "health")
        wait(self._running.values(), _ANSWER_SECONDS)
        for name, running in list(self._running.items()):
            if running.done():
                del self._running[name]
            self._report(name, _trouble(name, running))
        return _PAUSE_SECONDS

    def _report(self, name: str, trouble: str | None) -> None:
        if trouble and name not in self._down:
            self._down.add(name)
            _log.warning("calls that need the %s will fail: %s", name, trouble)
        elif not trouble and name in self._down:
            self._down.remove(name)
            _log.warning("the %s answers again", name)
        self._tell(name, not trouble)
