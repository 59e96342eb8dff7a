"""What every reader returns, and the notation that they share."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvgraft.base import limits, text

SUPERSCRIPT = "^"
SUBSCRIPT = "_"
"""Each stands on both sides of its text, as in `10^6^` and `H_2_O`."""
UNKNOWN = "\N{REPLACEMENT CHARACTER}"
"""It stands for a character that could not be read."""
PICTURES = "pictures are left out"
NESTED_TABLE = "a table inside a table's cell loses its rows"
SAME_SIZE_WITHIN = 0.15
"""Digits whose sizes differ by a larger share are two numbers, as a price's dollars and cents are."""
MARKUP_PER_PAGE = 8 * 1024
"""So many bytes count as a page, in a format that has no pages of its own."""

_LONGEST_HEADING = 200
# These fonts draw other signs in the places of Latin-1. In Symbol, m is μ and ³ is ≥, but digits are digits.
_REDRAWN_BY_FONT = {
    "symbol": re.compile(r"""(?![°±])[A-Za-z"$'@\\^`~\xa1-\xff]"""),
    **dict.fromkeys(
        ("webdings", "wingdings", "wingdings 2", "wingdings 3", "zapfdingbats", "zapf dingbats", "mt extra"),
        re.compile(r"[!-~\xa1-\xff]"),
    ),
}


class Unreadable(text.BinaryFile):
    """A document has no text that can be had."""


@dataclass(frozen=True, slots=True)
class Section:
    """A part of a file that a citation can name, such as a page."""

    name: str
    text: str


@dataclass(frozen=True, slots=True)
class ExtractedText:
    """A file's text, and a phrase for each kind of thing in it that is left out or may be wrong."""

    sections: Sequence[Section]
    gaps: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class TextMark:
    """A notation around text. Two private characters stand for it until `with_marks` joins the pieces."""

    opening: str
    closing: str
    shown: str

    def around(self, words: str) -> str:
        core = words.strip()
        return words.replace(core, f"{self.opening}{core}{self.closing}", 1) if core else words


RAISED = TextMark("\U0010fff0", "\U0010fff1", SUPERSCRIPT)
LOWERED = TextMark("\U0010fff2", "\U0010fff3", SUBSCRIPT)
STRUCK = TextMark("\U0010fff4", "\U0010fff5", "~~")
MARKS = (STRUCK, RAISED, LOWERED)
APART = "\U0010fff6"
"""It keeps `with_marks` from joining the pieces on its two sides."""


def with_marks(words: str) -> str:
    """Write the marks out. A document may split its text anywhere, so neighbours get one pair."""
    for mark in MARKS:
        words = re.sub(rf"{mark.closing}( *){mark.opening}", r"\1", words)
        words = words.replace(mark.opening, mark.shown).replace(mark.closing, mark.shown)
    return words.replace(APART, "")


def in_font(font: str, words: str) -> str:
    """Replace each character that a font of symbols draws as something else with `UNKNOWN`."""
    redrawn = _REDRAWN_BY_FONT.get(font.lower())
    return redrawn.sub(UNKNOWN, words) if redrawn else words


def require_short_enough(path: Path, texts: Iterable[str]) -> None:
    """Refuse a document with too much text, which even a small file can unpack to."""
    if sum(map(len, texts)) > limits.TEXT_BYTES:
        raise Unreadable(
            f"{path} is over the limit of {limits.TEXT_BYTES // limits.MIB} MiB of text: split it"
        )


def under_headings(blocks: Iterable[tuple[bool, str]]) -> Iterator[Section]:
    """Group blocks of text, each with whether it is a heading. An empty section is joined to the next."""
    name = ""
    held: list[str] = []
    has_body = False
    for is_heading, block in blocks:
        if is_heading and has_body:
            yield Section(name, "\n\n".join(held))
            held = []
        if is_heading:
            name = one_line(block.lstrip("#"))[:_LONGEST_HEADING]
        held.append(block)
        has_body = not is_heading
    yield Section(name, "\n\n".join(held))


def one_line(words: str) -> str:
    return " ".join(words.split())


def table_text(rows: Iterable[Iterable[str]]) -> str:
    """Write a line for each row that has text. An empty cell keeps its place."""
    cleaned = ([one_line(cell).replace("|", r"\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in cleaned if any(cells))


def check_box(is_checked: bool) -> str:
    return "[x]" if is_checked else "[ ]"
