"""How long an automatic graft may wait. That follows from what computing would cost."""

import math
import time
from collections.abc import Sequence

from kvgraft.formats.schedule import Step
from kvgraft_worker.base import environment

# With the time that it takes to give up, a call then stays within a miss plus 2 s, or 1.5 times a miss.
_LEAST_SECONDS = 1.6
_SHARE_OF_A_MISS = 0.4
_LEAST_STEPS_TO_LEARN_FROM = 4


class ComputePace:
    """Estimates the time to compute a prompt.

    Attention makes each token cost more than the one before: `_growth` is the seconds that each position
    adds.
    """

    def __init__(self, seconds_a_token: float) -> None:
        self._first_token_seconds = seconds_a_token
        self._growth = 0.0
        self._longest_timed = 0

    def seconds(self, tokens: int) -> float:
        # Past the longest prompt that has been timed, the growth is a guess.
        return tokens * (self._first_token_seconds + self._growth * min(tokens, self._longest_timed) / 2)

    def observe(self, steps: Sequence[Step], seconds: float) -> None:
        """Learn from a run of steps. In a short one, fixed costs would hide the growth."""
        start = steps[0].start
        end = steps[-1].end
        if len(steps) < _LEAST_STEPS_TO_LEARN_FROM or end - start < self._longest_timed / 2:
            return
        self._growth = max(seconds / (end - start) - self._first_token_seconds, 0) * 2 / (start + end)
        self._longest_timed = end


class Deadline:
    """The time that one graft may still wait.

    A graft may lose an `allowance` of seconds. Each step that it secures adds the time that it saves.
    """

    def __init__(self, pace: ComputePace, tokens: int, *, off: bool = False) -> None:
        """Start the clock for a graft of at most so many `tokens`."""
        self.pace = pace
        least = math.inf if off else environment.graft_deadline()
        if least is None:
            least = _LEAST_SECONDS
        self.allowance = max(least, _SHARE_OF_A_MISS * pace.seconds(tokens))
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
        """Note that the model could now go on from this position, whatever happens to the rest."""
        self._saved = max(self._saved, self.pace.seconds(tokens))
