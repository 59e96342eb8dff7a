"""Finding the prefixes that different requests share, in bounded memory and without keeping their text."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats.schedule import Step

LEAST_TOKENS, LEAST_REQUESTS = 256, 3

_MOST_STEPS = 65_536
_MOST_REQUESTS = 32
_REPLY_HEADER = 8
"""A template may rewrite this many of a prompt's last tokens, once the reply follows them."""


@dataclass(frozen=True, slots=True)
class Policy:
    tokens: int = LEAST_TOKENS
    """The shortest prefix that is worth storing."""
    requests: int = LEAST_REQUESTS
    """How many requests must share a prefix, and each go on from it in another way."""

    def __post_init__(self) -> None:
        bounds = {"tokens": (1, limits.WANTED_TOKENS), "requests": (2, _MOST_REQUESTS)}
        for name, (least, most) in bounds.items():
            if type(value := getattr(self, name)) is not int or not least <= value <= most:
                raise InvalidInput(
                    f"the {name} that learning waits for are a whole number from {least} to {most:,}, "
                    f"not {value!r:.60}"
                )


@dataclass(frozen=True, slots=True)
class _Continuation:
    """How one request went on after a step."""

    sketch: bytes
    """A byte of each token of the next step. Different ones can look the same, which only delays learning."""
    length: int

    def is_one_with(self, other: "_Continuation") -> bool:
        """A request that is sent again, or a later turn of one chat, is no second request."""
        shorter, longer = (self, other) if self.length <= other.length else (other, self)
        rewritten = _REPLY_HEADER if longer.length >= shorter.length + _REPLY_HEADER else 0
        return longer.sketch.startswith(shorter.sketch[: max(shorter.length - rewritten, 0)])


@dataclass(slots=True)
class _Fork:
    continuations: list[_Continuation] = field(default_factory=list)
    quiet_until: float = 0

    def add(self, new: _Continuation, most: int) -> None:
        for index, known in enumerate(self.continuations):
            if known.is_one_with(new):
                self.continuations[index] = new if new.length > known.length else known
                return
        if len(self.continuations) < most:
            self.continuations.append(new)


class PrefixCounter:
    """Remembers the steps that were seen last."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._forks: OrderedDict[Digest, _Fork] = OrderedDict()

    def count(self, steps: Sequence[Step], step_size: int, now: float) -> int:
        """Take in a prompt. Returns how many of its steps are wanted: up to the last where requests part."""
        sketch = np.concatenate([np.asarray(step.tokens) for step in steps]).astype(np.uint8).tobytes()
        wanted = 0
        for number, step in enumerate(steps[:-1][: limits.WANTED_STEPS], 1):
            if self._policy.tokens <= step.end <= limits.WANTED_TOKENS:
                fork = self._forks.setdefault(step.key, _Fork())
                self._forks.move_to_end(step.key)
                after = _Continuation(sketch[step.end : step.end + step_size], len(sketch) - step.end)
                fork.add(after, self._policy.requests)
                if len(fork.continuations) == self._policy.requests:
                    wanted = number if fork.quiet_until <= now else 0
        while len(self._forks) > _MOST_STEPS:
            self._forks.popitem(last=False)
        return wanted

    def keep_quiet(self, step: Step, until: float) -> None:
        self._forks[step.key].quiet_until = until
