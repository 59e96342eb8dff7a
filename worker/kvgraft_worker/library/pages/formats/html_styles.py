"""Applies a page's own CSS: removes what it hides, and marks what it raises, lowers or strikes."""

import math
import re
from dataclasses import dataclass

from tinycss2.color3 import parse_color
from turbohtml import Document, Element, Text
from turbohtml.cssom import computed_style

from kvgraft_worker.library.pages.formats import css, html_tables, reading

# The classes that `apply` gives to elements.
RAISED = "kvgraft-raised"
LOWERED = "kvgraft-lowered"
STRUCK = "kvgraft-struck"
LETTERED = "kvgraft-lettered"
_EDGE = "kvgraft-edge"

_PROPERTIES = (
    *("display", "visibility", "opacity", "font-size", "list-style-type", "vertical-align", "position"),
    *("top", "bottom", "left", "float", "width", "height", "max-height", "overflow-y", "text-indent"),
    *("margin-left", "margin-right", "padding-left", "padding-right", "color", "background-color"),
    *(css.DECORATION, css.VARIANT_POSITION, css.CONTENT_VISIBILITY, css.FONT_FAMILY),
)
# The cascade has none of a browser's own rules, so to it these are inline.
_BLOCKS = """
    body, div, p, h1, h2, h3, h4, h5, h6, ul, ol, li, dl, dt, dd, pre, blockquote, figure, form, main,
    section, article, aside, header, footer, table, caption, thead, tbody, tfoot, tr, th, td
"""
_LENGTH = re.compile(r"(?<![\w.-])([-+]?(?:\d+\.?\d*|\.\d+))(px|pt|r?em|ex|%|(?=/|$))")
_NUMBER = re.compile(r"[-−+$€£¥(]?\d")
_MARKED_END = re.compile(rf"\d[{''.join(mark.closing for mark in reading.MARKS)}]+\Z")
_MARKED_START = re.compile(rf"[{''.join(mark.opening for mark in reading.MARKS)}]\d")
_ADDED_TEXT = re.compile(r"""counters?\(|attr\(|"[^"\\]*[-−+$€£¥%\w][^"]*\"""")
_CLIPPING = re.compile(
    r"clip: rect\([01](px)?([, ]+[01](px)?){3}\)|clip-path: inset\((50|100)%\)|transform: scale[xy]?\(0\)"
)
_MARKING = re.compile(r"text-decoration(-line)?: .*line-through.*|vertical-align: (super|sub)")
_TAKEN_FROM_VARIABLE = re.compile(r"(display|visibility|vertical-align): .*var\(.*")
_OWN_NUMBERS = f"""
    small, big, font[size], sup, sub, s, del, strike, :is(sup, sub) a[href], .{RAISED}, .{LOWERED}, .{STRUCK}
"""
_ROWS = "[role=row i]"
_CONDITIONAL = "its CSS hides or marks some text by conditions, such as the screen's width"
_MAYBE_UNSEEN = "text that its colour or clipping may hide is read too"

# In pixels.
_DEFAULT_SIZE = 16.0
_OFF_SCREEN = -999
_SMALLER_SIZES = {"small": 13.0, "x-small": 10.0, "xx-small": 9.0}
_LARGER_SIZES = {"large": 18.0, "x-large": 24.0, "xx-large": 32.0, "xxx-large": 48.0}
# In ems.
_SMALLER = 0.83
_LEAST_FULL_SIZE_SHIFT = 0.2


@dataclass(frozen=True, slots=True)
class _Looks:
    """An element's computed style, with its own font's size and its parent's in pixels."""

    style: dict[str, str]
    size: float
    parent_size: float

    def pixels(self, name: str) -> float | None:
        return _pixels(self.style[name], self.size)

    @property
    def has_no_box(self) -> bool:
        return self.style["display"] == "none" or self.style[css.CONTENT_VISIBILITY] == "hidden"


def apply(page: Document) -> list[str]:
    """Apply the styles, and return a phrase for each way in which a browser may show other text."""
    has_linked_sheet = page.select_one("link[rel~=stylesheet i]:not([media=print i])") or any(
        "@import" in sheet.text for sheet in page.select("style")
    )
    rules = css.rewrite(page)
    # All styles are computed before the first change, which would alter what the selectors match.
    looks_by_element = _all_looks(page)
    gaps = [gap for rule in rules if (gap := _rule_gap(page, rule, looks_by_element))]
    if _has_clipped_text(page) or any(_blends_in(element, looks_by_element) for element in looks_by_element):
        gaps.append(_MAYBE_UNSEEN)
    if _loses_columns(looks_by_element):
        gaps.append(
            "a table that is laid out with CSS has empty cells, so a value may seem to be in another column"
        )
    if has_linked_sheet:
        gaps.append("linked style sheets are not read, so what they hide or raise is plain text")
    page.remove("style")

    hidden = {element for element, looks in looks_by_element.items() if looks.has_no_box}
    collapsed = {each for each, looks in looks_by_element.items() if looks.style["visibility"] == "collapse"}
    for table in page.select("table"):
        html_tables.note_collapsed_columns(table, collapsed)
        is_shown = not any(each in hidden for each in (table, *table.ancestors))
        if is_shown and not html_tables.hide_parts(table, hidden):
            gaps.append("a table has hidden rows or cells, so a value may seem to be in another column")

    unseen = ""
    for element, looks in looks_by_element.items():
        if element in hidden:
            element.extract()
        elif element.closest("html"):
            unseen += _hide(element, looks)
            _mark(element, looks)
            _part(element, looks)
    if unseen.strip():  # An animation or a script often brings it in.
        gaps.append("text that is transparent, of no size or off the screen is left out")
    return list(dict.fromkeys(gaps))


def _all_looks(page: Document) -> dict[Element, _Looks]:
    found: dict[Element, _Looks] = {}
    for element in page.select("body, body *"):
        computed = computed_style(element)
        style = {name: computed[name].lower() for name in _PROPERTIES}
        parent = found.get(element.parent) if isinstance(element.parent, Element) else None
        parent_size = parent.size if parent else _DEFAULT_SIZE
        stated = style["font-size"]
        is_inherited = parent is not None and stated == parent.style["font-size"]
        size = parent_size if is_inherited else _pixels(stated, parent_size)
        if stated == "smaller" or (
            is_inherited and element.matches("small, font[size^='-'], font[size='1']")
        ):
            size = parent_size * _SMALLER
        elif stated == "larger" and not is_inherited:
            size = parent_size / _SMALLER
        elif size is None:
            size = (_SMALLER_SIZES | _LARGER_SIZES).get(stated, _DEFAULT_SIZE)
        found[element] = _Looks(style, size, parent_size)
    return found


def _pixels(value: str, em: float) -> float | None:
    length = _LENGTH.search(value)
    if not length:
        return None
    units = {"pt": 4 / 3, "rem": _DEFAULT_SIZE, "em": em, "ex": em / 2, "%": em / 100}
    return float(length[1]) * units.get(length[2], 1)


def _rule_gap(page: Document, rule: css.CssRule, looks_by_element: dict[Element, _Looks]) -> str | None:
    """Name what a rule does to the text, if `apply` does not do it too."""
    if rule.styles_added_text:
        adds_text = rule.name == "content" and _ADDED_TEXT.search(rule.value)
        return "text that its CSS adds is left out" if adds_text and rule.elements(page) else None

    def styled_texts() -> list[_Looks]:
        selected = (element for element in rule.elements(page) if element.text.strip())
        return [looks_by_element[element] for element in selected if element in looks_by_element]

    declaration = f"{rule.name}: {rule.value}".lower()
    if _CLIPPING.fullmatch(declaration):
        return _MAYBE_UNSEEN if styled_texts() else None
    if _TAKEN_FROM_VARIABLE.fullmatch(declaration) or (
        _MARKING.fullmatch(declaration) and not rule.always_applies
    ):
        return _CONDITIONAL if styled_texts() else None
    # The order among layers is not followed, so their rules are checked like conditional ones.
    if rule.conditions and rule.name in ("display", "visibility", "opacity", "font-size"):
        hides = _hides(rule.value.lower())
        if any(hides != _hides(looks.style[rule.name]) for looks in styled_texts()):
            return _CONDITIONAL
    return None


def _has_clipped_text(page: Document) -> bool:
    return any(
        _CLIPPING.fullmatch(f"{rule.name}: {rule.value}".lower()) and element.text.strip()
        for element in page.select("[style*=clip], [style*=scale]")
        for rule in css.inline_rules(element.attr("style") or "")
    )


def _blends_in(element: Element, looks_by_element: dict[Element, _Looks]) -> bool:
    """Tell whether an element's own text is transparent, or has the colour of its background."""
    colour = parse_color(looks_by_element[element].style["color"])
    has_text = any(isinstance(node, Text) and node.data.strip() for node in element.children)
    if not isinstance(colour, tuple) or not has_text:
        return False
    backgrounds = (
        looks_by_element[each].style["background-color"]
        if each.attr("bgcolor") is None
        else each.attr("bgcolor")
        for each in (element, *element.ancestors)
        if isinstance(each, Element) and each in looks_by_element
    )
    background = next((each for each in backgrounds if each not in ("transparent", "none")), "white")
    return colour[-1] == 0 or bool(colour == parse_color(background))


def _loses_columns(looks_by_element: dict[Element, _Looks]) -> bool:
    """Tell whether boxes that are laid out as a table have an empty cell before one with text."""
    rows_by_table: dict[tuple[object, int], list[list[bool]]] = {}
    for element, looks in looks_by_element.items():
        display = looks.style["display"]
        if element.tag == "tr" or not (
            display.endswith(("flex", "grid", "table-row")) or element.matches(_ROWS)
        ):
            continue
        cells = [child for child in element.children if isinstance(child, Element)]
        filled = [bool(cell.text.strip()) for cell in cells]
        if display.endswith("grid") and False in filled[1:-1] and filled.count(True) > 2:
            return True
        rows_by_table.setdefault((element.parent, len(cells)), []).append(filled)
    return any(map(_has_hole, rows_by_table.values()))


def _has_hole(rows: list[list[bool]]) -> bool:
    used_columns = {column for row in rows for column, is_filled in enumerate(row) if is_filled}
    return any(not row[column] and any(row[column:]) for row in rows for column in used_columns)


def _hides(value: str) -> bool:
    return value in ("none", "hidden", "collapse") or _pixels(value, 1) == 0


def _hide(element: Element, looks: _Looks) -> str:
    """Remove an element's text if it is not seen. Return what was there but out of sight."""
    style = looks.style
    is_placed = style["position"] != "static"
    offsets = ("text-indent", "left", "top") if is_placed else ("text-indent",)
    is_off_screen = any((looks.pixels(name) or 0) <= _OFF_SCREEN for name in offsets)
    has_no_height = 0 in (looks.pixels("height"), looks.pixels("max-height"))
    is_clipped = has_no_height and style["overflow-y"] in ("hidden", "clip")
    is_wholly_unseen = looks.pixels("opacity") == 0 or is_off_screen or is_clipped

    unseen = ""
    font = style[css.FONT_FAMILY].partition(",")[0].strip("'\" ")
    nodes = element.descendants if is_wholly_unseen else element.children
    for words in [node for node in nodes if isinstance(node, Text)]:
        if is_wholly_unseen or looks.size == 0:
            unseen += words.data
            words.data = " "
        elif _hides(style["visibility"]):
            words.data = " "
        else:
            words.data = reading.in_font(font, words.data)
    return unseen


def _mark(element: Element, looks: _Looks) -> None:
    if "line-through" in looks.style[css.DECORATION]:
        element.add_class(STRUCK)
    if element.tag == "li":
        _mark_item(element, looks)
    shift = _script_shift(looks)
    if not shift or not looks.style["display"].startswith("inline"):
        return
    if not element.matches(f"sup, sub, sup > *, sub > *, {_BLOCKS}") and not element.select_one(
        f"sup, sub, {_BLOCKS}"
    ):
        element.add_class(RAISED if shift > 0 else LOWERED)


def _mark_item(item: Element, looks: _Looks) -> None:
    """Note a list item whose label is not the one that Markdown gives it."""
    kinds = set(looks.style["list-style-type"].split()) - {"inside", "outside"}
    numbered_list = item.parent if isinstance(item.parent, Element) and item.parent.tag == "ol" else None
    if "none" in kinds:
        if numbered_list is not None:
            numbered_list.tag = "ul"
    elif kinds - ({"disc", "circle", "square"} if numbered_list is None else {"decimal"}):
        item.add_class(LETTERED)


def _script_shift(looks: _Looks) -> float:
    """Return a number above 0 for a superscript, one below 0 for a subscript, and otherwise 0."""
    alignment = looks.style["vertical-align"]
    for keyword in (alignment, looks.style[css.VARIANT_POSITION]):
        if keyword in ("super", "sub"):
            return 1 if keyword == "super" else -1
        if feature := re.search(r'"(sups|subs)"(?! (0|off))', keyword):
            return 1 if feature[1] == "sups" else -1
    is_smaller = looks.size < looks.parent_size
    if alignment in ("top", "text-top") and is_smaller:
        return 1
    shift = looks.pixels("vertical-align") or 0
    if looks.style["position"] == "relative":
        shift += -(looks.pixels("top") or 0) or looks.pixels("bottom") or 0
    return shift if is_smaller or abs(shift) >= _LEAST_FULL_SIZE_SHIFT * looks.size else 0


def _part(element: Element, looks: _Looks) -> None:
    """Put spaces around a box, and note the edges of what may be either a box or a part of a word."""
    if element.tag == "body":
        return
    style = looks.style
    if style["display"].endswith(("flex", "grid")) or element.matches(_ROWS):
        for item in [child for child in element.children if isinstance(child, Element)]:
            set_apart(item)
    is_floated = style["float"] != "none"
    is_drop_cap = is_floated and len(element.text.strip()) == 1
    if (
        style["display"] not in ("inline", "inline-block", "contents")
        or style["position"] in ("absolute", "fixed")
        or (is_floated and not is_drop_cap)
    ):
        set_apart(element)
    elif (
        is_floated
        or style["display"] == "inline-block"
        or style["vertical-align"] != "baseline"
        or _stands_out(element, looks)
        or any(
            map(looks.pixels, ("left", "top", "margin-left", "margin-right", "padding-left", "padding-right"))
        )
    ):
        element.insert_before(Element(_EDGE))
        element.insert_after(Element(_EDGE))


def _stands_out(element: Element, looks: _Looks) -> bool:
    """Tell whether digits in an element are another number than those beside it."""
    is_resized = not math.isclose(looks.size, looks.parent_size, rel_tol=reading.SAME_SIZE_WITHIN)
    return (is_resized or element.matches(_OWN_NUMBERS)) and bool(element.text)


def set_apart(element: Element) -> None:
    element.insert_before(Text(" "))
    element.insert_after(Text(" "))


def part_numbers(page: Document) -> None:
    """Part two numbers that meet at an edge that `apply` noted: by a space, or by a mark for each."""
    before = ""
    is_at_edge = False
    for node in list(page.descendants):
        if isinstance(node, Element) and node.tag == _EDGE:
            is_at_edge = True
            node.extract()
        elif isinstance(node, Text) and node.data:
            if is_at_edge and before[-1:].isdigit() and _NUMBER.match(node.data):
                node.data = f" {node.data}"
            elif is_at_edge and _MARKED_START.match(node.data) and _MARKED_END.search(before):
                node.data = reading.APART + node.data
            before = node.data
            is_at_edge = False
