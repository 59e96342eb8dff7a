"""Decoding a reply. Its state is off the schedule, so it is never stored or reused."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from kvgraft.errors import InvalidInput
from kvgraft_worker.base.engine import Context, Engine, Logits, require_numbers
from kvgraft_worker.base.prompt import Prompt


@dataclass(frozen=True, slots=True)
class Sampling:
    """How long a reply may be, and how each of its tokens is chosen."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """As in transformers, it counts the prompt's tokens too."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "top_k", "seed"):
            value = getattr(self, name)
            if not (name == "seed" and value is None) and not (isinstance(value, int) and value >= 0):
                raise InvalidInput(f"{name} must be a whole number, 0 or more, not {value!r}")
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf):
            raise InvalidInput(f"temperature must be 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise InvalidInput(f"top_p must be above 0 and at most 1, not {self.top_p!r}")

    def choose(
        self,
        logits: Logits,
        random: np.random.Generator,
        said: Mapping[int, int],
        prompted: Collection[int] = (),
    ) -> int:
        """Choose the next token.

        `said` counts the reply's tokens so far, and `prompted` has the prompt's.
        """
        scores = require_numbers(logits.floats())
        if self.repetition_penalty != 1:
            scores = scores.copy()
            seen = [*prompted, *said]
            before = scores[seen]
            penalty = self.repetition_penalty
            scores[seen] = np.where(before < 0, before * penalty, before / penalty)
        if self.bias or self.frequency_penalty or self.presence_penalty:
            scores = scores.copy()
            scores[list(self.bias)] += list(self.bias.values())
            scores[list(said)] -= [self.presence_penalty + self.frequency_penalty * n for n in said.values()]
        if not self.temperature:
            return int(scores.argmax())
        order = np.argsort(-scores, kind="stable")[: self.top_k or None]
        with np.errstate(over="ignore"):
            weights = np.exp((scores[order].astype(np.float64) - scores[order[0]]) / self.temperature)
        sums = np.cumsum(weights)
        sums = sums[: np.searchsorted(sums, self.top_p * sums[-1]) + 1]
        sums = sums[: np.count_nonzero(weights >= self.min_p)]
        return int(order[np.searchsorted(sums, random.random() * sums[-1])])


def room(engine: Engine, prompt: Prompt, sampling: Sampling) -> int:
    """Return the most tokens that the reply can have."""
    return min(sampling.max_new_tokens, engine.context_length - prompt.token_count + 1)


def tokens(
    context: Context,
    logits: Logits,
    sampling: Sampling,
    stop: Collection[int],
    most: int,
    prompted: Collection[int] = (),
) -> Iterator[tuple[int, Logits]]:
    """Yield each token of a reply, with the logits that it was chosen from.

    A repetition penalty needs `prompted`, the prompt's tokens.
    """
    random = np.random.default_rng(sampling.seed)
    said = Counter[int]()
    for count in range(1, most + 1):
        token = sampling.choose(logits, random, said, prompted)
        if token in stop:
            return
        yield token, logits
        said[token] += 1
        if count < most:
            logits = context.run([token])
