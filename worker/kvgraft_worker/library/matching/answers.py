"""Answers as text: writing one, comparing two, and finding one in a model's reply."""

import json
import re
from contextlib import suppress
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

_NUMBER = r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3})?(?:/\d+)?"
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_STATED = re.compile(r"answer(?: is|:)\**\s*(.+)", re.IGNORECASE)
_USUAL_DIGITS = 12
_LEAST_DECIMALS = 4
_MOST_EXACT_DIGITS = 30
_FLOAT_DIGITS = 15


def _rounded(number: Fraction, digits: int) -> Decimal:
    context = Context(prec=digits)
    return context.divide(number.numerator, number.denominator).normalize(context)


def _usual_digits(number: Fraction) -> int:
    whole_digits = Decimal(int(number)).adjusted() + 1
    return max(_USUAL_DIGITS, whole_digits + _LEAST_DECIMALS)


def _written_exactly(number: Fraction) -> str:
    digits = _usual_digits(number)
    decimal = _rounded(number, max(digits, _MOST_EXACT_DIGITS))
    if decimal != number:
        decimal = _rounded(number, digits)
    return f"{decimal:g}" if 0 < abs(number) < 1e-6 else f"{decimal:f}"


def written(value: Any) -> str:
    """Write a value as an answer's text.

    A fraction whose decimals end is written in full. Any other keeps 12 digits, and at least 4 decimals.
    So does a float, up to its 15 digits, so that 0.1 + 0.2 is 0.3.
    """
    if isinstance(value, Fraction):
        return _written_exactly(value)
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 1 << 53:
            return str(int(value))
        digits = max(_USUAL_DIGITS, len(f"{abs(value):.0f}") + _LEAST_DECIMALS)
        return f"{value:.{min(digits, _FLOAT_DIGITS)}g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _number(text: str) -> Fraction | None:
    text = text.strip().replace("\u2212", "-")
    with suppress(ValueError, ZeroDivisionError):
        if re.fullmatch(_NUMBER, text):
            return Fraction(text.replace(",", ""))
    return None


def _meaning(text: str) -> object:
    if (number := _number(text)) is not None:
        return number if number.denominator == 1 else _rounded(number, _usual_digits(number))
    text = text.strip().replace("\u2212", "-")
    with suppress(ValueError, RecursionError):
        if text.startswith(("[", "{")):
            return json.loads(text)
    return text.lower() if text.lower() in ("true", "false") else text


def same(first: str, second: str) -> bool:
    """Tell whether two answers are the same. Numbers count by value, so 070, 70 and 70.0 are one answer."""
    return _meaning(first) == _meaning(second)


def gives(output: str, expected: str) -> bool:
    """Tell whether an exact output is the expected answer, which may have lost digits in a float."""
    if same(output, expected):
        return True
    number = _number(output)
    with suppress(OverflowError):
        return number is not None and written(float(number)) == expected
    return False


def has_many_digits(text: str) -> bool:
    """Tell whether a text has a number of which a float may have lost digits."""
    return bool(re.search(r"(?<![\d.])\d{12}|e\+\d", text))


def final(reply: str) -> str:
    """Return a free reply's answer: what it boxes, or else what it states, or its last number."""
    if boxed := _BOXED.findall(reply):
        return str(boxed[-1]).strip()
    stated = _STATED.findall(reply)
    if stated and (first := re.match(rf"[\s$*]*({_NUMBER})", stated[-1])):
        return first[1]
    numbers = re.findall(rf"(?<![\w.]){_NUMBER}", reply)
    return str(stated[-1] if stated else numbers[-1] if numbers else reply).strip(" \n.*$\"'")


def is_right(answer: str, expected: str, *, free: bool) -> bool:
    """Tell whether an output is the expected answer.

    A `free` reply is right if its final answer is, or if it contains an expected answer that is words.
    """
    if not free:
        return same(answer, expected)
    if re.fullmatch(_NUMBER, expected.strip()):
        return same(final(answer), expected)
    return bool(re.search(rf"(?<!\w){re.escape(expected.strip())}(?!\w)", answer, re.IGNORECASE))
