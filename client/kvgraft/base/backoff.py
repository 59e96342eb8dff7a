"""Waiting between attempts."""

import random
import time
from collections.abc import Iterator

_FIRST, _LONGEST = 0.05, 2.0

# Not the global generator, whose sequence the program may have seeded and may depend on.
_jitter = random.SystemRandom()


def pause(attempt: int) -> float:
    """Doubles with each attempt, and is spread so that clients do not return together."""
    return min(_LONGEST, _FIRST * 2.0 ** min(attempt, 16)) * _jitter.uniform(0.5, 1)


def attempts(most: int) -> Iterator[int]:
    for attempt in range(most):
        if attempt:
            time.sleep(pause(attempt - 1))
        yield attempt
