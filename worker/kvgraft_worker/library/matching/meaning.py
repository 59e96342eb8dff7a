"""Whether two questions with the same values ask the same thing: each must entail the other."""

import re
from collections.abc import Callable, Iterator
from typing import TypeAlias

Entails: TypeAlias = Callable[[str, str], float]
"""The probability that the second text follows from the first."""

MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
THRESHOLD = 0.98
"""For that model. `python -m benchmarks.library --split tuning` derives it: see docs/library.md."""

_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)\s+")


def _comparisons(first: str, second: str) -> Iterator[tuple[str, str]]:
    """Yield the pairs of texts to judge, each in both directions.

    A long story hides a small change, so the sentences that differ are also read alone.
    """
    ours, theirs = (_SENTENCE_END.split(" ".join(text.split())) for text in (first, second))
    differing = " ".join(s for s in ours if s not in theirs), " ".join(s for s in theirs if s not in ours)
    for a, b in dict.fromkeys([differing, (" ".join(ours), " ".join(theirs))]):
        if a and b:
            yield from ((a, b), (b, a))


def sameness(first: str, second: str, entails: Entails, threshold: float) -> float:
    """Return the weakest entailment between two questions. It stops at the first under the threshold."""
    least = 1.0
    for premise, hypothesis in _comparisons(first, second):
        least = min(least, entails(premise, hypothesis))
        if least < threshold:
            break
    return least
