"""Proving that a question is an entry's own, word for word, perhaps with other values."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import takewhile
from typing import Any

from kvgraft_worker.library.matching import wording
from kvgraft_worker.library.matching.programs import traits
from kvgraft_worker.library.matching.wording import Term, Value


@dataclass(frozen=True, slots=True)
class _Slot:
    """Where an argument stands in the question."""

    index: int
    example: Any


_Pattern = list[Term | _Slot]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _written(argument: Any) -> list[Term]:
    """Return the terms by which a question would give an argument, or none if it could not."""
    if isinstance(argument, list):
        whole = len(argument) > 1 and all(map(_is_number, argument))
        return [Value(Decimal(str(item))) for item in argument] if whole else []
    if _is_number(argument):
        return [Value(Decimal(str(argument)))]
    return [Value(argument)] if isinstance(argument, str) else []


def _places(terms: Sequence[Term | _Slot], written: list[Term]) -> list[int]:
    return [at for at in range(len(terms)) if written and list(terms[at : at + len(written)]) == written]


def _pattern(terms: list[Term], arguments: Sequence[Any]) -> _Pattern:
    """Put slots in a question's terms for its arguments.

    Only a value that can be just one argument becomes a slot. All other values must stay as they are.
    """
    pattern: _Pattern = list(terms)
    written = [_written(argument) for argument in arguments]
    # An argument that the question does not show may be derived from one that it does.
    if not all(_places(terms, each) for each in written):
        return pattern
    uses = Counter(map(tuple, written))
    for index in sorted(range(len(arguments)), key=lambda index: -len(written[index])):
        places = _places(pattern, written[index])
        if not places:
            return list(terms)
        if len(places) == 1 == uses[tuple(written[index])]:
            pattern[places[0] : places[0] + len(written[index])] = [_Slot(index, arguments[index])]
    return pattern


def _like(term: Term, examples: Sequence[Any]) -> Any:
    """Convert a term to an argument of the kind that the program was verified on, or return None."""
    value = term.value if isinstance(term, Value) else None
    if isinstance(examples[0], str):
        return value if isinstance(value, str) else None
    if not isinstance(value, Decimal) or (value < 0 and min(examples) >= 0):
        return None
    if value == value.to_integral_value():
        return int(value)
    if Decimal(repr(float(value))) != value:  # It has more digits than a float keeps.
        return None
    return float(value) if any(type(example) is float for example in examples) else None


def _bind(pattern: _Pattern, terms: list[Term], arguments: Sequence[Any]) -> list[Any] | None:
    """Match terms against a pattern. Returns the arguments with the slots filled in, or None."""
    bound = list(arguments)
    at = 0
    for index, wanted in enumerate(pattern):
        if at == len(terms):
            return None
        if not isinstance(wanted, _Slot):
            if terms[at] != wanted:
                return None
            at += 1
        elif isinstance(wanted.example, list):
            run = [*takewhile(lambda term: isinstance(term, Value) and not term.grouped, terms[at:])]
            items = [_like(term, wanted.example) for term in run]
            # Beside another value, nothing says where a list of another length ends.
            crowded = not all(
                isinstance(p, str) for p in pattern[max(index - 1, 0) : index + 2] if p != wanted
            )
            count = len(wanted.example) if crowded else len(items)
            if not 2 <= count <= len(items) or None in items[:count]:
                return None
            bound[wanted.index] = items[:count]
            at += count
        else:
            bound[wanted.index] = _like(terms[at], [wanted.example])
            at += 1
            if bound[wanted.index] is None:
                return None
    return bound if at == len(terms) else None


def arguments_for(stored: str, arguments: Sequence[Any], asked: str, program: str = "") -> list[Any] | None:
    """Find the arguments that make the stored question the asked one. None if that is not certain."""
    if stored == asked:
        return list(arguments)
    ours = wording.terms(stored)
    theirs = wording.terms(asked)
    if wording.groupings(ours) != wording.groupings(theirs):
        return None
    if ours == theirs:
        return list(arguments) if ours else None
    is_formula = traits(program).is_formula
    examples = [float(v) if is_formula and type(v) is int and abs(v) < 1 << 53 else v for v in arguments]
    bound = _bind(_pattern(ours, examples), theirs, examples)
    if not bound or bound == examples:
        return None
    return [old if new == old else new for old, new in zip(arguments, bound, strict=True)]


def can_vary(question: str, arguments: Sequence[Any]) -> bool:
    return any(isinstance(term, _Slot) for term in _pattern(wording.terms(question), arguments))
