"""Leaving a server alone after it has failed, and finding out on another thread when it is back."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat

from kvgraft.base.background import Periodic
from kvgraft.connection.misses import MissReason
from kvgraft.errors import Unreachable

_FIRST_PAUSES_SECONDS = (0.25, 0.5, 1, 2, 4)
_PAUSE_SECONDS = 5
_IDLE_SECONDS = 600
"""With no caller for this long, probing stops, and the next caller tries the server itself."""


@dataclass(frozen=True, slots=True)
class _Outage:
    """A server's failure, and the probe that waits for it to end."""

    reason: MissReason
    probe: Periodic


class CircuitBreaker:
    """Open from a server's failure until a probe finds the server back.

    While it is open, automatic grafts leave the server alone. Other calls try it, and report its error.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outage: _Outage | None = None
        self._asked_at = 0.0
        self._is_stopped = False

    @property
    def is_open(self) -> bool:
        """Whether the server is to be left alone. That ends with the probe, so also in a forked child."""
        return bool(self._outage and self._outage.probe.is_running)

    def reason(self) -> MissReason | None:
        """Return why the server is to be left alone, or None if it may be used. Asking keeps it probed."""
        self._asked_at = time.monotonic()
        outage = self._outage
        return outage.reason if outage and outage.probe.is_running else None

    def trip(self, reason: MissReason, is_back: Callable[[], bool]) -> None:
        """Open the breaker until `is_back` is true, unless it is open already."""
        with self._lock:
            if self.reason() is None and not self._is_stopped:
                pauses = chain(_FIRST_PAUSES_SECONDS, repeat(_PAUSE_SECONDS))
                probe = Periodic("probe", partial(self._probe, is_back, pauses))
                probe.start()
                self._outage = _Outage(reason, probe)

    def _probe(self, is_back: Callable[[], bool], pauses: Iterator[float]) -> float | None:
        if time.monotonic() > self._asked_at + _IDLE_SECONDS:
            return None
        try:
            return None if is_back() else next(pauses)
        except Unreachable:
            return next(pauses)
        except Exception:  # Any other error is an answer, which the next caller will get for itself.
            return None

    def stop(self) -> None:
        """End the probe, and start no other."""
        self._is_stopped = True
        if self._outage:
            self._outage.probe.close()
