"""Problems, from JSON Lines, JSON or CSV files as people save them."""

import ast
import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from kvgraft.base import limits, text
from kvgraft.errors import InvalidInput
from kvgraft_worker.library import spreadsheets
from kvgraft_worker.library.matching import answers

Problems: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
"""A file, or its records."""

FIELD_CHARACTERS = 32_000
_FIELDS = ("question", "program", "arguments", "answer", "examples")
_END = "\ufdd0"
_ALIASES = {"problem": "question", "args": "arguments"}
_NEXT_RECORD = re.compile(r"\n[^\s}\]]")
_NOT_DATA = re.compile(r"(?m)^(?:#|//|```).*")
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, slots=True)
class Problem:
    """A question, and what is known of its solution."""

    question: str
    program: str = ""
    arguments: tuple[Any, ...] = ()
    answer: str | None = None
    examples: tuple[tuple[tuple[Any, ...], str], ...] = ()
    """More arguments, each with its answer."""


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    problem: Problem | None
    fault: str = ""
    """Why there is no problem."""
    others: tuple[Problem, ...] = ()
    """What else its numbers may mean."""

    @property
    def readings(self) -> tuple[Problem, ...]:
        return (self.problem, *self.others) if self.problem else ()

    @property
    def doubt(self) -> str:
        said = (f"{list(each.arguments)} with the answer {each.answer}" for each in self.readings)
        return (
            f"its numbers may mean {' or '.join(said):.200}: a point or a comma "
            "may part thousands here, so write thousands with no mark, or add a zero to the decimals"
        )


def with_numbers(problem: Problem) -> Problem:
    """With numbers for the arguments that were saved as text."""
    if spreadsheets.is_quoted(problem.arguments, problem.question):
        return problem
    examples = tuple((spreadsheets.from_text(given), answer) for given, answer in problem.examples)
    return replace(problem, arguments=spreadsheets.from_text(problem.arguments), examples=examples)


def check_question(question: object) -> str:
    if not isinstance(question, str) or not question.strip():
        raise InvalidInput("the question is missing or empty")
    return _text(question, "question").strip()


def _text(value: str, field: str) -> str:
    limits.require_at_most(FIELD_CHARACTERS, len(value), f"characters in the {field}")
    if re.search("[\0\ud800-\udfff]", value):
        raise InvalidInput(f"the {field} is not valid Unicode text")
    return text.normalise(value)


def _field(name: object) -> str:
    plain = str(name).strip().lower()
    return _ALIASES.get(plain, plain)


def as_list(value: Any, field: str) -> list[Any]:
    if isinstance(value, str) and value.strip():
        cell = value.strip()
        try:
            value = json.loads(cell)
        except (ValueError, RecursionError):
            try:
                value = ast.literal_eval(cell) if cell[0] in "[(" else cell
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = cell
        value = spreadsheets.from_text(value) if isinstance(value, str) and "," not in value else value
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    if not isinstance(value, list | tuple | int | float):
        raise InvalidInput(f'the {field} must be a list such as [3, "a"], not {value!r:.60}')
    try:
        spelled = json.dumps(
            value if isinstance(value, list | tuple) else [value], allow_nan=False, ensure_ascii=False
        )
    except (TypeError, ValueError, RecursionError):
        raise InvalidInput(f"the {field} must hold only JSON values") from None
    return list(json.loads(_text(spelled, field)))


def _answer(value: Any) -> str | None:
    try:
        return None if value is None else _text(answers.written(value), "answer").strip() or None
    except (TypeError, ValueError):
        raise InvalidInput("the answer must be a JSON value") from None


def _example(record: Any) -> tuple[tuple[Any, ...], str]:
    answer = _answer(record.get("answer")) if isinstance(record, dict) else None
    if answer is None:
        raise InvalidInput('each of the examples must be like {"arguments": [3], "answer": 14}')
    return tuple(as_list(record.get("arguments"), "arguments")), answer


def _row(line: int, record: Any) -> Row:
    try:
        if not isinstance(record, Mapping):
            raise InvalidInput('an entry must be an object such as {"question": "…"}')
        names = [_field(name) for name in record]
        if twice := [name for name in _FIELDS if names.count(name) > 1]:
            raise InvalidInput(f"it gives the {twice[0]} twice")
        fields = dict(zip(names, record.values(), strict=True))
        program = fields.get("program") or ""
        if not isinstance(program, str):
            raise InvalidInput("the program must be text")
        problem = Problem(
            check_question(fields.get("question")),
            _text(program, "program").strip(),
            tuple(as_list(fields.get("arguments"), "arguments")),
            _answer(fields.get("answer")),
            tuple(map(_example, as_list(fields.get("examples"), "examples"))),
        )
    except InvalidInput as error:
        return Row(line, None, str(error))
    return Row(line, problem)


def _json_values(content: str, at: int, *, listed: bool) -> Iterator[Row]:
    """The items of an array that opens before `at`, or objects that simply follow each other."""
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (at := _skip(content, at)) < len(content) and not (listed and content[at] == "]"):
        line, counted = line + content.count("\n", counted, at), at
        try:
            record, at = decoder.raw_decode(content, at)
        except (ValueError, RecursionError) as error:
            yield Row(line, None, f"it is not valid JSON: {getattr(error, 'msg', error)}")
            following = _NEXT_RECORD.search(content, at)
            at = following.start() if following else len(content)
        else:
            yield _row(line, record)
            at = _skip(content, at)
            at += content.startswith(",", at)


def _skip(content: str, at: int) -> int:
    found = _SPACE.match(content, at)
    return found.end() if found else at


def _json(content: str, source: str) -> Iterator[Row]:
    start = _skip(content, 0)
    try:
        whole = json.loads(content)
    except (ValueError, RecursionError) as error:
        # A record that spans lines cannot be skipped by itself, so a fault in one is the whole file's.
        spans_lines = content[start:].partition("\n")[0].rstrip() == "{"
        if content[start] == "[" or (spans_lines and not str(error).startswith("Extra data")):
            raise InvalidInput(f"{source} is not valid JSON: {error}") from None
        return _json_values(content, start, listed=False)
    if isinstance(whole, dict) and "question" not in map(_field, whole):
        # Exports often wrap the list, as in {"entries": [...]}.
        lists = [name for name, value in whole.items() if isinstance(value, list)]
        opening = len(lists) == 1 and re.search(re.escape(json.dumps(lists[0])) + r"\s*:\s*\[", content)
        if opening:
            return _json_values(content, opening.end(), listed=True)
    listed = isinstance(whole, list)
    return _json_values(content, start + listed, listed=listed)


def _table(content: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it starts on."""
    # A quote that is never closed would swallow the rows after it, and so this last line too.
    reader = csv.reader(io.StringIO(f"{content}\n{_END}"), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if cells == [_END]:
            return
        if cells and cells[-1].endswith(_END):
            raise csv.Error(f"the row at line {line} never ends")
        if any(cell.strip() for cell in cells):
            yield line, cells
        line = reader.line_num + 1


def _one_row(readings: list[Row]) -> Row:
    valid = list({repr(row.problem): row.problem for row in readings if row.problem}.values())
    return Row(readings[0].line, valid[0], others=tuple(valid[1:])) if valid else readings[0]


def _csv(content: str, source: str) -> Iterator[Row]:
    # The header is the first row with a question column and another of ours, so titles above it are skipped.
    for delimiter in ",;\t|":
        table = _table(content, delimiter)
        for _, cells in table:
            header = [_field(cell) for cell in cells]
            if "question" in header and (
                len({*header} & {*_FIELDS}) > 1 or [*filter(None, header)] == ["question"]
            ):
                break
        else:
            continue
        if twice := [name for name in _FIELDS if header.count(name) > 1]:
            raise InvalidInput(f"{source} has two {twice[0]} columns")
        rows = list(table)
        numbers = [c for _, cells in rows for name, c in zip(header, cells, strict=False) if name == "answer"]
        mark = spreadsheets.decimal_mark(numbers)
        for line, cells in rows:
            if any(cell.strip() for cell in cells[len(header) :]):
                yield Row(
                    line, None, f"it has more cells than the header: quote those that hold {delimiter!r}"
                )
            elif [_field(cell) for cell in cells] != header:
                record = dict(zip(header, cells, strict=False))
                meant = spreadsheets.readings(record, mark) if delimiter in ";\t" else [record]
                yield _one_row([_row(line, each) for each in meant])
        return
    raise InvalidInput(
        f"{source} is not JSON, nor CSV with a header such as question,program,arguments,answer"
    )


def read(problems: Problems, encoding: str | None = None) -> list[Row]:
    """A row for each entry. One that is malformed does not stop the rest."""
    if not isinstance(problems, str | os.PathLike):
        if isinstance(problems, Mapping) or not isinstance(problems, Iterable):
            raise InvalidInput('give a file, or a list such as [{"question": "…"}]')
        return [_row(number, record) for number, record in enumerate(problems, 1)]
    source = str(problems)
    content = text.decode(text.read_file(Path(problems)), source, encoding)
    try:
        # As it is copied from a chat or a README. Blank lines stand in, so that line numbers hold.
        if _NOT_DATA.sub("", content).lstrip().startswith(("[", "{")):
            content = _NOT_DATA.sub("", content)
        parse = _json if content.lstrip().startswith(("[", "{")) else _csv
        rows = list(parse(content, source)) if content.strip() else []
    except csv.Error as error:
        raise InvalidInput(f"{source} is not valid CSV, perhaps for an unclosed quote: {error}") from None
    if not rows:
        raise InvalidInput(f"{source} has no entries")
    return rows
