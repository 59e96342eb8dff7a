"""The log-probabilities of a reply's tokens, with each token's bytes."""

from dataclasses import dataclass

import numpy as np

from kvgraft_worker.base.engine import Logits
from kvgraft_worker.base.prompt import Tokenizer
from kvgraft_worker.chat.replies.text import Detokenizer

_LEAST = -9999
"""JSON has no infinity."""
_LATER_BYTES = range(0x80, 0xC0)
"""In UTF-8, these go on with a character."""


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """A token that was chosen, or might have been."""

    name: str
    """Its text. One that has only part of a character is spelled as OpenAI does: `bytes:\\xe2\\x82`."""
    data: bytes
    """What it adds to the reply's text, in UTF-8. A special token adds nothing."""
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenScores:
    """Log-probabilities before any sampling: the chosen token's, and the likeliest tokens'."""

    chosen: ScoredToken
    top: list[ScoredToken]
    offset: int
    """How many whole characters the reply has before the token."""


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Scorer:
    """Scores one reply's tokens in their order, and follows its text."""

    def __init__(self, tokenizer: Tokenizer, top: int, *, joined: bool) -> None:
        """Start scoring a reply. A `joined` one goes on from the prompt's text."""
        self._hidden = tokenizer.hidden
        self._text = Detokenizer(tokenizer, joined=joined)
        self._top = top
        self._characters = 0

    def add(self, token: int, logits: Logits) -> TokenScores:
        values = logits.floats().astype(np.float64)
        values -= values.max()
        values = np.maximum(values - np.log(np.exp(values).sum()), _LEAST)
        best = np.flatnonzero(values >= np.partition(values, -self._top)[-self._top]) if self._top else ()
        likeliest = sorted(map(int, best), key=lambda number: -values[number])[: self._top]
        chosen = self._scored(token, float(values[token]))
        held = self._text.held
        if chosen.data and chosen.data[0] in _LATER_BYTES:
            held = held.rstrip("\ufffd")
        scores = TokenScores(
            chosen=chosen,
            top=[self._scored(number, float(values[number])) for number in likeliest],
            offset=self._characters + len(held),
        )
        self._characters += len(self._text.add(token))
        return scores

    def _scored(self, token: int, logprob: float) -> ScoredToken:
        data = self._text.bytes_of(token)
        return ScoredToken(self._hidden.get(token) or _name(data), data, logprob)
