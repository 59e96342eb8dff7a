"""A lookup on another thread, so that a deadline covers every lock, file and call on its way."""

import math
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import TypeAlias

from kvgraft.base import background
from kvgraft.connection.circuit_breaker import CircuitBreaker
from kvgraft.connection.lookup import Match
from kvgraft.connection.misses import MissReason
from kvgraft.errors import InvalidInput, KvgraftError, Unreachable
from kvgraft_worker.core import recovery

Found: TypeAlias = Match | MissReason
Starter: TypeAlias = Callable[[Callable[[], Found]], Future[Found]]


class TimedLookup:
    """One run of `find`. If the registry fails or is given up on, its breaker opens.

    The breaker closes once `find` answers within `seconds` again. `start` chooses the thread.
    """

    def __init__(
        self,
        find: Callable[[], Found],
        breaker: CircuitBreaker,
        seconds: float,
        start: Starter = background.start,
    ) -> None:
        self._find = find
        self._breaker = breaker
        self._seconds = seconds
        self.ended_at = math.inf
        """By `time.monotonic`."""
        self._running = start(self._run)

    def _run(self) -> Found:
        try:
            # It may have waited for a thread behind the lookup that opened the breaker.
            return self._breaker.reason() or self._find()
        except Unreachable as error:
            reason = MissReason.of(error)
            self._breaker.trip(reason, partial(recovery.lookup_is_quick, self._find, self._seconds))
            return reason
        except InvalidInput:
            raise  # A broken trust file is the user's to mend, and would otherwise make every call a miss.
        except KvgraftError as error:
            return MissReason.of(error)
        finally:
            self.ended_at = time.monotonic()

    def has_ended(self, within: float = 0) -> bool:
        """Wait for up to so many seconds, and tell whether `result` is ready."""
        if not within:
            return self._running.done()
        return bool(futures.wait([self._running], within if within < math.inf else None).done)

    def result(self) -> Found:
        return self._running.result()

    def give_up(self, reason: MissReason, seconds: float) -> None:
        """Stop waiting, and leave the registry alone until it answers within so many seconds."""
        is_back = partial(recovery.lookup_is_quick, self._find, seconds, after=[self._running])
        self._breaker.trip(reason, is_back)
