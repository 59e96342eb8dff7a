"""Telling what a prompt's author wrote from what a chat template put around it."""

import calendar
import re
from collections.abc import Iterator
from contextlib import suppress

from kvgraft.errors import InvalidInput
from kvgraft.formats import marks
from kvgraft_worker.base.prompt import Tokenizer
from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.template import Template

_CONTENT = "\ufdd0content\ufdd0"
_SAMPLES = (
    ("user",),
    ("system", "user"),
    ("developer", "user"),
    ("system", "user", "assistant", "user"),
    ("user", "assistant", "user"),
    ("user", "assistant", "tool"),
)
# A library puts this before each page.
_PAGE_OPENING = "Answer the question from this text."
# A stored context may stop this many characters short of its question.
_MOST_HELD_BACK = 8
_MONTHS = "|".join(name for name in (*calendar.month_name, *calendar.month_abbr) if name)
_PART_OF_A_DATE = re.compile(rf"(\b(?:\d+|{_MONTHS})\b)")


def _frames(tokenizer: Tokenizer) -> Iterator[str]:
    """What the template writes before, between and after the messages of some chats."""
    for roles in _SAMPLES if tokenizer.template else ():
        with suppress(InvalidInput):  # It does not take such a chat.
            rendered = Template(tokenizer).render([Turn(role, _CONTENT) for role in roles])
            yield from map(marks.plain, rendered.split(_CONTENT))


def _pattern(fragment: str) -> str:
    """Return a pattern for a fragment with any date, since a template may state the day of rendering."""
    parts = _PART_OF_A_DATE.split(fragment)
    return "".join(r"\w+" if at % 2 else re.escape(part) for at, part in enumerate(parts))


class Framing:
    """A template's frames, cut before each control token, so that they are known in any order."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        fragments = {_PAGE_OPENING}
        for frame in _frames(tokenizer):
            controls = "|".join(map(re.escape, tokenizer.controls_in(frame))) or "(?!)"
            fragments.update(piece.strip() for piece in re.split(f"(?={controls})", frame))
        self._patterns = {fragment: _pattern(fragment) for fragment in fragments if fragment}
        for fragment in fragments:
            for length in range(max(len(fragment) - _MOST_HELD_BACK, 2), len(fragment)):
                self._patterns.setdefault(fragment[:length], _pattern(fragment[:length]) + "$")

    def passages(self, decoded: str) -> list[str]:
        """The texts between the frames and control tokens of a decoded prompt. With none, all of it."""
        # A prefix may end inside a character.
        text = marks.plain(decoded.rstrip("\ufffd"))
        controls = {control.strip() for control in self._tokenizer.controls_in(decoded)}
        patterns = self._patterns | {control: re.escape(control) for control in controls}
        longest_first = sorted(patterns, key=len, reverse=True)
        pieces = re.split("|".join(patterns[each] for each in longest_first), text)
        written = [piece.strip() for piece in pieces if piece.strip()]
        return written if written or not text else [text]
