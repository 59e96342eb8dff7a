"""Reads HTML with turbohtml, which decodes, parses and styles a page by the browsers' standards.

Only the file itself is read. No script runs, and no style sheet or picture is fetched.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import turbohtml
from turbohtml import Document, Element, Markdown, Text

from kvgraft.base import text
from kvgraft_worker.library.pages.formats import html_styles, html_tables, reading
from kvgraft_worker.library.pages.formats.reading import ExtractedText

_XML_ENCODING = re.compile(rb"""<\?xml[^>]{,200}?encoding=["']([\w.:-]+)""")
_XML_SYNTAX = re.compile(
    rb"""(?sx) <!--.*?-->
    | <(?!br\b)(?P<empty>\w++)(?P<attributes>[^<>]*)/>
    | (?P<raw><(?P<tag>script|style)\b.*?</(?P=tag)>)
    | <!\[CDATA\[(?P<literal>.*?)\]\]>"""
)
_BLOCKS = re.compile(r"(?s)```.*?```|\S.*?(?=\n\n|\Z)")
_HEADING = re.compile(r"#{1,6} .+")

# Permalinks are seen, but say nothing. KaTeX draws each equation again beside its MathML.
_LEFT_OUT = """
    title, template, datalist, rp, dialog:not([open]), svg desc, svg metadata,
    [popover]:not(dialog[open]), input[type=hidden i], input[type=password i], a.headerlink, .katex-html
"""
_OTHERWISE_NUMBERED = f"""
    .{html_styles.LETTERED}, ol[reversed], ol[start^='-'], :is(ol, ol > li)[type]:not([type='1'])
"""
_HEADINGS = "h1, h2, h3, h4, h5, h6"
_PROGRAMS = "script:is(:not([type]), [type=''], [type=module i], [type*=script i])"
# The elements that the common frameworks draw a page in.
_MOUNT_POINTS = {"app", "root", "__next", "__nuxt"}
_EMBEDDED = "iframe, frame, object, embed, canvas, video, audio"
# Browsers set these apart from their neighbours, and turbohtml's Markdown does not.
_BOXES = "button, center, dialog, fieldset, img, input, legend, select, svg text, textarea"
# Where Markdown cannot express these, as when two touch, turbohtml would write their tags.
_TYPEFACES = "b, code, em, i, kbd, samp, strong"
_MARKED = {
    reading.RAISED: f"sup, [baseline-shift=super], .{html_styles.RAISED}",
    reading.LOWERED: f"sub, [baseline-shift=sub], .{html_styles.LOWERED}",
}
_STRUCK = f"s, del, strike, .{html_styles.STRUCK}"


_PLAIN = Markdown(
    inline=Markdown.Inline(strong="", emphasis=""),
    links=Markdown.Links(ignore=True),
    images=Markdown.Images(mode="alt"),
    escaping=Markdown.Escaping("none", asterisks=False, underscores=False),
    converters={"table": html_tables.text},
)


def count_pages(data: bytes) -> int:
    return len(data) // reading.MARKUP_PER_PAGE


def read(data: bytes, path: Path, encoding: str | None) -> ExtractedText:
    """Read a page into a section for each heading. `encoding` overrides the page's own label."""
    page = _parse(data, path, encoding)
    page.strip_tags("template[shadowrootmode]")
    for equation in page.select("script[type^='math/tex' i]"):
        equation.replace_with(Text(f"${equation.text.strip()}$"))
    programs = [script.text for script in page.select(_PROGRAMS)]
    page.remove("script")
    is_filled_by_script = bool(programs) and _awaits_script(page, "\n".join(programs))
    page.remove(_LEFT_OUT)
    gaps = html_styles.apply(page)
    gaps += _remove_menus(page)
    _flatten_layout_tables(page)
    gaps += _gaps(page, data)
    page.remove(_EMBEDDED)
    _write_out_equations(page)
    _write_out_fields(page)
    _write_out_marks(page)
    html_styles.part_numbers(page)
    page.strip_tags(_TYPEFACES)
    _write_out_tables(page)
    markdown = reading.with_marks(page.to_markdown(_PLAIN)).replace("\N{SOFT HYPHEN}", "")
    has_body = any(line and not _HEADING.fullmatch(line) for line in markdown.splitlines())
    if is_filled_by_script or (programs and not has_body):
        gaps.append("some of its text may not be there unless a script runs")
    elif not markdown:
        gaps.append("it has no text")
    blocks = (block.strip("\n") for block in _BLOCKS.findall(markdown))
    return ExtractedText(
        list(reading.under_headings((bool(_HEADING.fullmatch(each)), each) for each in blocks)), gaps
    )


def _parse(data: bytes, path: Path, encoding: str | None) -> Document:
    if path.suffix.lower() == ".xhtml":
        if not encoding and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16", errors="replace").encode("utf-8-sig")
        data = _XML_SYNTAX.sub(_as_html, data)
    if not encoding:
        page = turbohtml.parse(data, allow_declarative_shadow_roots=False)
        if page.encoding_confidence == "certain":
            return page
        if declared := _XML_ENCODING.match(data):
            label = b'<meta charset="%s">' % declared[1]
            return turbohtml.parse(label + data, allow_declarative_shadow_roots=False)
    # A browser would guess from its user's language, so this is decoded like any text.
    return turbohtml.parse(text.decode(data, str(path), encoding), allow_declarative_shadow_roots=False)


def _as_html(xml: re.Match[bytes]) -> bytes:
    """Rewrite XML's own syntax. In HTML, `<script/>` runs to the end of the file, and CDATA is a comment."""
    if xml["empty"]:
        return b"<%s%s></%s>" % (xml["empty"], xml["attributes"], xml["empty"])
    if xml["raw"]:
        return xml["raw"].replace(b"<![CDATA[", b"").replace(b"]]>", b"")
    if xml["literal"] is not None:
        return xml["literal"].replace(b"&", b"&amp;").replace(b"<", b"&lt;")
    return xml[0]


def _awaits_script(page: Document, program: str) -> bool:
    """Tell whether a script writes to the page, or has an empty element to fill."""
    names = set(re.findall(r"[\w-]+", program)) | _MOUNT_POINTS
    places = page.select(":is(div, main, section, p, span, table, tbody, td, ul, ol)[id]")
    return "document.write" in program or any(
        place.attr("id") in names and not place.text.strip() for place in places
    )


def _remove_menus(page: Document) -> list[str]:
    """Remove each `<nav>` that is mostly links, which would match many questions and answer none."""
    menus = [menu for menu in page.select("nav") if _is_mostly_links(menu)]
    for menu in menus:
        menu.extract()
    return ["menus of links are left out"] if menus else []


def _is_mostly_links(element: Element) -> bool:
    linked = "".join(link.text for link in element.select("a[href]"))
    return 2 * sum(map(str.isalnum, linked)) > sum(map(str.isalnum, element.text))


def _gaps(page: Document, data: bytes) -> Iterator[str]:
    if page.select_one("img:not([alt=''])"):
        yield reading.PICTURES
    if page.select_one(_EMBEDDED):
        yield "frames and embedded objects are left out"
    if page.select_one("table table"):
        yield reading.NESTED_TABLE
    if page.select_one(_OTHERWISE_NUMBERED):
        yield "a list that is lettered or counts in its own way has other labels"
    if any(_tex(equation) is None for equation in page.select("math")):
        yield "equations in MathML lose their layout"
    if (
        page.encoding not in (None, "UTF-8")
        and not data.isascii()
        and data.decode(errors="ignore").encode() == data
    ):
        yield f"it is read as {page.encoding}, as its label says, but looks like UTF-8 (see --encoding)"


def _tex(equation: Element) -> str | None:
    source = equation.select_one("annotation[encoding='application/x-tex']")
    return source.text if source else equation.attr("alttext")


def _write_out_equations(page: Document) -> None:
    for equation in page.select("math"):
        tex = _tex(equation)
        equation.replace_with(Text(f"${tex}$" if tex else " ".join(equation.stripped_strings)))
    for pronunciation in page.select("rt"):
        pronunciation.replace_with(Text(f"({pronunciation.text})"))


def _write_out_fields(page: Document) -> None:
    for box in page.select(_BOXES):
        html_styles.set_apart(box)
    for field in page.select("input"):
        if field.matches("[type=checkbox i], [type=radio i]"):
            field.replace_with(Text(reading.check_box(field.checked)))
        else:
            field.replace_with(Text(field.attr("value") or ""))
    for menu in page.select("select"):
        chosen = menu.select("option[selected]") or menu.select("option")[:1]
        menu.replace_with(Text(", ".join(option.text for option in chosen)))


def _write_out_marks(page: Document) -> None:
    """Mark raised, lowered and struck text. turbohtml's own marks fail in code and inside each other."""
    for mark, selector in _MARKED.items():
        for element in page.select(selector):
            _mark(element, mark)
    for element in page.select(f":is({_STRUCK}):not(:is({_STRUCK}) *)"):
        _mark(element, reading.STRUCK)
    page.strip_tags("sup, sub, s, del, strike")


def _mark(element: Element, mark: reading.TextMark) -> None:
    for words in [node for node in element.descendants if isinstance(node, Text)]:
        words.data = mark.around(words.data)


def _flatten_layout_tables(page: Document) -> None:
    """Turn a table that only places its content into plain blocks, so that its headings start sections."""
    for table in page.select("table"):
        parts = _own_parts(table)
        if any(part.tag == "th" for part in parts) or html_tables.has_collapsed_columns(table):
            continue
        rows = [part.select(":scope > td") for part in parts if part.tag == "tr"]
        is_one_line = len(rows) == 1 or all(len(row) <= 1 for row in rows)
        if table.matches("[role=presentation i], [role=none i]"):
            is_layout = is_one_line or table.select_one("table") is not None
        else:
            is_layout = is_one_line and table.select_one(f"table, {_HEADINGS}") is not None
        if is_layout:
            for part in (table, *parts):
                part.tag = "div"


def _write_out_tables(page: Document) -> None:
    """Turn each cell into its text, so that `rows` can repeat it in every row and column that it spans."""
    # On one line, Markdown's signs for these would read as arithmetic: `- 5`, `> 5`.
    for item in page.select("table ul > li"):
        item.insert_before(Text("• "))
    for block in page.select(f"table :is({_HEADINGS}, blockquote, pre, ul, ul > li)"):
        block.tag = "div"
    for cell in reversed(page.select(":is(td, th, caption):has(*)")):
        content = Element("div")
        content.extend(list(cell.children))
        cell.set_text(content.to_markdown(_PLAIN))


def _own_parts(table: Element) -> list[Element]:
    return table.select(":scope > *, :scope > * > tr, :scope > * > tr > *")
