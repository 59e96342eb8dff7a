"""Measuring how long ago something was, without believing any one clock."""

import math
import secrets
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from kvgraft.base.canonical import Record

SLACK_SECONDS = 5
"""How far a time may lie in the future and still count as now, since clocks are adjusted all the time."""


@cache
def _boot() -> str:
    """Return Linux's name for this start of the machine. Its processes share one monotonic clock."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
    return secrets.token_hex(16)


def since(wall_time: float) -> float:
    """Return the seconds since a time of day. One in the future is unknown, and so infinitely old."""
    seconds = time.time() - wall_time
    return math.inf if seconds < -SLACK_SECONDS else max(seconds, 0)


class Moment(Record, frozen=True):
    """A point in time by two clocks.

    The wall clock can be set back, and the monotonic clock stands still while the machine sleeps. So an age
    is the greater of the two.
    """

    wall: float
    monotonic: float
    boot: str
    """Names the start of the machine. The monotonic clock means nothing after a restart."""

    @classmethod
    def now(cls) -> Self:
        return cls(time.time(), time.monotonic(), _boot())

    def least_age(self) -> float:
        """Return the seconds that have passed for certain, whatever the wall clock says."""
        return max(time.monotonic() - self.monotonic, 0) if self.boot == _boot() else 0

    def age(self) -> float:
        """Return the seconds since this moment, or infinity if that is unknown."""
        return max(since(self.wall), self.least_age())


def age_of(moment: Moment | None) -> float:
    """Return a moment's age in seconds. What has never happened is infinitely old."""
    return math.inf if moment is None else moment.age()
