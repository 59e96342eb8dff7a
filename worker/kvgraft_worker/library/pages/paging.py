"""Cutting a text into pages at natural boundaries, in a way that an edit disturbs only nearby."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

DEFAULT_SIZE = 1_500
SMALLEST_SIZE = 100
LARGEST_SIZE = 100_000

# Best first: before a heading, a paragraph, a line that starts a sentence, a sentence, a line and a word.
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (r"\f\s*|\n(?=#{1,6} )", r"\n\s*\n", r"[.!?]\n", r"[.!?] +|[。！？]", r"\n", r"\s+")
]
_HASHED_CHARACTERS = 32


@dataclass(frozen=True, slots=True)
class Cut:
    """A page's text, and the lines that it spans."""

    text: str
    first_line: int
    last_line: int


def _end(text: str, start: int, size: int) -> int:
    """Choose where the page that begins at `start` ends.

    Among equal boundaries, the text after each decides. So pages fall in step again after an edit.
    """
    if len(text) - start <= size:
        return len(text)
    for boundary in _BOUNDARIES:
        ends = [found.end() for found in boundary.finditer(text, start + size // 3, start + size)]
        if ends:
            return max(ends, key=lambda end: (zlib.crc32(text[end : end + _HASHED_CHARACTERS].encode()), end))
    return start + size


def cut(text: str, size: int) -> Iterator[Cut]:
    """Cut a text into pages of at most `size` characters.

    It counts no tokens, so that every model gets the same pages.
    """
    start = 0
    line = 1
    while start < len(text):
        end = _end(text, start, size)
        piece = text[start:end]
        blank = piece[: len(piece) - len(piece.lstrip())]
        if body := piece[blank.rfind("\n") + 1 :].rstrip():
            first = line + blank.count("\n")
            yield Cut(body, first, first + body.count("\n"))
        start = end
        line += piece.count("\n")
