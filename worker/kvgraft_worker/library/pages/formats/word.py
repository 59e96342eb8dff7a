"""Reads a Word file with anydoc, and writes the paragraphs, lists, tables and notes that it finds as text.

Only `to_document` is called, which has no way to reach anydoc's hosted service.
"""

import io
import textwrap
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import anydoc
from anydoc import Block, Inline

from kvgraft_worker.library.pages.formats import reading, word_package
from kvgraft_worker.library.pages.formats.reading import ExtractedText, Unreadable

# What Office saves with a password, and what it saved before .docx.
_OFFICE_CONTAINER = b"\xd0\xcf\x11\xe0"
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


def count_pages(data: bytes) -> int:
    with zipfile.ZipFile(io.BytesIO(data)) as packed:
        markup = sum(part.file_size for part in packed.infolist() if part.filename.endswith(".xml"))
    return markup // reading.MARKUP_PER_PAGE


def read(data: bytes, path: Path, _: str | None) -> ExtractedText:
    """Read a section for each heading. A note follows the paragraph or table that refers to it."""
    if data.startswith(_OFFICE_CONTAINER):
        raise Unreadable(
            f"{path} is locked with a password, or is in Word's old format: save it as a plain .docx"
        )
    package = word_package.prepare(data, path)
    try:
        document = anydoc.to_document(package.data, "docx")
    except anydoc.ResourceLimitError as error:
        raise Unreadable(f"{path} is too large or complex ({error.limit}): split it") from None
    writer = _Writer(document)
    sections = list(reading.under_headings(writer.blocks_with_notes()))

    gaps = list(package.gaps)
    lost = package.characters - writer.characters
    lost_from_equations = package.equation_characters - writer.equation_characters
    # Other characters of an equation become TeX's commands.
    if any(map(str.isalnum, lost)) or any(each.isascii() and each.isalnum() for each in lost_from_equations):
        gaps.append("some of its text is in parts that could not be read")
    return ExtractedText(sections, gaps)


class _Writer:
    """Writes a document's blocks.

    It numbers the notes of each kind as they are met, holds those not yet written, and counts the characters
    that it meets in text and in equations.
    """

    def __init__(self, document: anydoc.Document) -> None:
        self._document = document
        self._notes = {note.id: note for note in document.notes}
        self._note_labels: dict[str, str] = {}
        self._notes_met: Counter[str] = Counter()
        self._waiting: list[str] = []
        self.characters: Counter[str] = Counter()
        self.equation_characters: Counter[str] = Counter()

    def blocks_with_notes(self) -> Iterator[tuple[bool, str]]:
        for block in self._document.blocks:
            if words := self._block(block):
                yield block.kind == "heading", words
            while self._waiting:
                note = self._notes[self._waiting.pop(0)]
                yield False, f"[^{self._note_labels[note.id]}]: {self._blocks(note.blocks).strip()}"

    def _count(self, part: Block | Inline) -> None:
        counter = self.equation_characters if part.kind == "math" else self.characters
        counter.update(part.text or "")

    def _blocks(self, blocks: Iterable[Block]) -> str:
        return "\n".join(filter(None, map(self._block, blocks)))

    def _block(self, block: Block) -> str:
        self._count(block)
        if block.list:
            words = "\n".join(self._items(block.list))
        elif block.table:
            words = reading.table_text(self._rows(block.table))
        elif block.blocks:
            words = self._blocks(block.blocks)
        elif block.kind == "math":
            words = f"$${block.text}$$"
        else:
            words = block.text or self._inlines(block.content or ())
        return reading.with_marks(words) if words.strip() else ""

    def _items(self, listed: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(listed.items, listed.start):
            if words := self._blocks(item.blocks):
                if listed.marker == "bullet" and all(block.list for block in item.blocks):
                    yield textwrap.indent(words, "  ")  # anydoc made this item up, to hold a deeper level.
                    continue
                label = item.marker_label or _label(listed.marker, number)
                yield f"{label} {textwrap.indent(words, '  ').lstrip()}"

    def _rows(self, table: anydoc.Table) -> Iterator[list[str]]:
        """Yield each row, with a merged cell's text in every place that it covers."""
        cells: dict[tuple[int | None, int | None], str] = {}
        for row, slots in enumerate(table.grid):
            for column, slot in enumerate(slots):
                if slot.cell:
                    cells[row, column] = self._blocks(slot.cell.blocks)
                else:
                    cells[row, column] = cells[slot.origin_row, slot.origin_col]
            yield [cells[row, column] for column in range(len(slots))]

    def _inlines(self, inlines: Iterable[Inline]) -> str:
        return "".join(map(self._inline, inlines))

    def _inline(self, inline: Inline) -> str:
        self._count(inline)
        match inline.kind:
            case "text" if inline.style and inline.style.strike:
                return reading.STRUCK.around(inline.text or "")
            case "text":
                return inline.text or ""
            case "link":
                return self._inlines(inline.content or ())
            case "math":
                return f"${inline.text}$"
            case "line_break":
                return "\n"
            case "checkbox":
                return reading.check_box(bool(inline.checked))
            case "image" if inline.alt:
                return f" {inline.alt} "
            case "note_ref" if inline.note_id and inline.note_id in self._notes:
                return f"[^{self._note_label(inline.note_id)}]"
        return ""

    def _note_label(self, note: str) -> str:
        """Number a note as Word does by default: footnotes 1, 2, 3, and endnotes i, ii, iii."""
        if note not in self._note_labels:
            kind = self._notes[note].kind
            self._notes_met[kind] += 1
            marker = "lower_roman" if kind == "endnote" else "decimal"
            self._note_labels[note] = _label(marker, self._notes_met[kind]).removesuffix(".")
            self._waiting.append(note)
        return self._note_labels[note]


def _label(marker: str, number: int) -> str:
    if marker == "bullet":
        return "-"
    if marker == "decimal" or number < 1:
        return f"{number}."
    if marker.endswith("alpha"):  # After z, Word counts aa, bb, cc.
        rounds, letter = divmod(number - 1, 26)
        label = chr(ord("a") + letter) * (rounds + 1)
    else:
        label = ""
        for numeral, value in _ROMAN.items():
            times, number = divmod(number, value)
            label += numeral * times
    return f"{label.upper() if marker.startswith('upper') else label}."
