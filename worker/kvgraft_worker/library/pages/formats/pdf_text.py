"""Joins the characters that PDFium finds on a page, and marks those that are raised or lowered.

A PDF has no superscripts, only small text in another place. PDFium's own text gives 106 for ten to the sixth.
"""

import ctypes
import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from unicodedata import bidirectional, east_asian_width

from pypdfium2 import PdfPage, PdfTextPage, raw

from kvgraft_worker.library.pages.formats import pdf_characters, pdf_ink, reading

_UNSEEN = "invisible text, such as a scan's OCR or what is covered, clipped or in a hidden layer, is read too"

# Distances are in ems of the larger text. A character's own width counts towards the next one's distance.
_FARTHEST_NEIGHBOUR = 1.25
_LEAST_SHIFT = 0.08
_LEAST_FULL_SIZE_SHIFT = 0.2
_MOST_SHIFT = 0.7
# Text that is smaller still stands beside a drop cap or a headline.
_SMALLEST_SCRIPT = 0.45
_LARGEST_SCRIPT = 0.9
_LONGEST_FULL_SIZE_SCRIPT = 3
_WIDEST_PROSE = 0.55  # For each character.
_NEAREST_COLUMN = 2.0
_FEWEST_COLUMNS = 3
_FARTHEST_ROW = 4.0
_FARTHEST_ALIGNED_ROW = 10.0
_WIDEST_CELL = 12.0
_LAST_CHARACTER = 0.5
_LOWEST_STRIKE = 0.15
_HIGHEST_STRIKE = 0.5
_THICKEST_STRIKE = 3.0  # In points.
_ALIGNED_WITHIN = 0.02

_SPACES = " \r\n"
_WORD = re.compile(f"[^{_SPACES}]+")
_LONGEST_FONT_NAME = 128
# PDFium gives this in place of both the hyphen and the line break.
_HYPHEN_AT_LINE_END = re.compile(r"\x02\s*")
_LIST_MARKER = re.compile(r"[^\w\s]|o|\(?\w{1,4}[.)]|\[\w+\]|\d+(\.\d+)+\.")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe]")


@dataclass(slots=True)
class _Run:
    """Characters that are drawn together, in one size and on one baseline. Points are complex numbers."""

    text: str
    space_before: str
    """The spaces or the line break that PDFium infers from the distance."""
    start: complex
    end: complex
    """Where its last character starts."""
    em: complex
    """One em along the baseline, which gives both its size and its direction."""
    first: int
    """Its first character's number on the page."""
    mark: str = ""


def read(page: PdfPage) -> tuple[str, list[str]]:
    """Return a page's text, and a phrase for each way in which it may be wrong."""
    characters = page.get_textpage()
    box = page.get_bbox()
    owners = pdf_characters.owners(characters)
    runs = [run for run in _runs(characters, owners) if _is_inside(run, box)]
    _mark_scripts(runs)
    for before, run in pairwise(runs):
        _mend_line_break(before, run)
        _mend_space(before, run)
    words = _joined(runs)

    gaps = []
    has_map_error = pdf_characters.has_map_error(characters)
    if has_map_error or any(_is_symbol_read_as_letter(characters, run) for run in runs):
        gaps.append("a font does not say which characters it draws, so some may be wrong")
    if any(bidirectional(character) in ("R", "AL") for character in set(words)):
        gaps.append("right-to-left text may be out of order")
    lines = list(_lines(runs))
    if _has_uneven_rows(lines):
        gaps.append("a table's rows do not line up, so a value may seem to be in another column")
    elif _has_scattered_rows(lines):
        gaps.append("text that stands side by side, as in a table, is not read row by row")
    if _has_struck_text(page, runs):
        gaps.append("text with a line through it is read as plain text")
    # A mark such as a comma is too small to be sure of its ink.
    legible = (number for run in runs for number, each in enumerate(run.text, run.first) if each.isalnum())
    if pdf_ink.has_unseen_text(page, characters, legible, owners):
        gaps.append(_UNSEEN)
    return words, gaps


def _is_symbol_read_as_letter(characters: PdfTextPage, run: _Run) -> bool:
    """Tell whether a font of symbols claims to draw letters, so that μ would be read as m."""
    buffer = ctypes.create_string_buffer(_LONGEST_FONT_NAME)
    raw.FPDFText_GetFontInfo(characters, run.first, buffer, len(buffer), None)
    font = re.sub(r"^[A-Z]{6}\+|(MT)?([-,].*)?$", "", buffer.value.decode(errors="replace"))
    letters = run.text.encode("ascii", errors="ignore").decode()
    return reading.in_font(font, letters) != letters


def _has_struck_text(page: PdfPage, runs: list[_Run]) -> bool:
    """Tell whether a thin, level line crosses the middle of some upright text."""
    boxes = (path.get_bounds() for path in page.get_objects([raw.FPDF_PAGEOBJ_PATH], max_depth=1))
    strokes = sorted(
        ((bottom + top) / 2, left, right)
        for left, bottom, right, top in boxes
        if top - bottom <= _THICKEST_STRIKE < right - left
    )
    for run in runs:
        if run.mark or run.em.imag:
            continue
        span = _span(run, run)
        lowest = bisect_left(strokes, (run.start.imag + _LOWEST_STRIKE * abs(run.em),))
        highest = bisect_left(strokes, (run.start.imag + _HIGHEST_STRIKE * abs(run.em),))
        if any(span.overlaps(_Span(left, right)) for _, left, right in strokes[lowest:highest]):
            return True
    return False


def _joined(runs: list[_Run]) -> str:
    parts = []
    for mark, group in groupby(runs, lambda run: run.mark):
        words = "".join(run.space_before + run.text for run in group)
        core = words.strip()
        parts.append(words.replace(core, f"{mark}{core}{mark}", 1) if mark and core else words)
    whole = _HYPHEN_AT_LINE_END.sub("-\n", "".join(parts))
    # A character outside the basic plane may come as two surrogates.
    whole = whole.encode("utf-16", errors="surrogatepass").decode("utf-16", errors="replace")
    return _CONTROL.sub(reading.UNKNOWN, whole)


def _runs(characters: PdfTextPage, owners: list[int]) -> Iterator[_Run]:
    letters = pdf_characters.letters(characters)

    def run_of(first: int, last: int) -> _Run:
        space_start = first
        while space_start and letters[space_start - 1] in _SPACES:
            space_start -= 1
        return _Run(
            text=letters[first : last + 1],
            space_before=letters[space_start:first],
            start=_origin(characters, first),
            end=_origin(characters, last),
            em=_em(characters, first),
            first=first,
        )

    printed = [number for number, letter in enumerate(letters) if letter not in _SPACES]
    for _, group in groupby(printed, owners.__getitem__):
        numbers = list(group)
        run = run_of(numbers[0], numbers[-1])
        if abs((run.end - run.start) / run.em) <= _WIDEST_PROSE * len(run.text):
            yield run
            continue
        # It may be a table's whole row, so its words are placed one by one.
        for word in _WORD.finditer(run.text):
            yield run_of(numbers[0] + word.start(), numbers[0] + word.end() - 1)


def _is_inside(run: _Run, box: tuple[float, float, float, float]) -> bool:
    """Tell whether any of a run is on the page. What has been cropped away is not seen."""
    left, bottom, right, top = box
    leftmost, rightmost = sorted((run.start.real, run.end.real))
    lowest, highest = sorted((run.start.imag, run.end.imag))
    reach = abs(run.em)
    return left - reach <= rightmost and leftmost <= right and bottom - reach <= highest and lowest <= top


def _origin(characters: PdfTextPage, number: int) -> complex:
    x = ctypes.c_double()
    y = ctypes.c_double()
    raw.FPDFText_GetCharOrigin(characters, number, x, y)
    return complex(x.value, y.value)


def _em(characters: PdfTextPage, number: int) -> complex:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(characters, number, matrix)
    size: float = raw.FPDFText_GetFontSize(characters, number) * math.hypot(matrix.c, matrix.d)
    direction = complex(matrix.a, matrix.b)
    return size * direction / abs(direction) if size and direction else 1


def _distance(before: _Run, run: _Run) -> complex:
    """Measure how far on a run starts, as the real part, and how far up, as the imaginary part."""
    return (run.start - before.end) / max(before.em, run.em, key=abs)


def _are_neighbours(before: _Run, run: _Run) -> bool:
    distance = _distance(before, run)
    return abs(distance.real) <= _FARTHEST_NEIGHBOUR and abs(distance.imag) <= _MOST_SHIFT


def _mark_beside(base: _Run, run: _Run) -> str:
    """Return the mark that a run needs beside the text of its line, if any."""
    shift = ((run.start - base.end) / base.em).imag
    scale = abs(run.em / base.em)
    if _SMALLEST_SCRIPT <= scale <= _LARGEST_SCRIPT:
        is_script = abs(shift) >= _LEAST_SHIFT
    else:
        is_short_number = run.text.lstrip("-−").isdigit() and len(run.text) <= _LONGEST_FULL_SIZE_SCRIPT
        is_script = (
            is_short_number and shift >= _LEAST_FULL_SIZE_SHIFT and math.isclose(scale, 1, rel_tol=0.1)
        )
    if not is_script or abs(shift) > _MOST_SHIFT:
        return ""
    return reading.SUPERSCRIPT if shift > 0 else reading.SUBSCRIPT


def _mark_scripts(runs: list[_Run]) -> None:
    base = runs[0] if runs else None
    for before, run in pairwise(runs):
        if base and _are_neighbours(before, run):
            run.mark = _mark_beside(base, run)
            # A footnote starts with its number.
            if before is base and before.text.isdigit() and abs(before.em) < abs(run.em):
                before.mark = _mark_beside(run, before)
        if not run.mark:
            base = run


def _mend_line_break(before: _Run, run: _Run) -> None:
    """Break lines where the page does. PDFium takes a sparse table for text that runs down the page."""
    may_run_down = east_asian_width(before.text[-1]) in ("W", "F")
    if may_run_down or before.text.endswith("\x02") or (before.mark and run.mark):
        return
    distance = _distance(before, run)
    if abs(distance.imag) > _MOST_SHIFT:
        run.space_before = "\n"
    elif distance.real >= _NEAREST_COLUMN:
        run.space_before = " "


def _mend_space(before: _Run, run: _Run) -> None:
    """Take out a line break that PDFium saw in a shift, and part digits that belong to two numbers."""
    if before.mark != run.mark:
        if "\n" in run.space_before and _are_neighbours(before, run):
            run.space_before = "" if run.mark else " "
    elif not run.space_before and before.text[-1].isdigit() and run.text[0].isdigit():
        shift = ((run.start - before.end) / before.em).imag
        if abs(shift) >= _LEAST_SHIFT or not math.isclose(
            abs(run.em), abs(before.em), rel_tol=reading.SAME_SIZE_WITHIN
        ):
            run.space_before = " "


@dataclass(frozen=True, slots=True)
class _Span:
    """A stretch of a line, in points along its baseline."""

    left: float
    right: float

    def overlaps(self, other: "_Span") -> bool:
        return self.left < other.right and other.left < self.right


def _span(first: _Run, last: _Run) -> _Span:
    size = abs(first.em)
    direction = first.em / size
    return _Span((first.start / direction).real, (last.end / direction).real + _LAST_CHARACTER * size)


def _split(runs: list[_Run], is_break: Callable[[_Run, _Run], bool]) -> list[list[_Run]]:
    groups = [runs[:1]] if runs else []
    for before, run in pairwise(runs):
        if is_break(before, run):
            groups.append([])
        groups[-1].append(run)
    return groups


def _lines(runs: list[_Run]) -> Iterator[list[_Run]]:
    """Yield each line without its bullet or number, which would make a list look like a table."""
    for line in _split(runs, lambda before, run: abs(_distance(before, run).imag) > _MOST_SHIFT):
        pieces = _split(line, lambda _, run: bool(run.space_before))
        has_marker = len(pieces) > 1 and _LIST_MARKER.fullmatch("".join(run.text for run in pieces[0]))
        yield line[len(pieces[0]) :] if has_marker else line


def _cells(line: list[_Run]) -> list[_Span]:
    cells = _split(line, lambda before, run: _distance(before, run).real >= _NEAREST_COLUMN)
    return [_span(cell[0], cell[-1]) for cell in cells]


def _has_uneven_rows(lines: list[list[_Run]]) -> bool:
    """Compare each line with the next, and each row with the next, since a cell's text may wrap."""
    rows = [line for line in lines if len(_cells(line)) > 1]
    near_rows = [
        (above, below)
        for above, below in pairwise(rows)
        if abs(_distance(above[0], below[0]).imag) <= _FARTHEST_ALIGNED_ROW
    ]
    return any(_lose_columns(above, below) for above, below in [*pairwise(lines), *near_rows])


def _has_scattered_rows(lines: list[list[_Run]]) -> bool:
    """Tell whether short lines share their baselines, as in a table that is drawn column by column."""
    baselines = Counter(
        round(line[0].start.imag)
        for line in lines
        if not line[0].em.imag and abs((line[-1].end - line[0].start) / line[0].em) <= _WIDEST_CELL
    )
    return sum(1 for count in baselines.values() if count > 1) > 1


def _lose_columns(above: list[_Run], below: list[_Run]) -> bool:
    """Tell whether two lines are rows whose cells do not pair off. An empty cell leaves no trace in text."""
    fewer, more = sorted((_cells(above), _cells(below)), key=len)
    if 1 < len(fewer) < len(more) and len(more) >= _FEWEST_COLUMNS:
        return True
    height = abs(_distance(above[0], below[0]).imag)
    if height > _FARTHEST_ALIGNED_ROW:
        return False
    if height > _FARTHEST_ROW:
        return len(more) > 1 and (_skips_column(above, below) or _skips_column(below, above))
    if len(fewer) > 1:
        is_shifted = not all(one.overlaps(other) for one, other in zip(fewer, more, strict=True))
    else:
        is_shifted = len(more) > 1 and fewer[0].left > more[0].right
    return is_shifted or _skips_column(above, below) or _skips_column(below, above)


def _skips_column(row: list[_Run], full_row: list[_Run]) -> bool:
    """Tell whether a row is blank beside a cell of a row whose cells are as close together as words."""
    pieces = _split(full_row, lambda _, run: bool(run.space_before))
    spans = [_span(piece[0], piece[-1]) for piece in pieces]
    tolerance = _ALIGNED_WITHIN * abs(row[0].em)
    blank_from = -math.inf
    for cell in _cells(row):
        is_skipped = any(blank_from < span.left and span.right < cell.left for span in spans)
        is_aligned = any(abs(span.left - cell.left) <= tolerance for span in spans)
        if blank_from > -math.inf:  # An indented line of justified prose also ends where its neighbour does.
            is_aligned = is_aligned or any(abs(span.right - cell.right) <= tolerance for span in spans)
        if is_skipped and is_aligned:
            return True
        blank_from = cell.right
    return False
