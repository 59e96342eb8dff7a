"""The quantities that a question mentions, however they are spelled."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, TypeAlias

from kvgraft_worker.library.matching import units, wording
from kvgraft_worker.library.matching.wording import Value

Role: TypeAlias = Literal["whole", "numerator", "denominator", "percent", "share", "text"]

_PARTS = {"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6}
_PARTS |= {"seventh": 7, "eighth": 8, "ninth": 9, "tenth": 10}
_TIMES = {"twice": 2, "double": 2, "doubled": 2, "thrice": 3, "triple": 3, "tripled": 3}
_OF_PARTS = re.compile(rf"[ -]({'|'.join(_PARTS)})s?\b", re.IGNORECASE)
_IN_WORDS = re.compile(rf"\b(?:an? ({'|'.join(_PARTS)})|(half)|({'|'.join(_TIMES)}))\b", re.IGNORECASE)
_BEFORE_A_UNIT = re.compile("[ -]?")
_BEFORE_A_UNIT_OF_A_PART = re.compile("(?: of)?(?: an?)?[ -]?")
_POWER = re.compile(r" ?(?:\^|\*\*|squared|cubed)")
_PERCENT = re.compile(r" ?(?:%|per ?cent\b)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Quantity:
    """One reading of a phrase. "3/4" has three: 3, 4 and 0.75."""

    value: Fraction | str
    role: Role
    start: int
    end: int
    in_words: bool
    named_unit: units.Mention | None = None
    """The unit that follows it."""

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end

    @property
    def span_with_unit(self) -> tuple[int, int]:
        return self.start, self.named_unit.end if self.named_unit else self.end

    @property
    def dimension(self) -> str | None:
        return self.named_unit.unit.dimension if self.named_unit else None

    def has_other_unit(self, other: "Quantity") -> bool:
        """Tell whether two quantities have different units of the same dimension."""
        if not (self.named_unit and other.named_unit):
            return False
        ours = self.named_unit.unit
        theirs = other.named_unit.unit
        return ours != theirs and ours.dimension == theirs.dimension

    def in_unit_of(self, other: "Quantity") -> "Quantity | None":
        """Convert the quantity to another's unit, if both have one of a dimension. None if that fails."""
        if not (self.named_unit and other.named_unit and self.dimension == other.dimension):
            return self
        ours = self.named_unit.unit
        theirs = other.named_unit.unit
        if ours.scale != theirs.scale or not {self.role, other.role} <= {"whole", "share"}:
            return self if (ours, self.role) == (theirs, other.role) else None
        return replace(self, value=Fraction(self.value) * ours.size / theirs.size, role=other.role)


def _fraction(above: Fraction, below: Fraction, start: int, end: int, in_words: bool) -> Iterator[Quantity]:
    yield Quantity(above, "numerator", start, end, in_words)
    yield Quantity(below, "denominator", start, end, in_words)
    if below:
        yield Quantity(above / below, "share", start, end, in_words)


def _around_values(text: str, values: list[Value]) -> Iterator[Quantity]:
    taken = 0
    for value, following in zip(values, [*values[1:], None], strict=False):
        start = value.start
        end = value.end
        in_words = text[value.start].isalpha()
        if start < taken:
            continue
        if isinstance(value.value, str):
            yield Quantity(value.value, "text", start, end, False)
            continue
        if doubt := wording.doubtful(text, start):
            taken = start + len(doubt)
            yield Quantity(doubt, "text", start, taken, False)
            continue
        number = Fraction(value.value)
        if following and text[end : following.start] == "/" and not isinstance(following.value, str):
            taken = following.end
            yield from _fraction(number, Fraction(following.value), start, taken, False)
        elif in_words and (parts := _OF_PARTS.match(text, end)):
            yield from _fraction(number, Fraction(_PARTS[parts[1].lower()]), start, parts.end(), True)
        elif sign := _PERCENT.match(text, end):
            yield Quantity(number, "percent", start, sign.end(), in_words)
            yield Quantity(number / 100, "share", start, sign.end(), in_words)
        else:
            yield Quantity(number, "whole", start, end, in_words)


def _with_unit(text: str, found: Quantity, named: dict[int, units.Mention]) -> Quantity:
    """Attach the unit that follows a quantity.

    The unit of "half an hour" is the hour. "$5 an hour", "5 daily" and "5 m^2" have none.
    """
    gap = (_BEFORE_A_UNIT if found.role == "whole" else _BEFORE_A_UNIT_OF_A_PART).match(text, found.end)
    unit = named.get(gap.end()) if gap else None
    if not unit or unit.is_rate or _POWER.match(text, unit.end) or found.role == "text":
        return found
    return replace(found, named_unit=unit)


def find(text: str) -> list[Quantity]:
    """List a text's quantities in their order. The text must be in composed form."""
    values = [term for term in wording.terms(text) if isinstance(term, Value)]
    text = wording.with_plain_spaces(text)
    found = list(_around_values(text, values))
    taken = {at for each in found for at in range(*each.span)}
    for word in _IN_WORDS.finditer(text):
        if taken.isdisjoint(range(*word.span())):
            if word[3]:
                found.append(Quantity(Fraction(_TIMES[word[3].lower()]), "whole", *word.span(), True))
            else:
                found += _fraction(
                    Fraction(1), Fraction(_PARTS[(word[1] or word[2]).lower()]), *word.span(), True
                )
    named = {each.start: each for each in units.mentions(text)}
    return sorted((_with_unit(text, each, named) for each in found), key=lambda each: each.start)
