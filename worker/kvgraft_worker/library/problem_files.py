"""The records in a file of problems: JSON Lines, JSON or CSV, as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kvgraft.errors import InvalidInput
from kvgraft_worker.library import spreadsheets

FIELDS = ("question", "program", "arguments", "answer", "examples")
_ALIASES = {"problem": "question", "args": "arguments"}

_COMMENT_OR_FENCE = re.compile(r"(?m)^(?:#|//|```).*")
_NEXT_RECORD = re.compile(r"\n[^\s}\]]")
_SPACE = re.compile(r"\s*")

_DELIMITERS = (",", ";", "\t", "|")
_DELIMITERS_OF_OTHER_LOCALES = (";", "\t")
"""A file with one of these may have decimal commas."""
_LAST_LINE = "\ufdd0"
"""A character that no text has. It is put after a table, and a quote that is never closed swallows it."""


@dataclass(frozen=True, slots=True)
class RawProblem:
    """One entry of a file, whose fields are not checked yet."""

    line: int
    readings: tuple[Any, ...] = ()
    """What it may mean. There are several if its numbers are ambiguous, and none if it has a fault."""
    fault: str = ""


def field_name(name: object) -> str:
    """Return the standard name for a key or a column's header."""
    plain = str(name).strip().lower()
    return _ALIASES.get(plain, plain)


def parse(content: str, source: str) -> list[RawProblem]:
    """Find a file's records. One that is malformed does not stop the rest."""
    if not content.strip():
        return []
    # As it is copied from a chat or a README. Blank lines stand in, so that line numbers hold.
    bare = _COMMENT_OR_FENCE.sub("", content)
    if bare.lstrip().startswith(("[", "{")):
        return list(_json_records(bare, source))
    try:
        return _csv_records(content, source)
    except csv.Error as error:
        raise InvalidInput(f"{source} is not valid CSV, perhaps for an unclosed quote: {error}") from None


def _after_space(content: str, position: int) -> int:
    found = _SPACE.match(content, position)
    return found.end() if found else position


def _json_records(content: str, source: str) -> Iterator[RawProblem]:
    start = _after_space(content, 0)
    try:
        whole = json.loads(content)
    except (ValueError, RecursionError) as error:
        # A record that spans lines cannot be skipped by itself, so a fault in one is the whole file's.
        spans_lines = content[start:].partition("\n")[0].rstrip() == "{"
        if content[start] == "[" or (spans_lines and not str(error).startswith("Extra data")):
            raise InvalidInput(f"{source} is not valid JSON: {error}") from None
        return _json_values(content, start, in_array=False)

    if isinstance(whole, list):
        return _json_values(content, start + 1, in_array=True)
    # Exports often wrap the list, as in {"entries": [...]}.
    lists = [name for name, value in whole.items() if isinstance(value, list)]
    if len(lists) == 1 and "question" not in map(field_name, whole):
        opening = re.search(re.escape(json.dumps(lists[0])) + r"\s*:\s*\[", content)
        if opening:
            return _json_values(content, opening.end(), in_array=True)
    return _json_values(content, start, in_array=False)


def _json_values(content: str, position: int, *, in_array: bool) -> Iterator[RawProblem]:
    """Yield the items of an array that opens before `position`, or values that simply follow each other."""
    decoder = json.JSONDecoder()
    line = 1
    counted_up_to = 0
    while (position := _after_space(content, position)) < len(content):
        if in_array and content[position] == "]":
            return
        line += content.count("\n", counted_up_to, position)
        counted_up_to = position
        try:
            value, position = decoder.raw_decode(content, position)
        except (ValueError, RecursionError) as error:
            yield RawProblem(line, fault=f"it is not valid JSON: {getattr(error, 'msg', error)}")
            following = _NEXT_RECORD.search(content, position)
            position = following.start() if following else len(content)
            continue
        yield RawProblem(line, (value,))
        position = _after_space(content, position)
        if content.startswith(",", position):
            position += 1


def _csv_rows(content: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that has data, with the line that it starts on."""
    # `strict` would find an unclosed quote too, but it also refuses a space after a closing one.
    reader = csv.reader(io.StringIO(f"{content}\n{_LAST_LINE}"), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if cells == [_LAST_LINE]:
            return
        if cells and cells[-1].endswith(_LAST_LINE):
            raise csv.Error(f"the row at line {line} never ends")
        # Three backticks end a table that was copied from a chat or a README.
        if "".join(cells).strip() not in ("", "```"):
            yield line, cells
        line = reader.line_num + 1


def _is_header(names: list[str]) -> bool:
    """Tell whether a row names the question and another of our fields, or the question and nothing else."""
    if "question" not in names:
        return False
    return len(set(names).intersection(FIELDS)) > 1 or [name for name in names if name] == ["question"]


def _csv_records(content: str, source: str) -> list[RawProblem]:
    # The header shows the delimiter. `csv.Sniffer` would be misled by titles above it, and by programs.
    for delimiter in _DELIMITERS:
        rows = _csv_rows(content, delimiter)
        header = None
        with suppress(csv.Error):  # With a wrong delimiter, a cell's closing quote can seem to open one.
            header = next(filter(_is_header, (list(map(field_name, cells)) for _, cells in rows)), None)
        if header:
            return _under_header(header, list(rows), delimiter, source)
    raise InvalidInput(
        f"{source} is not JSON, nor CSV with a header such as question,program,arguments,answer"
    )


def _under_header(
    header: list[str], rows: list[tuple[int, list[str]]], delimiter: str, source: str
) -> list[RawProblem]:
    """Make a record of each row below the header."""
    for name in FIELDS:
        if header.count(name) > 1:
            raise InvalidInput(f"{source} has two {name} columns")
    named_rows = [dict(zip(header, cells, strict=False)) for _, cells in rows]
    may_have_decimal_commas = delimiter in _DELIMITERS_OF_OTHER_LOCALES
    mark = None
    if may_have_decimal_commas:
        mark = spreadsheets.decimal_mark(fields.get("answer", "") for fields in named_rows)

    records = []
    for (line, cells), fields in zip(rows, named_rows, strict=True):
        if any(cell.strip() for cell in cells[len(header) :]):
            fault = f"it has more cells than the header: quote those that hold {delimiter!r}"
            records.append(RawProblem(line, fault=fault))
        elif list(map(field_name, cells)) != header:  # Files that were joined repeat their header.
            readings = spreadsheets.readings(fields, mark) if may_have_decimal_commas else [fields]
            records.append(RawProblem(line, tuple(readings)))
    return records
