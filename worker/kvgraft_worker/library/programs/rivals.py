"""Rival readings of a program, in which one of its constants is really an argument.

An entry about 40 seats may have `n / 40`, where `n / seats` was meant. Its examples must rule that out.
"""

import ast
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_FORMS: tuple[Callable[[Any], Any], ...] = (
    lambda value: value,
    lambda value: value + 1,
    lambda value: value - 1,
    lambda percent: round(percent / 100, 12),
    lambda percent: round(1 + percent / 100, 12),
    lambda percent: round(1 - percent / 100, 12),
)
"""The forms in which a program would write a value of its question."""


@dataclass(frozen=True, slots=True)
class Rival:
    """A program with an argument in the place of some equal constants."""

    program: str
    constant: float
    positions: frozenset[int]
    """Which of the program's constants are replaced."""
    place: int
    """Which argument replaces them."""
    form: Callable[[Any], Any]

    def program_for(self, arguments: Sequence[Any]) -> str:
        tree = _parsed(self.program)
        replaced = [node for position, node in enumerate(_numbers(tree)) if position in self.positions]
        value = ast.parse(repr(self.form(arguments[self.place])), mode="eval").body
        return ast.unparse(_Replacer(replaced, value).visit(tree))


@dataclass
class _Replacer(ast.NodeTransformer):
    replaced: list[ast.Constant]
    value: ast.expr

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return self.value if node in self.replaced else node


def _is_number(value: object) -> bool:
    """Small enough for each of the forms."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _parsed(program: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(program)


def _numbers(tree: ast.Module) -> list[ast.Constant]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and _is_number(node.value)]


def _all(program: str, own: Sequence[Any], places: Sequence[int]) -> Iterator[Rival]:
    constants = [node.value for node in _numbers(_parsed(program))]
    for form, place in itertools.product(_FORMS, places):
        written = form(own[place])
        equal = [position for position, constant in enumerate(constants) if constant == written]
        groups = [[position] for position in equal]
        if len(equal) > 1:
            groups.insert(0, equal)
        for group in groups:
            yield Rival(program, written, frozenset(group), place, form)


def of(
    program: str, own: Sequence[Any], others: Sequence[Sequence[Any]], asked: Sequence[Any]
) -> list[Rival]:
    """The rivals that agree with the program on its `own` arguments, and may not on the `asked` ones."""
    cases = [own, asked, *others]
    if any(len(case) != len(own) for case in cases):
        return []
    changed = [place for place in range(len(own)) if asked[place] != own[place]]
    places = [place for place in changed if all(_is_number(case[place]) for case in cases)]
    return list(_all(program, own, places))
