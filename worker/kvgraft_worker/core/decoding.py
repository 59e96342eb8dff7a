"""Decoding a reply. Its state is off the schedule, so it is never stored or reused."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvgraft.errors import InvalidInput
from kvgraft.formats.schedule import Step
from kvgraft.transfer.source import Progress
from kvgraft_worker.base.engine import Context, Logits, require_numbers
from kvgraft_worker.base.prompt import Tokenizer


@dataclass(frozen=True, slots=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "top_k", "seed"):
            value = getattr(self, name)
            if not (name == "seed" and value is None) and not (isinstance(value, int) and value >= 0):
                raise InvalidInput(f"{name} must be a whole number, 0 or more, not {value!r}")
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf):
            raise InvalidInput(f"temperature must be 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise InvalidInput(f"top_p must be above 0 and at most 1, not {self.top_p!r}")

    def choose(self, logits: Logits, random: np.random.Generator) -> int:
        scores = require_numbers(logits.floats())
        if not self.temperature:
            return int(scores.argmax())
        order = np.argsort(-scores, kind="stable")[: self.top_k or None]
        with np.errstate(over="ignore"):
            weights = np.exp((scores[order].astype(np.float64) - scores[order[0]]) / self.temperature)
        sums = np.cumsum(weights)
        sums = sums[: np.searchsorted(sums, self.top_p * sums[-1]) + 1]
        return int(order[np.searchsorted(sums, random.random() * sums[-1])])


def first_logits(context: Context, steps: Sequence[Step], progress: Progress | None) -> Logits:
    """Compute the steps that were not grafted."""
    for step in steps[:-1]:
        context.advance(step.tokens)
        if progress:
            progress(step.end, steps[-1].end)
    return context.run(steps[-1].tokens)


def tokens(
    context: Context, logits: Logits, sampling: Sampling, stop: Collection[int], most: int
) -> Iterator[int]:
    random = np.random.default_rng(sampling.seed)
    for count in range(1, most + 1):
        token = sampling.choose(logits, random)
        if token in stop:
            return
        yield token
        if count < most:
            logits = context.run([token])


class TextStream:
    """Passes on a reply's text as it becomes certain."""

    def __init__(self, tokenizer: Tokenizer, emit: Callable[[str], None]) -> None:
        self._tokenizer = tokenizer
        self._emit = emit
        self._sent = 0

    def update(self, reply: Sequence[int], *, final: bool = False) -> None:
        text = self._tokenizer.decode(reply)
        # A character can span tokens, and reads as U+FFFD until its last one has come.
        certain = text if final else text.rstrip("\ufffd")
        if len(certain) > self._sent:
            self._emit(certain[self._sent :])
            self._sent = len(certain)
