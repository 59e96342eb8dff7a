"""How long an automatic graft may wait. That follows from what computing would cost."""

import math
import time
from collections.abc import Sequence

from kvgraft.formats.schedule import Step
from kvgraft_worker.base import environment

# With the time that it takes to give up, a call then stays within a miss plus 2 s, or 1.5 times a miss.
_LEAST_SECONDS, _SHARE_OF_A_MISS = 1.6, 0.4


class Pace:
    """Estimates the time to compute a prompt. Attention makes each token cost more than the one before."""

    def __init__(self, seconds_a_token: float) -> None:
        self._first = seconds_a_token
        self._growth = 0.0
        self._longest = 0

    def seconds(self, tokens: int) -> float:
        # Past the longest prompt that has been timed, the growth is a guess.
        return tokens * (self._first + self._growth * min(tokens, self._longest) / 2)

    def observe(self, steps: Sequence[Step], seconds: float) -> None:
        """Learn from a run of steps. In a short one, fixed costs would hide the growth."""
        start, end = steps[0].start, steps[-1].end
        if len(steps) < 4 or end - start < self._longest / 2:
            return
        self._growth = max(seconds / (end - start) - self._first, 0) * 2 / (start + end)
        self._longest = end


class Deadline:
    """A graft may lose an allowance of time. Each step that it secures adds the time that it saves."""

    def __init__(self, pace: Pace, tokens: int, *, off: bool = False) -> None:
        """`tokens` is the most that could be grafted."""
        self.pace = pace
        least = math.inf if off else environment.graft_deadline()
        self.allowance = max(
            _LEAST_SECONDS if least is None else least, _SHARE_OF_A_MISS * pace.seconds(tokens)
        )
        self._started = time.monotonic()
        self._saved = 0.0

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.allowance + self._saved - self.spent

    @property
    def is_running_out(self) -> bool:
        return self.left < self.allowance / 2

    def secure(self, tokens: int) -> None:
        """The model could now go on from this position, whatever happens to the rest."""
        self._saved = max(self._saved, self.pace.seconds(tokens))
