"""Leaving a server alone after it has failed, and finding out on another thread when it is back."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, repeat
from typing import Generic, TypeVar

from kvgraft.errors import Unreachable

T = TypeVar("T")

_FIRST_PAUSES, _PAUSE = (0, 0.25, 0.5, 1, 2, 4), 5
_IDLE_SECONDS = 600
"""With no caller for this long, probing stops, and the next caller tries the server itself."""


class Outage(Generic[T]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._current: tuple[T, threading.Thread] | None = None
        self._asked_at = 0.0

    def reason(self) -> T | None:
        """None if the server may be used. Asking keeps the probe going."""
        self._asked_at, current = time.monotonic(), self._current
        return current[0] if current and self.is_on else None

    @property
    def is_on(self) -> bool:
        """An outage ends with its thread, so a forked child has none."""
        return bool(self._current and self._current[1].is_alive())

    def begin(self, reason: T, is_back: Callable[[], bool]) -> None:
        with self._lock:
            if self.reason() is None:
                thread = threading.Thread(
                    target=self._probe, args=(is_back,), name="kvgraft-probe", daemon=True
                )
                thread.start()
                self._current = reason, thread

    def _probe(self, is_back: Callable[[], bool]) -> None:
        # Any other error is an answer, which the next caller will get for itself.
        with suppress(Exception):
            for pause in chain(_FIRST_PAUSES, repeat(_PAUSE)):
                if self._closed.wait(pause) or time.monotonic() > self._asked_at + _IDLE_SECONDS:
                    return
                with suppress(Unreachable):
                    if is_back():
                        return

    def close(self) -> None:
        self._closed.set()
