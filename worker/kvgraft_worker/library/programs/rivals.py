"""Rival readings of a program, in which one of its constants is really an argument.

An entry about 40 seats may have `n / 40`, where `n / seats` was meant. Its examples must rule that out.
"""

import ast
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

_Form = Callable[[Any], Any]

_UNITS = (2, 7, 10, 12, 24, 60, 100, 1_000, 3_600)
"""A value may be written in another unit: halves, weeks, dozens, hours, cents and so on."""
_NUMBER_FORMS: tuple[_Form, ...] = (
    lambda value: value,
    lambda value: value + 1,
    lambda value: value - 1,
    lambda value: value * value,
    lambda value: 1 / value,
    lambda percent: 100 + percent,
    lambda percent: 100 - percent,
    lambda percent: 100 / percent,
    lambda percent: 1 + percent / 100,
    lambda percent: 1 - percent / 100,
    lambda rate: 100 + 100 * rate,
    lambda rate: 100 - 100 * rate,
    *(partial(operator.mul, unit) for unit in _UNITS),
    *(partial(lambda unit, value: value / unit, unit) for unit in _UNITS),
)
"""The forms in which a program would write a number of its question, apart from the sign."""
_LENGTH_FORMS: tuple[_Form, ...] = (
    lambda length: length,
    lambda length: length + 1,
    lambda length: length - 1,
    lambda length: length // 2,
    lambda length: length // 2 + 1,
    lambda length: length // 2 - 1,
    lambda length: (length + 1) // 2,
    lambda length: (length - 1) // 2,
)
"""The forms in which it would write a length: as a count, as the last place, or as the middle."""


@dataclass(frozen=True, slots=True)
class Rival:
    """A program with an argument in the place of some equal constants."""

    program: str
    constant: float
    positions: frozenset[int]
    """Which of the program's constants are replaced."""
    place: int
    """Which argument replaces them."""
    form: _Form
    """Gives the constant from that argument."""

    def program_for(self, arguments: Sequence[Any]) -> str:
        tree = _parsed(self.program)
        replaced = [node for position, node in enumerate(_numbers(tree)) if position in self.positions]
        value = ast.parse(repr(self.form(arguments[self.place])), mode="eval").body
        return ast.unparse(_Replacer(replaced, value).visit(tree))


@dataclass
class _Replacer(ast.NodeTransformer):
    """Puts one expression in the place of some of a program's constants."""

    replaced: list[ast.Constant]
    value: ast.expr

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return self.value if node in self.replaced else node


def _is_number(value: object) -> bool:
    """Tell whether a value is a number that is small enough for each of the forms."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def lengths(value: Any, unit: str = "") -> dict[str, set[int]]:
    """Measure a value's lengths, by what they count: its items, its items' items, its words and so on."""
    if isinstance(value, str):
        return {f"{unit}characters": {len(value)}, f"{unit}words": {len(value.split())}}
    if not isinstance(value, list | tuple | dict):
        return {}
    found = {f"{unit}items": {len(value)}}
    for item in value.values() if isinstance(value, dict) else value:
        for name, counts in lengths(item, f"{unit}items' ").items():
            found.setdefault(name, set()).update(counts)
    return found


def _longest(unit: str, value: Any) -> int:
    return max(lengths(value).get(unit, {0}))


def _digits(number: float) -> int:
    return len(str(int(abs(number))))


def _written(measure: _Form, form: _Form, sign: int, argument: Any) -> Any:
    """Return the constant that a program would have for an argument. A whole one is an `int`, to index."""
    try:
        number = sign * form(measure(argument))
        if isinstance(number, float):
            number = round(number, 12)
        return int(number) if number == int(number) else number
    except ArithmeticError:  # Such as 1 / 0. A rival with None fails in this case.
        return None


def _forms(program: str, values: Sequence[Any]) -> Iterator[_Form]:
    """Yield the forms that suit an argument, given its values in all cases, with the entry's own first."""
    measures: list[_Form] = [partial(_longest, unit) for unit in lengths(values[0])]
    if all(map(_is_number, values)):
        # In Python, -5 is the constant 5 after a minus.
        for sign, form in itertools.product((1, -1), _NUMBER_FORMS):
            yield partial(_written, operator.pos, form, sign)
        if "str(" in program:
            measures.append(_digits)
    for measure, form in itertools.product(measures, _LENGTH_FORMS):
        yield partial(_written, measure, form, 1)


def _parsed(program: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(program)


def _numbers(tree: ast.Module) -> list[ast.Constant]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and _is_number(node.value)]


def _at(program: str, place: int, values: Sequence[Any]) -> Iterator[Rival]:
    """Yield the rivals for one argument. Its values are the entry's own, the asked one, and the examples'."""
    constants = [node.value for node in _numbers(_parsed(program))]
    # Forms that agree in every case make the same rivals.
    forms = {tuple(map(form, values)): form for form in _forms(program, values)}
    for (own, asked, *_), form in forms.items():
        if own == asked:
            continue
        equal = [position for position, constant in enumerate(constants) if constant == own]
        groups = [[position] for position in equal]
        if len(equal) > 1:
            groups.insert(0, equal)
        for group in groups:
            yield Rival(program, own, frozenset(group), place, form)


def of(
    program: str, own: Sequence[Any], others: Sequence[Sequence[Any]], asked: Sequence[Any]
) -> list[Rival]:
    """List the rivals that agree with the program on its `own` arguments, and may not on the `asked` ones."""
    cases = [own, asked, *others]
    if any(len(case) != len(own) for case in cases):
        return []
    changed = [place for place in range(len(own)) if asked[place] != own[place]]
    return [rival for place in changed for rival in _at(program, place, [case[place] for case in cases])]
