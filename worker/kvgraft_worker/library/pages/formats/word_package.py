"""Prepares a Word file for anydoc, which would misread a few things in it without saying so.

anydoc keeps hidden text, joins a superscript to its number, and drops non-breaking hyphens, symbols, ruby,
headers and footers. It also misses a list's level in a style. Each of these is rewritten here in a form that
it reads. What else it leaves out is named.
"""

import io
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from lxml import etree

from kvgraft.base import limits
from kvgraft_worker.library.pages.formats import reading

_NOT_CONTENT = ("customXml/", "docProps/")
_WITH_TEXT = ("document", "footnotes", "endnotes")
_OFF = ("0", "false", "off")
_HALF_POINTS_BY_UNIT = {"": 1, "pt": 2, "pc": 24, "pi": 24, "in": 144, "cm": 144 / 2.54, "mm": 14.4 / 2.54}
_DEFAULT_SIZE = 20
_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
# Text of full size that is moved by less than this, in half points, is only being lined up.
_LEAST_SHIFT = 4

_NUMBER_FORMATS = {"bullet", "decimal", "lowerLetter", "upperLetter", "lowerRoman", "upperRoman"}
_PAGE_FIELDS = {"PAGE", "NUMPAGES", "SECTIONPAGES"}
# Word draws these from their instructions, and stores no result.
_DRAWN_FIELDS = {
    "EQ",
    "SYMBOL",
    "MACROBUTTON",
    "GOTOBUTTON",
    "LISTNUM",
    "AUTONUM",
    "AUTONUMLGL",
    "AUTONUMOUT",
}

# Queries are XPath. The namespace of equations differs in strict files, so their elements go by local name.
_TEXT = "*[local-name() = 't']"
_NOT_FALLBACK = "[not(ancestor::*[local-name() = 'Fallback'])]"
_DELETED = f"""
    //w:del[not(parent::*[local-name() = 'ctrlPr'])] | //w:moveFrom | //w:rt
    | //*[*/*[local-name() = 'ctrlPr']/w:del][not(.//{_TEXT}[not(ancestor::w:del)])]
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
_GAPS = {
    reading.PICTURES: "//*[local-name() = 'blip' or local-name() = 'imagedata']",
    "embedded objects are left out": "//w:object | //w:altChunk | //w:subDoc",
    "comments are left out": "//w:commentReference",
    "the check boxes and menus of its form are left out": "//w:ffData[w:checkBox or w:ddList]",
    "its notes have other numbers or signs in Word": """
        //w:footnoteReference[@w:customMarkFollows = '1' or @w:customMarkFollows = 'true']
        | //w:endnoteReference[@w:customMarkFollows = '1' or @w:customMarkFollows = 'true']
        | (//w:footnoteReference)[1][//w:footnotePr[
            w:numFmt/@w:val != 'decimal' or w:numStart/@w:val != 1 or w:numRestart/@w:val != 'continuous']]
        | (//w:endnoteReference)[1][//w:endnotePr[
            w:numFmt/@w:val != 'lowerRoman' or w:numStart/@w:val != 1 or w:numRestart/@w:val != 'continuous']]
    """,
    "WordArt is left out": "//*[local-name() = 'textpath'][@string]",
    reading.NESTED_TABLE: "//w:tc//w:tbl",
    "an equation keeps a sign whose deletion is tracked": "//*[local-name() = 'ctrlPr']/w:del",
    "text that is struck, raised or lowered by its font is plain in an equation": f"""
        //*[local-name() = 'r'][not(self::w:r)][{_TEXT}]/w:rPr
        /*[self::w:strike or self::w:dstrike or self::w:vertAlign]
        [not(@w:val = '0' or @w:val = 'false' or @w:val = 'off' or @w:val = 'baseline')]
    """,
}


@dataclass(frozen=True, slots=True)
class Package:
    """A rewritten file, with what the text that is read from it should hold and will lack."""

    data: bytes
    characters: Counter[str]
    equation_characters: Counter[str]
    gaps: list[str]


def prepare(data: bytes, path: Path) -> Package:
    with zipfile.ZipFile(io.BytesIO(data)) as packed:
        unpacked = sum(part.file_size for part in packed.infolist())
        limits.require_at_most(4 * limits.TEXT_BYTES, unpacked, f"unpacked bytes in {path}")
        parts = {name: packed.read(name) for name in packed.namelist()}
    roots, gaps = _parse(parts)
    by_kind: dict[str, list[Any]] = {}
    for name, root in roots.items():
        if "/glossary/" not in name:  # It has building blocks to insert, and none of the text.
            by_kind.setdefault(etree.QName(root).localname, []).append(root)
    if "document" not in by_kind:
        raise ValueError("it has no document")

    document = by_kind["document"][0]
    reading.require_short_enough(path, document.itertext())
    rewriter = _Rewriter(
        etree.QName(document).namespace, [*by_kind.get("styles", []), *by_kind.get("numbering", [])]
    )
    margins = [*by_kind.get("hdr", []), *by_kind.get("ftr", [])]
    rewriter.append_margins(document, margins)
    with_text = [root for kind in _WITH_TEXT for root in by_kind.get(kind, [])]
    for root in with_text:
        rewriter.rewrite(root)

    rewritten = io.BytesIO()
    with zipfile.ZipFile(rewritten, "w") as packed:
        for name, content in parts.items():
            packed.writestr(name, etree.tostring(roots[name]) if roots.get(name) in with_text else content)
    gaps += rewriter.gaps([*with_text, *margins])
    shown = [document, *rewriter.cited_notes(document, with_text)]

    def count(query: str) -> Counter[str]:
        return Counter("".join(words for part in shown for words in rewriter.find(part, query)))

    return Package(
        rewritten.getvalue(),
        characters=count(f".//w:t{_NOT_FALLBACK}/text()"),
        equation_characters=count(
            f".//*[local-name() = 'oMath']//{_TEXT}[not(self::w:t)]{_NOT_FALLBACK}/text()"
        ),
        gaps=gaps,
    )


def _parse(parts: dict[str, bytes]) -> tuple[dict[str, Any], list[str]]:
    """Parse the parts that are XML, and name each damaged one that the file uses."""
    parser = etree.XMLParser(resolve_entities=False)
    relationships = b"".join(content for name, content in parts.items() if name.endswith(".rels"))
    roots = {}
    gaps = []
    for name, content in parts.items():
        if name.endswith(".xml") and not name.startswith(_NOT_CONTENT):
            try:
                roots[name] = etree.fromstring(content, parser)
            except etree.XMLSyntaxError:
                file_name = re.escape(name.rpartition("/")[2].encode())
                if re.search(rb"""["'/]%s["']""" % file_name, relationships):
                    gaps.append(f"its part {name!r:.100} is damaged")
    return roots, gaps


def _half_points(measure: str) -> float:
    """Convert a measure such as `8` or `4pt`. Anything else is 0."""
    found = re.fullmatch(r"([-+]?\d+(?:\.\d+)?)([a-z]*)", measure)
    return float(found[1]) * _HALF_POINTS_BY_UNIT.get(found[2], 0) if found else 0


@dataclass(slots=True)
class _LineEnd:
    """The size of a paragraph's latest unshifted text, and whether its last character is such a digit."""

    size: float
    is_digit: bool = False


class _Rewriter:
    """Rewrites a file's parts.

    It holds the file's styles and lists, its namespace, which differs in strict files, and whether it has
    removed text with a hidden row.
    """

    def __init__(self, namespace: str, definitions: list[Any]) -> None:
        self._w = f"{{{namespace}}}"
        self._names = {"w": namespace}
        self._definitions = definitions
        self._styles = {style.get(f"{self._w}styleId"): style for style in self._defined("w:style")}
        self._styles_of_lists = set(self._defined("//w:lvl/w:pStyle/@w:val"))
        self._default_style = next(
            iter(self._defined("w:style[@w:type = 'paragraph'][@w:default = 1]/@w:styleId")), None
        )
        self._defaults = {
            name: setting
            for defaults in self._defined("w:docDefaults/w:rPrDefault")
            for name, setting in self._own(defaults)
        }
        self._inherited: dict[str | None, dict[str, Any]] = {None: {}}
        self._has_hidden_row_text = False

    def find(self, element: Any, query: str, **variables: str) -> list[Any]:
        found: list[Any] = element.xpath(query, namespaces=self._names, **variables)
        return found

    def _defined(self, query: str, **variables: str) -> list[Any]:
        return [found for part in self._definitions for found in self.find(part, query, **variables)]

    def cited_notes(self, document: Any, parts: list[Any]) -> Iterator[Any]:
        for kind in ("footnote", "endnote"):
            cited = set(self.find(document, f"//w:{kind}Reference/@w:id"))
            for part in parts:
                yield from (
                    note for note in self.find(part, f"w:{kind}") if note.get(f"{self._w}id") in cited
                )

    def gaps(self, parts: list[Any]) -> list[str]:
        """Name what the rewritten parts have that anydoc leaves out or may get wrong."""
        gaps = [gap for gap, query in _GAPS.items() if any(self.find(part, query) for part in parts)]
        if self._has_hidden_row_text:
            gaps.append("a table's row that is marked as hidden is left out")
        if drawn := {name for part in parts for _, name in self._fields(part)} & _DRAWN_FIELDS:
            gaps.append(f"fields that Word draws itself are left out ({', '.join(sorted(drawn))})")
        table_styles = {name for part in parts for name in self.find(part, "//w:tblStyle/@w:val")}
        if any("partly_hidden" in self._of_style(name) for name in table_styles):
            gaps.append("text that a table's style hides in some rows or columns is kept")
        gaps += dict.fromkeys(gap for part in parts for gap in self._numbering_gaps(part))
        return gaps

    def _fields(self, part: Any) -> Iterator[tuple[Any, str]]:
        """Yield the element that starts each field, and the field's name, such as `PAGE`."""
        instructions = {field: field.get(f"{self._w}instr", "") for field in part.iter(f"{self._w}fldSimple")}
        start = None
        for element in part.iter(f"{self._w}fldChar", f"{self._w}instrText"):
            if element.get(f"{self._w}fldCharType") == "begin":
                start = element.getparent()
                instructions[start] = ""
            elif start is not None:
                instructions[start] += element.text or ""
        for field, instruction in instructions.items():
            if name := re.search(r"\w+|\S", instruction):
                yield field, name[0].upper()

    def _outside_fields(self, part: Any) -> str:
        outside = ""
        depth = 0
        for element in part.iter("{*}fldChar", "{*}t"):
            if bound := element.get(f"{self._w}fldCharType"):
                depth += {"begin": 1, "end": -1}.get(bound, 0)
            elif depth <= 0 and next(element.iterancestors(f"{self._w}fldSimple"), None) is None:
                outside += element.text or ""
        return outside

    def _numbering_gaps(self, part: Any) -> Iterator[str]:
        """Name the numbers that anydoc writes in digits instead, or counts otherwise than Word does."""
        levels_of = cache(self._levels)
        last_depths: dict[str, int] = {}
        last_instances: dict[str, str] = {}
        unused_restarts = set(self._defined("w:num[w:lvlOverride/w:startOverride]/@w:numId"))
        for paragraph in part.iter(f"{self._w}p"):
            style = self._value(paragraph, "w:pPr/w:pStyle")
            settings = self._of_style(style) | dict(self._own(paragraph))
            if "numId" not in settings:
                continue
            instance = self._setting(settings, "numId")
            list_id, levels = levels_of(instance)
            by_style = (
                depth for depth, level in levels.items() if style and self._value(level, "w:pStyle") == style
            )
            depth = self._value(paragraph, "w:pPr/w:numPr/w:ilvl") or next(by_style, "0")
            if depth not in levels or not depth.isdecimal():
                continue
            number_format = self._value(levels[depth], ".//w:numFmt") or "decimal"
            label = self._value(levels[depth], "w:lvlText") or ""
            if number_format == "none":
                if re.search(r"[^\W\d]", label):
                    yield "a list's labels are left out"
            elif number_format not in _NUMBER_FORMATS:
                yield f"numbers in the format {number_format:.40} are written as 1, 2, 3"
            if number_format not in ("bullet", "none"):
                if not label:
                    yield "a list that shows no numbers is numbered"
                if int(depth) > last_depths.get(list_id, -1) + 1:
                    yield "a list skips a level, so its numbers may differ from Word's"
                # Word counts on through all instances of a list, and anydoc counts each one apart.
                if last_instances.get(list_id, instance) != instance and instance not in unused_restarts:
                    yield "a list continues another, so its numbers may differ from Word's"
                last_instances[list_id] = instance
                unused_restarts.discard(instance)
            last_depths[list_id] = int(depth)

    def _levels(self, instance: str) -> tuple[str, dict[str, Any]]:
        """Return the list that a numbering instance counts in, and its levels by their depth."""
        list_id = "".join(self._defined("w:num[@w:numId = $id]/w:abstractNumId/@w:val", id=instance))
        own = "w:abstractNum[@w:abstractNumId = $id]"
        linked = f"w:abstractNum[w:styleLink/@w:val = ../{own}/w:numStyleLink/@w:val]"
        levels = self._defined(f"{own}/w:lvl | {linked}/w:lvl", id=list_id)
        levels += self._defined("w:num[@w:numId = $id]/w:lvlOverride/w:lvl", id=instance)
        return list_id, {level.get(f"{self._w}ilvl"): level for level in levels}

    def append_margins(self, document: Any, margins: list[Any]) -> None:
        """Move each different header and footer to the end of the body, unless it is only a page number."""
        by_text = {
            "".join(self.find(margin, f"//{_TEXT}/text()")): margin
            for margin in margins
            if not self._is_page_number(margin)
        }
        kept = [margin for words, margin in by_text.items() if words.strip()]
        if kept:
            body = document.find(f"{self._w}body")
            heading = '<pPr><outlineLvl w:val="0"/></pPr><r><t>Headers and footers</t></r>'
            body.append(
                etree.fromstring('<p xmlns="{w}" xmlns:w="{w}">{}</p>'.format(heading, **self._names))
            )
            body.extend([block for margin in kept for block in margin])

    def _is_page_number(self, margin: Any) -> bool:
        names = {name for _, name in self._fields(margin)}
        outside = self._outside_fields(margin)
        return "PAGE" in names and names <= _PAGE_FIELDS and not any(map(str.isalnum, outside))

    def rewrite(self, root: Any) -> None:
        without_mark = [each for each in root.iter(f"{self._w}p") if self._has_no_mark(each)]
        joined_to_next = self.find(root, "//w:p[w:pPr/w:rPr[w:del or w:moveFrom]]")
        for row in self.find(root, "//w:tr[w:trPr/w:del]"):
            self._remove_row(row)
        for element in self.find(root, f"{_DELETED} | {_HIDDEN_SHAPES}"):
            element.getparent().remove(element)
        for cell in self.find(
            root, "//w:tc[w:tcPr/w:cellDel]"
        ):  # It keeps its place, for the cells after it.
            cell[:] = [cell.find(f"{self._w}tcPr"), etree.Element(f"{self._w}p")]
        for insertion in self.find(root, _INSERTED_IN_RUN):
            insertion.getparent().extend(list(insertion))
            insertion.getparent().remove(insertion)
        for tag, words in (("noBreakHyphen", "-"), ("sym", reading.UNKNOWN), ("ruby", None)):
            for element in list(root.iter(f"{self._w}{tag}")):
                shown = words or "".join(self.find(element, ".//w:t/text()"))
                element.clear()
                element.tag = f"{self._w}t"
                element.text = shown
        line_ends: dict[Any, _LineEnd] = {}
        for run in list(root.iter("{*}r")):
            self._rewrite_run(run, line_ends)
        for row in self.find(root, _HIDDEN_ROWS):
            # The standard hides only the row's end mark, so a program may show text that is not hidden too.
            if self.find(row, ".//w:t[normalize-space()]"):
                self._has_hidden_row_text = True
            self._remove_row(row)
        for field, name in list(self._fields(root)):
            if name in _DRAWN_FIELDS:  # Without a sign in its place, the digits on its two sides would join.
                sign = etree.Element(f"{self._w}r")
                etree.SubElement(sign, f"{self._w}t").text = reading.UNKNOWN
                field.addprevious(sign)
        for paragraph in joined_to_next:
            self._move_into_next(paragraph)
        for paragraph in without_mark:
            if self._shows_nothing(paragraph):  # It would take a number in its list.
                paragraph.getparent().remove(paragraph)
        for settings in self.find(root, "//w:p/w:pPr[not(w:numPr/w:ilvl)]"):
            self._state_list_level(settings)

    def _remove_row(self, row: Any) -> None:
        """Remove a row. A merged cell that starts in it then starts in the next, and joins no other."""
        following = next(row.itersiblings(row.tag), None)
        below = {} if following is None else dict(self._cells(following))
        for column, cell in self._cells(row):
            if column in below and self._value(cell, "w:tcPr/w:vMerge") == "restart":
                for merge in self.find(below[column], "w:tcPr/w:vMerge"):
                    merge.set(f"{self._w}val", "restart")
        row.getparent().remove(row)

    def _cells(self, row: Any) -> Iterator[tuple[int, Any]]:
        """Yield a row's cells, each with its first column."""
        column = int(self._value(row, "w:trPr/w:gridBefore") or 0)
        for cell in self.find(row, "w:tc | w:sdt/w:sdtContent/w:tc"):
            yield column, cell
            column += int(self._value(cell, "w:tcPr/w:gridSpan") or 1)

    def _move_into_next(self, paragraph: Any) -> None:
        """Move a paragraph's content to the start of the next one, as deleting the mark between them does."""
        following = next(paragraph.itersiblings(f"{self._w}p", f"{self._w}tbl", f"{self._w}sdt"), None)
        if following is not None and following.tag == paragraph.tag:
            start = len(following.findall(f"{self._w}pPr"))
            following[start:start] = self.find(paragraph, "*[not(self::w:pPr)]")

    def _has_no_mark(self, paragraph: Any) -> bool:
        """Tell whether the mark that ends a paragraph is deleted or hidden."""
        looks = self._of_paragraph(paragraph)
        for settings in paragraph.iterchildren(f"{self._w}pPr"):
            looks = looks | dict(self._own(settings))
        return "del" in looks or "moveFrom" in looks or self._setting(looks, "vanish") not in _OFF

    def _shows_nothing(self, paragraph: Any) -> bool:
        bounds = self.find(paragraph, ".//w:fldChar/@w:fldCharType")
        return not self.find(paragraph, _SHOWN_CONTENT) and bounds.count("begin") == bounds.count("end")

    def _state_list_level(self, settings: Any) -> None:
        """Give a paragraph the level that its style has, without which clause 1.1 would be numbered 2."""
        style = self._value(settings, "w:pStyle")
        level = self._of_style(style).get("ilvl")
        if level is not None and style not in self._styles_of_lists:  # A list that names the style decides.
            numbering = settings.find(f"{self._w}numPr")
            if numbering is None:
                numbering = etree.SubElement(settings, f"{self._w}numPr")
            etree.SubElement(numbering, level.tag, level.attrib)

    def _rewrite_run(self, run: Any, line_ends: dict[Any, _LineEnd]) -> None:
        """Hide or mark a run's text. `line_ends` has how each paragraph's text ends so far."""
        paragraph = next(run.iterancestors(f"{self._w}p"), run)
        inherited = self._of_paragraph(paragraph)
        looks = inherited | self._of_style(self._value(run, "w:rPr/w:rStyle")) | dict(self._own(run))
        if self._setting(looks, "vanish") not in _OFF:
            # A field's bounds stay, because the rest of the field may be shown.
            run[:] = run.findall(f"{self._w}fldChar")

        line_end = line_ends.setdefault(paragraph, _LineEnd(self._size(inherited)))
        size = self._size(looks)
        mark = self._mark(looks, line_end.size)
        ascii_font = self._setting(looks, "rFonts", "ascii")
        other_font = self._setting(looks, "rFonts", "hAnsi")
        for words in run.iterchildren(f"{self._w}t", f"{self._w}tab", f"{self._w}br"):
            if words.tag != f"{self._w}t":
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
        alignment = self._setting(looks, "vertAlign")
        shift = _half_points(self._setting(looks, "position"))
        if abs(shift) < _LEAST_SHIFT and self._size(looks) >= line_size:
            shift = 0
        if alignment == "superscript" or shift > 0:
            return reading.RAISED
        if alignment == "subscript" or shift < 0:
            return reading.LOWERED
        return None

    def _size(self, looks: dict[str, Any]) -> float:
        return _half_points(self._setting(looks, "sz")) or _DEFAULT_SIZE

    def _setting(self, looks: dict[str, Any], name: str, attribute: str = "val") -> str:
        return str(looks[name].get(f"{self._w}{attribute}", "on")) if name in looks else "off"

    def _of_paragraph(self, paragraph: Any) -> dict[str, Any]:
        """Return the settings that text has from the file's defaults, its table and its paragraph's style."""
        table = next(paragraph.iterancestors(f"{self._w}tbl"), None)
        table_style = None if table is None else self._value(table, "w:tblPr/w:tblStyle")
        style = self._value(paragraph, "w:pPr/w:pStyle") or self._default_style
        return self._defaults | self._of_style(table_style) | self._of_style(style)

    def _value(self, element: Any, path: str) -> str | None:
        found = element.find(path, self._names)
        return None if found is None else str(found.get(f"{self._w}val"))

    def _own(self, element: Any) -> Iterator[tuple[str, Any]]:
        """Yield the settings of text and of numbering that an element makes itself, by name."""
        for path in ("w:rPr/w:*", "w:pPr/w:numPr/w:*"):
            for setting in element.iterfind(path, self._names):
                yield setting.tag.removeprefix(self._w), setting

    def _of_style(self, name: str | None) -> dict[str, Any]:
        if name not in self._inherited:
            self._inherited[name] = {}  # Styles may be based on each other in a circle.
            if (style := self._styles.get(name)) is not None:
                settings = self._of_style(self._value(style, "w:basedOn")) | dict(self._own(style))
                if self.find(style, "w:tblStylePr/w:rPr/w:vanish"):
                    settings["partly_hidden"] = style
                self._inherited[name] = settings
        return self._inherited[name]
