"""Cutting a rendered chat's tokens into segments.

The text is tokenised whole, and a cut only says where in those tokens a segment ends. The one exception is
a question that would change the last tokens of its context, as a blank line can: it is tokenised apart.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

NEARBY = 64
"""So many characters on each side of a cut decide whether a token spans it."""


class Encoder(Protocol):
    """The part of a tokenizer that cutting needs."""

    def encode_rendered(self, text: str, *, joined: bool = False) -> list[int]: ...


class Segmented(NamedTuple):
    """Some segments, and how many of their tokens come before each question."""

    segments: list[list[int]]
    question_starts: list[int]


def _before(text: str, at: int, start: int = 0) -> str:
    return text[max(at - NEARBY, start) : at]


def stays_apart(tokenizer: Encoder, left: str, rights: Iterable[str]) -> bool:
    """Whether the tokens of `left` stay as they are, whichever of `rights` follows."""
    alone = tokenizer.encode_rendered(left)
    return all(tokenizer.encode_rendered(left + right)[: len(alone)] == alone for right in rights)


def stable_end(
    tokenizer: Encoder, text: str, at: int, followers: Sequence[str], steps_back: Iterable[int]
) -> int:
    """The nearest place, at or before `at`, whose tokens no follower changes. Failing that, `at`."""
    for end in (at - back for back in steps_back if back <= at):
        if stays_apart(tokenizer, _before(text, end), (text[end:at] + follower for follower in followers)):
            return end
    return at


def segments(
    tokenizer: Encoder, text: str, questions: Collection[int], others: Collection[int], *, start: int = 0
) -> Segmented:
    """The tokens from `start` on, which is where a question starts too.

    `questions` and `others` are places in the text. One of the others is dropped if a token spans it.
    """
    cuts: list[int] = []
    breaks = [0]
    for at in sorted({start, *questions, *others} - {0, len(text)}):
        # `start` is checked in full: to lose that cut would lose the question.
        if at == start:
            left = text[:at]
            right = text[at:]
        else:
            left = _before(text, at, breaks[-1])
            right = text[at : at + NEARBY]
        if stays_apart(tokenizer, left, [right]):
            cuts.append(at)
        elif at == start or at in questions:
            breaks.append(at)
    found = [
        placed
        for first, last in pairwise([*breaks, len(text)])
        for placed in _cut(
            tokenizer, text, first, last, cuts[bisect_right(cuts, first) : bisect_left(cuts, last)]
        )
    ]
    assert start in dict(found)
    kept = [(at, segment) for at, segment in found if segment and at >= start]
    counts = accumulate((len(segment) for _, segment in kept), initial=0)
    asking = set(questions)
    question_starts = [count for (at, _), count in zip(kept, counts, strict=False) if at in asking]
    return Segmented([segment for _, segment in kept], question_starts)


def _cut(
    tokenizer: Encoder, text: str, start: int, end: int, cuts: Sequence[int]
) -> Iterator[tuple[int, list[int]]]:
    """Each segment, and the place where it starts."""
    whole = tokenizer.encode_rendered(text[start:end], joined=start > 0)
    done = start
    given = 0
    for at in cuts:
        left = _before(text, done, start)
        joined = start > 0 and done - NEARBY <= start
        known = len(tokenizer.encode_rendered(left, joined=joined))
        piece = tokenizer.encode_rendered(left + text[done:at], joined=joined)[known:]
        if whole[given : given + len(piece)] == piece:
            yield done, piece
            done = at
            given += len(piece)
    yield done, whole[given:]
