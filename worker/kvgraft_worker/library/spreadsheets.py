"""Numbers as spreadsheets save them: with a decimal comma, with points between thousands, or as text."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from kvgraft_worker.library.matching import quantities

_WITH_A_COMMA = re.compile(r"[-\u2212]?(?:[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+|\d+)(?:,\d+)?")
_EITHER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_AS_TEXT = re.compile(r"\s*'?(-?(?:0|[1-9]\d{0,99}|[1-9]\d{0,2}(?:,\d{3}){1,30})(?:\.\d+)?)\s*")


def _with_a_point(number: str) -> str:
    if not _WITH_A_COMMA.fullmatch(number := number.strip().removeprefix("'")):
        return number
    return re.sub(r"[^\d,\u2212-]", "", number).replace(",", ".").replace("\u2212", "-")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """What a file's answers show, if they agree."""
    clear = (cell.strip() for cell in cells if not _EITHER.fullmatch(cell.strip()))
    marks = {
        found[1]
        for cell in clear
        if (found := re.fullmatch(r"-?\d+(?:[., \u00a0\u202f]\d{3})*([.,])\d{1,2}(?:\d{2,})?", cell))
    }
    return marks.pop() if len(marks) == 1 else None


def _answers(cell: str, mark: str | None) -> list[str]:
    cell = re.sub(r"^\s*'(?=[-\d][\d., ]*$)", "", cell)
    if _EITHER.fullmatch(cell.strip()):
        return [_with_a_point(cell)] if mark == "," else [cell] if mark else [cell, _with_a_point(cell)]
    return [_with_a_point(cell)] if _WITH_A_COMMA.fullmatch(cell.strip()) else [cell]


def _arguments(cell: str, mark: str | None, question: str) -> list[str]:
    inside = cell.strip().removeprefix("[").removesuffix("]")
    as_text = re.findall(r'"([^"]*)"', inside) if re.fullmatch(r'(\s*"[-\d., ]+"\s*[,;]?)+', inside) else []
    if any("," in item or _EITHER.fullmatch(item) for item in as_text):
        return [cell, *_arguments("; ".join(as_text), mark, question)]
    items = re.split(r";|, ", inside)
    if not all(re.fullmatch(r"[-\u2212\d., \u00a0\u202f']+", item) for item in items):
        return [cell]
    ours = f"[{', '.join(map(_with_a_point, items))}]"
    if inside == cell.strip() or ";" in inside:
        if len(items) > 1 and ";" not in inside:
            return [cell]
        grouped = (
            item.replace(",", "") if _EITHER.fullmatch(item.strip()) else _with_a_point(item)
            for item in items
        )
        theirs = f"[{', '.join(grouped)}]"
        return [ours] if mark == "," else [theirs] if mark else [theirs, ours]
    # In brackets it is probably JSON, unless the question has the same characters as one number.
    is_doubtful = any(
        _EITHER.fullmatch(item.strip()) or ("," in item and item.strip() in question) for item in items
    )
    return [cell, ours] if is_doubtful and mark != "." else [cell]


def readings(record: Mapping[str, str], mark: str | None) -> list[dict[str, str]]:
    """What a row of a file with semicolons may mean. Its program often tells them apart."""
    arguments = _arguments(record.get("arguments", ""), mark, record.get("question", ""))
    pairs = dict.fromkeys(
        (given, answer) for given in arguments for answer in _answers(record.get("answer", ""), mark)
    )
    return [{**record, "arguments": given, "answer": answer} for given, answer in pairs]


def from_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(from_text, value))
    if not (isinstance(value, str) and (found := _AS_TEXT.fullmatch(value))):
        return value
    digits = found[1].replace(",", "")
    return float(digits) if "." in digits else int(digits)


def is_quoted(arguments: Iterable[Any], question: str) -> bool:
    """Whether the question itself gives one of the numbers as a string."""
    strings = {each.value for each in quantities.find(question) if each.role == "text"}
    return any(
        isinstance(given, str) and given in strings and from_text(given) != given for given in arguments
    )
