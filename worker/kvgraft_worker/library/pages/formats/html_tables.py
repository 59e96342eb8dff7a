"""Writes an HTML table's rows, with each value in its own column whatever the page hides around it."""

from collections.abc import Container, Iterator
from itertools import accumulate, groupby

from turbohtml import Element

from kvgraft_worker.library.pages.formats import reading

# Attributes that carry what is hidden to `text`, which leaves it out once the spans are laid out.
_HIDDEN_ROW = "data-kvgraft-hidden"
_COLLAPSED_COLUMNS = "data-kvgraft-collapsed"
_WIDEST_SPAN = 1000  # As in a browser.


def text(table: Element, _: str) -> str:
    caption = "".join(f"{each.text.strip()}\n" for each in table.select(":scope > caption"))
    hidden = {number for number, row in enumerate(_rows(table)) if row.attr(_HIDDEN_ROW)}
    collapsed = set(map(int, (table.attr(_COLLAPSED_COLUMNS) or "").split()))
    return caption + reading.table_text(
        [cell for column, cell in enumerate(row) if column not in collapsed]
        for number, row in enumerate(table.rows())
        if number not in hidden
    )


def has_collapsed_columns(table: Element) -> bool:
    return bool(table.attr(_COLLAPSED_COLUMNS))


def note_collapsed_columns(table: Element, collapsed: Container[Element]) -> None:
    columns = table.select(":scope > colgroup > col, :scope > colgroup:not(:has(col))")
    numbers: list[int] = []
    start = 0
    for column in columns:
        end = start + _span(column, "span")
        if column in collapsed:
            numbers += range(start, end)
        start = end
    table.attrs[_COLLAPSED_COLUMNS] = " ".join(map(str, numbers))


def hide_parts(table: Element, hidden: set[Element]) -> bool:
    """Prepare a table for the removal of `hidden`, and tell whether its values stay in their columns.

    A browser lays out only the rows and cells that it shows. If that leaves rows of different widths, the
    spans were written for the whole table. Its hidden parts then keep their places: they are emptied here,
    and taken out of `hidden`.
    """
    rows = _rows(table)
    hidden_rows = {row for row in rows if row in hidden or row.parent in hidden}
    hidden_cells = [cell for row in rows for cell in _cells(row) if cell in hidden or row in hidden_rows]
    shown_rows = [row for row in rows if row not in hidden_rows]
    if not hidden_rows and not hidden_cells:
        return True
    as_shown = dict(_widths(shown_rows, left_out=hidden))
    as_written = {row: width for row, width in _widths(rows, left_out=()) if row not in hidden_rows}
    if as_shown == as_written or len(set(as_shown.values())) <= 1:
        return True
    if len(set(as_written.values())) > 1:
        return False

    for cell in hidden_cells:
        cell.set_text("")
        hidden.discard(cell)
    for row in hidden_rows:
        row.attrs[_HIDDEN_ROW] = "true"
        hidden.discard(row)
    return True


def _rows(table: Element) -> list[Element]:
    return table.select(":scope > tr, :scope > * > tr")


def _cells(row: Element) -> list[Element]:
    return [child for child in row.children if isinstance(child, Element) and child.tag in ("td", "th")]


def _span(element: Element, name: str) -> int:
    stated = (element.attr(name) or "").strip()
    return int(min(max(float(stated), 1), _WIDEST_SPAN)) if stated.isdecimal() else 1


def _widths(rows: list[Element], left_out: Container[Element]) -> Iterator[tuple[Element, int]]:
    """Yield each row that has cells with how many columns it fills. A span ends with its group of rows."""
    for _, grouped in groupby(rows, lambda row: row.parent):
        group = list(grouped)
        changes = [0] * (len(group) + 1)
        for number, row in enumerate(group):
            for cell in _cells(row):
                if cell not in left_out:
                    height = len(group) if cell.attr("rowspan") == "0" else _span(cell, "rowspan")
                    changes[number] += _span(cell, "colspan")
                    changes[min(number + height, len(group))] -= _span(cell, "colspan")
        yield from ((row, width) for row, width in zip(group, accumulate(changes), strict=False) if width)
