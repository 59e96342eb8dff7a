"""Finding the prefixes that different requests share, in bounded memory and without keeping their text."""

from collections import OrderedDict, defaultdict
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


@dataclass(frozen=True, slots=True)
class Policy:
    tokens: int = LEAST_TOKENS
    """The shortest prefix that is worth storing."""
    requests: int = LEAST_REQUESTS
    """How many requests must share a prefix, and part at one token. Two could be turns of one chat."""

    def __post_init__(self) -> None:
        bounds = {"tokens": (1, limits.WANTED_TOKENS), "requests": (3, _MOST_REQUESTS)}
        for name, (least, most) in bounds.items():
            if type(value := getattr(self, name)) is not int or not least <= value <= most:
                raise InvalidInput(
                    f"the {name} that learning waits for are a whole number from {least} to {most:,}, "
                    f"not {value!r:.60}"
                )


@dataclass(slots=True)
class _Fork:
    """How the last few requests went on after one step: a byte of each of their next tokens.

    Different tokens can have the same byte, which only delays learning.
    """

    continuations: list[bytes] = field(default_factory=list)
    quiet_until: float = 0

    def add(self, new: bytes, most: int) -> int:
        """Returns the most ways in which requests part at any one token of this one.

        A chat's turns part in only two ways at each place, however its template rewrites the earlier ones.
        """
        others = [known for known in self.continuations if not new.startswith(known)]
        ways: dict[int, set[int]] = defaultdict(set)
        for known in others:
            for at, (ours, theirs) in enumerate(zip(new, known, strict=False)):
                if ours != theirs:
                    ways[at].add(theirs)
                    break
        self.continuations = [*others[-most:], new]
        return 1 + max(map(len, ways.values()), default=0)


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
                after, enough = sketch[step.end : step.end + step_size], self._policy.requests
                if fork.add(after, 5 * enough) >= enough:
                    wanted = number if fork.quiet_until <= now else 0
        while len(self._forks) > _MOST_STEPS:
            self._forks.popitem(last=False)
        return wanted

    def keep_quiet(self, step: Step, until: float) -> None:
        self._forks[step.key].quiet_until = until
