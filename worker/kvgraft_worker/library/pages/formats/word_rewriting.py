"""Rewrites what anydoc would misread in a Word file without saying so.

anydoc keeps hidden text, joins a superscript to its number, and drops non-breaking hyphens, symbols, ruby,
headers and footers. It also misses a list's level in a style. Each of these is rewritten here in a form that
it reads.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lxml import etree

from kvgraft_worker.library.pages.formats import reading
from kvgraft_worker.library.pages.formats.word_markup import DRAWN_FIELDS, TEXT, WordMarkup

_OFF = ("0", "false", "off")
_HALF_POINTS_BY_UNIT = {"": 1, "pt": 2, "pc": 24, "pi": 24, "in": 144, "cm": 144 / 2.54, "mm": 14.4 / 2.54}
_DEFAULT_SIZE = 20
_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
# Text of full size that is moved by less than this, in half points, is only being lined up.
_LEAST_SHIFT = 4

_PAGE_FIELDS = {"PAGE", "NUMPAGES", "SECTIONPAGES"}

_DELETED = f"""
    //w:del[not(parent::*[local-name() = 'ctrlPr'])] | //w:moveFrom | //w:rt
    | //*[*/*[local-name() = 'ctrlPr']/w:del][not(.//{TEXT}[not(ancestor::w:del)])]
"""
_IS_ON = "[not(@w:val = '0' or @w:val = 'false' or @w:val = 'off')]"
_HIDDEN_ROWS = f"//w:tr[w:trPr/w:hidden{_IS_ON}]"
# The first kind is the older VML, and the second is DrawingML.
_HIDDEN_SHAPES = """
    //*[contains(translate(@style, ' ', ''), 'visibility:hidden')]
    | //*[@hidden = '1' or @hidden = 'true'][local-name() = 'docPr' or local-name() = 'cNvPr']/..
"""
_INSERTED_IN_RUN = "//*[local-name() = 'r']/*[self::w:ins or self::w:moveTo]"
_SHOWN_CONTENT = """
    .//*[local-name() = 'r']/*[not(local-name() = 'rPr' or self::w:fldChar or self::w:instrText)]
"""


def _half_points(measure: str) -> float:
    """Convert a measure such as `8` or `4pt`. Anything else is 0."""
    found = re.fullmatch(r"([-+]?\d+(?:\.\d+)?)([a-z]*)", measure)
    return float(found[1]) * _HALF_POINTS_BY_UNIT.get(found[2], 0) if found else 0


@dataclass(slots=True)
class _LineEnd:
    """The size of a paragraph's latest unshifted text, and whether its last character is such a digit."""

    size: float
    is_digit: bool = False


class WordRewriter:
    """Rewrites the parts of one file, and notes whether it has removed text with a hidden row."""

    def __init__(self, markup: WordMarkup) -> None:
        self._markup = markup
        self._styles_of_lists = set(markup.defined("//w:lvl/w:pStyle/@w:val"))
        self.has_removed_hidden_row_text = False

    def append_margins(self, document: Any, margins: list[Any]) -> None:
        """Move each different header and footer to the end of the body, unless it is only a page number."""
        by_text = {
            "".join(self._markup.find(margin, f"//{TEXT}/text()")): margin
            for margin in margins
            if not self._is_page_number(margin)
        }
        kept = [margin for words, margin in by_text.items() if words.strip()]
        if kept:
            body = document.find(self._markup.name("body"))
            heading = '<pPr><outlineLvl w:val="0"/></pPr><r><t>Headers and footers</t></r>'
            paragraph = '<p xmlns="{w}" xmlns:w="{w}">{}</p>'.format(heading, **self._markup.namespaces)
            body.append(etree.fromstring(paragraph))
            body.extend([block for margin in kept for block in margin])

    def _is_page_number(self, margin: Any) -> bool:
        names = {name for _, name in self._markup.fields(margin)}
        outside = self._outside_fields(margin)
        return "PAGE" in names and names <= _PAGE_FIELDS and not any(map(str.isalnum, outside))

    def _outside_fields(self, part: Any) -> str:
        outside = ""
        depth = 0
        for element in part.iter("{*}fldChar", "{*}t"):
            if bound := element.get(self._markup.name("fldCharType")):
                depth += {"begin": 1, "end": -1}.get(bound, 0)
            elif depth <= 0 and next(element.iterancestors(self._markup.name("fldSimple")), None) is None:
                outside += element.text or ""
        return outside

    def rewrite(self, root: Any) -> None:
        """Rewrite one part in place, so that anydoc reads what Word shows."""
        without_mark = [each for each in root.iter(self._markup.name("p")) if self._has_no_mark(each)]
        joined_to_next = self._markup.find(root, "//w:p[w:pPr/w:rPr[w:del or w:moveFrom]]")
        for row in self._markup.find(root, "//w:tr[w:trPr/w:del]"):
            self._remove_row(row)
        for element in self._markup.find(root, f"{_DELETED} | {_HIDDEN_SHAPES}"):
            element.getparent().remove(element)
        for cell in self._markup.find(root, "//w:tc[w:tcPr/w:cellDel]"):
            # It keeps its place, for the cells after it.
            cell[:] = [cell.find(self._markup.name("tcPr")), etree.Element(self._markup.name("p"))]
        for insertion in self._markup.find(root, _INSERTED_IN_RUN):
            insertion.getparent().extend(list(insertion))
            insertion.getparent().remove(insertion)
        for tag, words in (("noBreakHyphen", "-"), ("sym", reading.UNKNOWN), ("ruby", None)):
            for element in list(root.iter(self._markup.name(tag))):
                shown = words or "".join(self._markup.find(element, ".//w:t/text()"))
                element.clear()
                element.tag = self._markup.name("t")
                element.text = shown
        line_ends: dict[Any, _LineEnd] = {}
        for run in list(root.iter("{*}r")):
            self._rewrite_run(run, line_ends)
        for row in self._markup.find(root, _HIDDEN_ROWS):
            # The standard hides only the row's end mark, so a program may show text that is not hidden too.
            if self._markup.find(row, ".//w:t[normalize-space()]"):
                self.has_removed_hidden_row_text = True
            self._remove_row(row)
        for field, name in list(self._markup.fields(root)):
            if name in DRAWN_FIELDS:  # Without a sign in its place, the digits on its two sides would join.
                sign = etree.Element(self._markup.name("r"))
                etree.SubElement(sign, self._markup.name("t")).text = reading.UNKNOWN
                field.addprevious(sign)
        for paragraph in joined_to_next:
            self._move_into_next(paragraph)
        for paragraph in without_mark:
            if self._shows_nothing(paragraph):  # It would take a number in its list.
                paragraph.getparent().remove(paragraph)
        for settings in self._markup.find(root, "//w:p/w:pPr[not(w:numPr/w:ilvl)]"):
            self._state_list_level(settings)

    def _remove_row(self, row: Any) -> None:
        """Remove a row. A merged cell that starts in it then starts in the next, and joins no other."""
        following = next(row.itersiblings(row.tag), None)
        below = {} if following is None else dict(self._cells(following))
        for column, cell in self._cells(row):
            if column in below and self._markup.value(cell, "w:tcPr/w:vMerge") == "restart":
                for merge in self._markup.find(below[column], "w:tcPr/w:vMerge"):
                    merge.set(self._markup.name("val"), "restart")
        row.getparent().remove(row)

    def _cells(self, row: Any) -> Iterator[tuple[int, Any]]:
        """Yield a row's cells, each with its first column."""
        column = int(self._markup.value(row, "w:trPr/w:gridBefore") or 0)
        for cell in self._markup.find(row, "w:tc | w:sdt/w:sdtContent/w:tc"):
            yield column, cell
            column += int(self._markup.value(cell, "w:tcPr/w:gridSpan") or 1)

    def _move_into_next(self, paragraph: Any) -> None:
        """Move a paragraph's content to the start of the next one, as deleting the mark between them does."""
        block_tags = map(self._markup.name, ("p", "tbl", "sdt"))
        following = next(paragraph.itersiblings(*block_tags), None)
        if following is not None and following.tag == paragraph.tag:
            start = len(following.findall(self._markup.name("pPr")))
            following[start:start] = self._markup.find(paragraph, "*[not(self::w:pPr)]")

    def _has_no_mark(self, paragraph: Any) -> bool:
        """Tell whether the mark that ends a paragraph is deleted or hidden."""
        looks = self._markup.paragraph_settings(paragraph)
        for settings in paragraph.iterchildren(self._markup.name("pPr")):
            looks = looks | dict(self._markup.own_settings(settings))
        return "del" in looks or "moveFrom" in looks or self._markup.setting(looks, "vanish") not in _OFF

    def _shows_nothing(self, paragraph: Any) -> bool:
        if self._markup.find(paragraph, _SHOWN_CONTENT):
            return False
        bounds = self._markup.find(paragraph, ".//w:fldChar/@w:fldCharType")
        return bounds.count("begin") == bounds.count("end")

    def _state_list_level(self, settings: Any) -> None:
        """Give a paragraph the level that its style has, without which clause 1.1 would be numbered 2."""
        style = self._markup.value(settings, "w:pStyle")
        level = self._markup.style_settings(style).get("ilvl")
        if level is not None and style not in self._styles_of_lists:  # A list that names the style decides.
            numbering = settings.find(self._markup.name("numPr"))
            if numbering is None:
                numbering = etree.SubElement(settings, self._markup.name("numPr"))
            etree.SubElement(numbering, level.tag, level.attrib)

    def _rewrite_run(self, run: Any, line_ends: dict[Any, _LineEnd]) -> None:
        """Hide or mark a run's text. `line_ends` has how each paragraph's text ends so far."""
        paragraph = next(run.iterancestors(self._markup.name("p")), run)
        inherited = self._markup.paragraph_settings(paragraph)
        style = self._markup.value(run, "w:rPr/w:rStyle")
        looks = inherited | self._markup.style_settings(style) | dict(self._markup.own_settings(run))
        if self._markup.setting(looks, "vanish") not in _OFF:
            # A field's bounds stay, because the rest of the field may be shown.
            run[:] = run.findall(self._markup.name("fldChar"))

        line_end = line_ends.setdefault(paragraph, _LineEnd(self._size(inherited)))
        size = self._size(looks)
        mark = self._mark(looks, line_end.size)
        ascii_font = self._markup.setting(looks, "rFonts", "ascii")
        other_font = self._markup.setting(looks, "rFonts", "hAnsi")
        for words in run.iterchildren(*map(self._markup.name, ("t", "tab", "br"))):
            if words.tag != self._markup.name("t"):
                line_end.is_digit = False
                continue
            words.text = reading.in_font(ascii_font, words.text or "")
            words.text = re.sub(r"[\xa1-\xff]", lambda sign: reading.in_font(other_font, sign[0]), words.text)
            if mark:
                words.text = mark.around(words.text)
            else:
                is_resized = not math.isclose(size, line_end.size, rel_tol=reading.SAME_SIZE_WITHIN)
                if is_resized and line_end.is_digit and words.text[:1].isdigit():
                    words.text = f" {words.text}"
                    words.set(_XML_SPACE, "preserve")
                line_end.size = size
            line_end.is_digit = words.text[-1:].isdigit()

    def _mark(self, looks: dict[str, Any], line_size: float) -> reading.TextMark | None:
        alignment = self._markup.setting(looks, "vertAlign")
        shift = _half_points(self._markup.setting(looks, "position"))
        if abs(shift) < _LEAST_SHIFT and self._size(looks) >= line_size:
            shift = 0
        if alignment == "superscript" or shift > 0:
            return reading.RAISED
        if alignment == "subscript" or shift < 0:
            return reading.LOWERED
        return None

    def _size(self, looks: dict[str, Any]) -> float:
        return _half_points(self._markup.setting(looks, "sz")) or _DEFAULT_SIZE
