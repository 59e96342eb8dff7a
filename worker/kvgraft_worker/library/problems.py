"""Problems, checked field by field, from a file or from a program's own records."""

import ast
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from kvgraft.base import limits, text
from kvgraft.errors import InvalidInput
from kvgraft_worker.library import problem_files, spreadsheets
from kvgraft_worker.library.matching import answers

Problems: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
"""A file, or its records."""

FIELD_CHARACTERS = 32_000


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
    """One entry of a file: its problem, or why it has none."""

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
        """The message for a row whose readings nothing tells apart."""
        said = (f"{list(each.arguments)} with the answer {each.answer}" for each in self.readings)
        return (
            f"its numbers may mean {' or '.join(said):.200}: a point or a comma "
            "may part thousands here, so write thousands with no mark, or add a zero to the decimals"
        )


def with_numbers(problem: Problem) -> Problem:
    """Return the problem with numbers for those arguments that were saved as text."""
    if spreadsheets.is_quoted(problem.arguments, problem.question):
        return problem
    examples = tuple((spreadsheets.from_text(given), answer) for given, answer in problem.examples)
    return replace(problem, arguments=spreadsheets.from_text(problem.arguments), examples=examples)


def check_question(question: object) -> str:
    if not isinstance(question, str) or not question.strip():
        raise InvalidInput("the question is missing or empty")
    return _text(question, "question").strip()


def _text(value: str, field: str) -> str:
    """Check a field's text, and normalise it."""
    limits.require_at_most(FIELD_CHARACTERS, len(value), f"characters in the {field}")
    if re.search("[\0\ud800-\udfff]", value):
        raise InvalidInput(f"the {field} is not valid Unicode text")
    return text.normalise(value)


def _value_in(cell: str) -> Any:
    """Return what a cell spells in JSON or as a Python list. Failing that, it is a number or stays text."""
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        try:
            value = ast.literal_eval(cell) if cell.startswith(("[", "(")) else cell
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = cell
    # With a comma, it might be one number or several.
    if isinstance(value, str) and "," not in value:
        return spreadsheets.from_text(value)
    return value


def as_list(value: Any, field: str) -> list[Any]:
    """Return a field as a list of JSON values. It may be a list, one number, or text that spells either."""
    if isinstance(value, str):
        value = _value_in(value.strip())
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    if isinstance(value, int | float):
        value = [value]
    if not isinstance(value, list | tuple):
        raise InvalidInput(f'the {field} must be a list such as [3, "a"], not {value!r:.60}')
    try:
        spelled = json.dumps(value, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise InvalidInput(f"the {field} must hold only JSON values") from None
    return list(json.loads(_text(spelled, field)))


def _answer(value: Any) -> str | None:
    if value is None:
        return None
    try:
        return _text(answers.written(value), "answer").strip() or None
    except (TypeError, ValueError):
        raise InvalidInput("the answer must be a JSON value") from None


def _example(record: Any) -> tuple[tuple[Any, ...], str]:
    answer = _answer(record.get("answer")) if isinstance(record, dict) else None
    if answer is None:
        raise InvalidInput('each of the examples must be like {"arguments": [3], "answer": 14}')
    return tuple(as_list(record.get("arguments"), "arguments")), answer


def _problem(entry: Any) -> Problem:
    if not isinstance(entry, Mapping):
        raise InvalidInput('an entry must be an object such as {"question": "…"}')
    names = [problem_files.field_name(name) for name in entry]
    for name in problem_files.FIELDS:
        if names.count(name) > 1:
            raise InvalidInput(f"it gives the {name} twice")
    fields = dict(zip(names, entry.values(), strict=True))
    program = fields.get("program") or ""
    if not isinstance(program, str):
        raise InvalidInput("the program must be text")
    return Problem(
        check_question(fields.get("question")),
        _text(program, "program").strip(),
        tuple(as_list(fields.get("arguments"), "arguments")),
        _answer(fields.get("answer")),
        tuple(map(_example, as_list(fields.get("examples"), "examples"))),
    )


def _row(record: problem_files.RawProblem) -> Row:
    """Make a row of a record's valid readings. If it has none, the row has the first one's fault."""
    valid: dict[str, Problem] = {}
    fault = record.fault
    for reading in record.readings:
        try:
            problem = _problem(reading)
        except InvalidInput as error:
            fault = fault or str(error)
        else:
            valid[repr(problem)] = problem  # To Python 1 equals 1.0, but a program may tell them apart.
    if not valid:
        return Row(record.line, None, fault)
    first, *others = valid.values()
    return Row(record.line, first, others=tuple(others))


def read(problems: Problems, encoding: str | None = None) -> list[Row]:
    """Return a row for each entry. One that is malformed does not stop the rest."""
    if isinstance(problems, str | os.PathLike):
        source = str(problems)
        records = problem_files.parse(text.decode(text.read_file(Path(problems)), source, encoding), source)
        if not records:
            raise InvalidInput(f"{source} has no entries")
    elif isinstance(problems, Iterable) and not isinstance(problems, Mapping):
        records = [problem_files.RawProblem(number, (entry,)) for number, entry in enumerate(problems, 1)]
    else:
        raise InvalidInput('give a file, or a list such as [{"question": "…"}]')
    return [_row(record) for record in records]
