"""Names what the text that is read from a Word file will lack, or may have wrong."""

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from kvgraft_worker.library.pages.formats import reading
from kvgraft_worker.library.pages.formats.word_markup import DRAWN_FIELDS, TEXT, WordMarkup

_NUMBER_FORMATS = {"bullet", "decimal", "lowerLetter", "upperLetter", "lowerRoman", "upperRoman"}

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
        //*[local-name() = 'r'][not(self::w:r)][{TEXT}]/w:rPr
        /*[self::w:strike or self::w:dstrike or self::w:vertAlign]
        [not(@w:val = '0' or @w:val = 'false' or @w:val = 'off' or @w:val = 'baseline')]
    """,
}


def name_gaps(markup: WordMarkup, parts: list[Any], *, has_removed_hidden_row_text: bool) -> list[str]:
    """Name what the rewritten parts have that anydoc leaves out or may get wrong."""
    gaps = [gap for gap, query in _GAPS.items() if any(markup.find(part, query) for part in parts)]
    if has_removed_hidden_row_text:
        gaps.append("a table's row that is marked as hidden is left out")
    if drawn := {name for part in parts for _, name in markup.fields(part)} & DRAWN_FIELDS:
        gaps.append(f"fields that Word draws itself are left out ({', '.join(sorted(drawn))})")
    table_styles = {name for part in parts for name in markup.find(part, "//w:tblStyle/@w:val")}
    if any("partly_hidden" in markup.style_settings(name) for name in table_styles):
        gaps.append("text that a table's style hides in some rows or columns is kept")
    gaps += dict.fromkeys(gap for part in parts for gap in _numbering_gaps(markup, part))
    return gaps


def _numbering_gaps(markup: WordMarkup, part: Any) -> Iterator[str]:
    """Name the numbers that anydoc writes in digits instead, or counts otherwise than Word does."""
    levels_of = cache(partial(_levels, markup))
    last_depths: dict[str, int] = {}
    last_instances: dict[str, str] = {}
    unused_restarts = set(markup.defined("w:num[w:lvlOverride/w:startOverride]/@w:numId"))
    for paragraph in part.iter(markup.name("p")):
        style = markup.value(paragraph, "w:pPr/w:pStyle")
        settings = markup.style_settings(style) | dict(markup.own_settings(paragraph))
        if "numId" not in settings:
            continue
        instance = markup.setting(settings, "numId")
        list_id, levels = levels_of(instance)
        by_style = (
            depth for depth, level in levels.items() if style and markup.value(level, "w:pStyle") == style
        )
        depth = markup.value(paragraph, "w:pPr/w:numPr/w:ilvl") or next(by_style, "0")
        if depth not in levels or not depth.isdecimal():
            continue
        number_format = markup.value(levels[depth], ".//w:numFmt") or "decimal"
        label = markup.value(levels[depth], "w:lvlText") or ""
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


def _levels(markup: WordMarkup, instance: str) -> tuple[str, dict[str, Any]]:
    """Return the list that a numbering instance counts in, and its levels by their depth."""
    list_id = "".join(markup.defined("w:num[@w:numId = $id]/w:abstractNumId/@w:val", id=instance))
    own = "w:abstractNum[@w:abstractNumId = $id]"
    linked = f"w:abstractNum[w:styleLink/@w:val = ../{own}/w:numStyleLink/@w:val]"
    levels = markup.defined(f"{own}/w:lvl | {linked}/w:lvl", id=list_id)
    levels += markup.defined("w:num[@w:numId = $id]/w:lvlOverride/w:lvl", id=instance)
    return list_id, {level.get(markup.name("ilvl")): level for level in levels}
