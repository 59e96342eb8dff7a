"""Finding the prefixes that different requests share, in bounded memory and without keeping their text.

What is learned can be read by a whole namespace. So a prefix must have been sent by several people, or be the
system prompt and tools of requests that name no person. The two kinds of request are counted apart.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats.schedule import Step
from kvgraft_worker.base.caller import HashedCaller

LEAST_TOKENS = 256
LEAST_REQUESTS = 3

_MOST_STEPS = 65_536
_MOST_REQUESTS = 32


@dataclass(frozen=True, slots=True)
class LearningPolicy:
    """When a prefix has recurred often enough to be worth asking for."""

    tokens: int = LEAST_TOKENS
    """The shortest prefix that is worth storing."""
    requests: int = LEAST_REQUESTS
    """How many requests must share a prefix, and part at one token. Two could be turns of one chat.

    If they name a person, it also takes so many people.
    """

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
    people: list[frozenset[Digest]] = field(default_factory=list)
    """The names of the first few people who sent the step."""
    quiet_until: float = 0

    def add_person(self, names: frozenset[Digest], enough: int) -> bool:
        """Note who sent the step. Returns whether `enough` people with no name in common have."""
        if len(self.people) < enough and all(map(names.isdisjoint, self.people)):
            self.people.append(names)
        return len(self.people) >= enough

    def add(self, new: bytes, most: int) -> int:
        """Note how a request went on, and return the most ways in which requests part at any one token of it.

        A chat's turns part in only two ways at each place, however its template rewrites the earlier ones.
        """
        others = [known for known in self.continuations if not new.startswith(known)]
        ways: dict[int, set[int]] = defaultdict(set)
        for known in others:
            for at, (new_byte, known_byte) in enumerate(zip(new, known, strict=False)):
                if new_byte != known_byte:
                    ways[at].add(known_byte)
                    break
        self.continuations = [*others[-most:], new]
        return 1 + max(map(len, ways.values()), default=0)


class PrefixCounter:
    """Counts how requests part after each of the steps that were seen last."""

    def __init__(self, policy: LearningPolicy) -> None:
        self._policy = policy
        self._forks: OrderedDict[tuple[Digest, bool], _Fork] = OrderedDict()
        """By a step's key, and by whether its requests named a person."""

    def count(
        self,
        steps: Sequence[Step],
        step_size: int,
        now: float,
        caller: HashedCaller,
        instructions: Callable[[], int],
    ) -> int:
        """Take in a prompt. Returns how many of its steps are wanted.

        That is up to the last where requests part, but no more than may be shared. `instructions` gives how
        many of the prompt's first tokens are its system prompt and tools.
        """
        sketch = np.concatenate([np.asarray(step.tokens) for step in steps]).astype(np.uint8).tobytes()
        enough = self._policy.requests
        forks: dict[int, _Fork] = {}
        parting = 0
        shareable = 0
        for number, step in enumerate(steps[:-1][: limits.WANTED_STEPS], 1):
            if self._policy.tokens <= step.end <= limits.WANTED_TOKENS:
                fork = self._fork(step, caller)
                forks[number] = fork
                if fork.add(sketch[step.end : step.end + step_size], 5 * enough) >= enough:
                    parting = number
                if caller.person and fork.add_person(caller.person, enough):
                    shareable = number
        while len(self._forks) > _MOST_STEPS:
            self._forks.popitem(last=False)
        if parting and not caller.person:
            end = instructions()
            shareable = sum(1 for step in steps if step.end <= end)
        wanted = min(parting, shareable)
        return wanted if wanted in forks and forks[wanted].quiet_until <= now else 0

    def keep_quiet(self, step: Step, caller: HashedCaller, until: float) -> None:
        """Do not want the prefix that ends with `step` again for a while."""
        self._fork(step, caller).quiet_until = until

    def _fork(self, step: Step, caller: HashedCaller) -> _Fork:
        key = (step.key, bool(caller.person))
        fork = self._forks.setdefault(key, _Fork())
        self._forks.move_to_end(key)
        return fork
