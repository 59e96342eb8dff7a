"""Exact arithmetic: floats that also know the fraction that they stand for."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

FLOAT_DIGITS = 15
"""A float keeps every decimal number of this many digits."""
# Past these, a calculation goes on in floats: an iteration would otherwise take too long.
_MOST_BITS = 4_096
MOST_EXACT_OPERATIONS = 100_000

OPERATORS: dict[type[ast.operator], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
}


class ExactFloat(float):
    """A float that also knows its exact value. Any code that takes a float takes it."""

    value: Fraction
    operations_left = MOST_EXACT_OPERATIONS

    def __new__(cls, value: Any) -> Any:
        """A plain float for what is not exact, or too long. `statistics` calls this with its results."""
        if not isinstance(value, int | Fraction) or _bits(Fraction(value)) > _MOST_BITS:
            return float(value)
        number = super().__new__(cls, value)
        number.value = Fraction(value)
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return ExactFloat, (self.value,)

    def __hash__(self) -> int:
        return float.__hash__(self)

    def is_integer(self) -> bool:
        return self.value.denominator == 1


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def as_written(given: Any) -> Any:
    """Take 0.1 for a tenth, also in lists. A float that uses all its digits has been rounded already."""
    if isinstance(given, list):
        return [as_written(item) for item in given]
    if isinstance(given, dict):
        return {name: as_written(item) for name, item in given.items()}
    if isinstance(given, float) and math.isfinite(given) and float(f"{given:.{FLOAT_DIGITS}g}") == given:
        return ExactFloat(Fraction(repr(given)))
    return given


def calculate(operation: Callable[..., Any], *operands: Any) -> Any:
    """Give what Python gives, but without rounding if every operand is exact."""
    usual = operation(*(float(each) if isinstance(each, ExactFloat) else each for each in operands))
    has_floats = isinstance(usual, float) or any(isinstance(each, ExactFloat) for each in operands)
    if not has_floats or not all(isinstance(each, int | ExactFloat) for each in operands):
        return usual
    ExactFloat.operations_left -= 1
    if ExactFloat.operations_left < 0:
        return usual
    values = [each.value if isinstance(each, ExactFloat) else Fraction(each) for each in operands]
    if operation in (operator.pow, operator.ipow):
        base, exponent = values
        if exponent.denominator != 1 or abs(exponent) * _bits(base) > _MOST_BITS:
            return usual
    result = operation(*values)
    if isinstance(usual, tuple):
        return tuple(ExactFloat(item) for item in result)
    return ExactFloat(result) if isinstance(usual, float) else result


def _round(number: float | Fraction, *places: int | Fraction) -> Any:
    return round(number, *map(int, places))


def define_arithmetic() -> None:
    """Give `ExactFloat` its operators, so that `sum`, `round`, `int` and comparisons are exact too."""

    def forward(operation: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: calculate(operation, *operands)

    def reflected(operation: Callable[..., Any]) -> Callable[..., Any]:
        return lambda right, left: calculate(operation, left, right)

    binary = {name: getattr(operator, f"__{name}__") for name in OPERATORS.values()} | {"divmod": divmod}
    others = {name: getattr(operator, name) for name in ("abs", "neg", "eq", "ne", "lt", "le", "gt", "ge")}
    others |= {"int": int, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": _round}
    for name, operation in (binary | others).items():
        setattr(ExactFloat, f"__{name}__", forward(operation))
    for name, operation in binary.items():
        setattr(ExactFloat, f"__r{name}__", reflected(operation))
