"""Pairing a question's quantities with an entry's, whatever their order and the words around them.

It only says which arguments the question would give. Whether it asks the same thing is judged afterwards.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvgraft_worker.library.matching import quantities, units
from kvgraft_worker.library.matching.programs import traits
from kvgraft_worker.library.matching.quantities import Quantity
from kvgraft_worker.library.matching.units import Unit

Span: TypeAlias = tuple[int, int]
Contexts: TypeAlias = Callable[[str, Sequence[Span]], NDArray[np.float32]]
"""A unit vector for what each span of a text stands for, whatever its value."""
_Likeness: TypeAlias = NDArray[np.float32]

MOST_QUANTITIES = 64
_FORBIDDEN = -1e6
_AT_CLAIMED_PLACE = 100
_WITH_CLAIMED_VALUE = 10
_COUNTS = {"whole", "numerator", "denominator"}


@dataclass(frozen=True, slots=True)
class Slot:
    """How one of a program's arguments was found in a question."""

    argument: int
    """Its place among the arguments, from zero."""
    entry: str
    """What the entry's question has there."""
    asked: str
    start: int
    """Where `asked` starts in the question."""


@dataclass(frozen=True, slots=True)
class Alignment:
    """One way in which a question gives an entry's arguments."""

    arguments: list[Any]
    slots: tuple[Slot, ...]
    restated: str
    """The entry's question, with the asked one's values."""


def exact(argument: object) -> Fraction | str | None:
    if isinstance(argument, str):
        return argument
    return Fraction(str(argument)) if type(argument) in (int, float) else None


def _locate(arguments: Sequence[Any], mentioned: list[Quantity]) -> dict[Quantity, int]:
    """Find the quantity that gives each argument, and return the arguments' places by quantity.

    Among equal values, digits come before words, and arguments follow the question's order.
    """
    located: dict[Quantity, int] = {}
    last = -1
    for place, argument in enumerate(arguments):
        if fitting := [q for q in mentioned if q.value == exact(argument) and q not in located]:
            chosen = min(fitting, key=lambda q: (q.in_words, q.start < last))
            located[chosen] = place
            last = chosen.start
    return located


def _as_argument(value: Fraction | str, example: Any, is_formula: bool) -> Any:
    """Convert a value to the kind that the program was verified on. Returns None if it cannot be."""
    if isinstance(value, str) or isinstance(example, str):
        return value if type(value) is type(example) else None
    if value < 0 <= example or abs(value) > 1e300:
        return None
    if value.denominator == 1:
        return int(value)
    return float(value) if is_formula or isinstance(example, float) else None


def _can_pair(stored: Quantity, asked: Quantity) -> bool:
    roles = {stored.role, asked.role}
    return (
        len(roles) == 1
        or (stored.value == asked.value and roles <= _COUNTS)
        or (
            roles == {"share", "whole"}
            and all(q.role == "share" or 0 < Fraction(q.value) < 1 for q in (stored, asked))
        )
    )


def _units_of(dimension: str, text: str, found: list[Quantity]) -> tuple[set[Unit], list[Unit]]:
    """Return all of a dimension's units that a text names and, in order, those that follow no quantity."""
    named = [each for each in units.mentions(text) if each.unit.dimension == dimension]
    attached = {q.named_unit for q in found}
    return {each.unit for each in named}, [each.unit for each in named if each not in attached]


def _is_crossed(pairs: dict[Quantity, Quantity]) -> bool:
    """Tell whether two dimensions are swapped, as when a time has a count's place and a count a time's."""
    differing = [(a.dimension, b.dimension) for a, b in pairs.items() if a.dimension != b.dimension]
    return bool({ours for ours, _ in differing} & {theirs for _, theirs in differing} - {None})


class _Aligner:
    """Pairs the quantities of an entry's stored question with those of an asked one.

    `mentioned` are the stored question's quantities, and `offered` are the asked one's. `located` maps those
    that are arguments to their places. `needed` are all that must find a partner.
    """

    def __init__(
        self, stored: str, arguments: Sequence[Any], program: str, may_vary: bool, asked: str
    ) -> None:
        self.stored = stored
        self.arguments = arguments
        self.asked = asked
        self.traits = traits(program)
        self.mentioned = quantities.find(stored)
        self.offered = quantities.find(asked)
        self.located = _locate(arguments, self.mentioned)
        # An argument that the question does not show may be derived from one that it does.
        self.may_vary = may_vary and self.traits.reads_any and len(self.located) == len(arguments)
        spans = {q.span for q in self.located}
        self.needed = [*self.located]
        for each in self.mentioned:
            is_part = each.role in _COUNTS - {"whole"} and any(
                q.span == each.span and q.role != "share" for q in self.located
            )
            is_fact = (
                each.span not in spans
                and not each.in_words
                and each.role not in _COUNTS - {"whole"} | {"percent"}
            )
            if each not in self.located and (is_part or is_fact):
                self.needed.append(each)

    def _is_free(self, stored: Quantity) -> bool:
        """Tell whether a quantity may change. One that the program does not read may be a constant in it."""
        place = self.located.get(stored)
        if place is not None and place not in self.traits.ignored:
            return self.may_vary
        is_constant = stored.value in {exact(each) for each in self.traits.constants}
        return self.may_vary and not is_constant and stored.value in {q.value for q in self.located}

    def by_context(self, contexts: Contexts) -> _Likeness:
        """Score each needed quantity against each offered one, by what the embedder says they stand for."""
        ours = contexts(self.stored, [q.span for q in self.needed])
        theirs = contexts(self.asked, [q.span for q in self.offered])
        return ours @ theirs.T

    def by_claim(self, slots: Sequence[Slot], arguments: Sequence[Any]) -> _Likeness:
        """Score pairs far higher where a quantity stands at the claimed place, or has the claimed value."""
        starts = {slot.argument: slot.start for slot in slots}
        claimed = {q.value: exact(arguments[place]) for q, place in self.located.items()}

        def likeness(stored: Quantity, asked: Quantity) -> int:
            if stored in self.located:
                is_at_its_place = starts.get(self.located[stored]) == asked.start
                return _AT_CLAIMED_PLACE if is_at_its_place else 0
            partner = self._as_partner(stored, asked)
            has_its_value = partner is not None and partner.value == claimed.get(stored.value)
            return _WITH_CLAIMED_VALUE if has_its_value else 0

        return np.array([[likeness(a, b) for b in self.offered] for a in self.needed], np.float32)

    def alignments(self, likeness: Callable[[], _Likeness]) -> Iterator[Alignment]:
        if max(len(self.mentioned), len(self.offered)) <= MOST_QUANTITIES:
            yield from filter(None, map(self._alignment, self._pairings(likeness)))

    def _pairings(self, likeness: Callable[[], _Likeness]) -> Iterator[dict[Quantity, Quantity]]:
        """Pair quantities by what each stands for: first keeping equal values together, then regardless."""
        from scipy.optimize import linear_sum_assignment

        if not self.needed:
            yield {}
            return
        if len(self.offered) < len(self.needed) - self._repeats() or not self.offered:
            return
        fitting = [[self._as_partner(a, b) for b in self.offered] for a in self.needed]
        allowed = np.array([[b is not None for b in row] for row in fitting])
        alike = likeness()
        equal = np.array(
            [
                [b is not None and a.value == b.value for b in row]
                for a, row in zip(self.needed, fitting, strict=True)
            ]
        )
        converted = np.array([[a.has_other_unit(b) for b in self.offered] for a in self.needed])
        in_digits = np.array([not b.in_words for b in self.offered])
        # A value that the entry only repeats need not be repeated.
        spare = np.diag([1.0 if self._is_repeat(a) else 0.0 for a in self.needed])
        for loyalty in (1.0, 0.01):
            gains = alike + loyalty * equal + 0.2 * in_digits - 0.2 * converted
            gains = np.where(allowed, gains, _FORBIDDEN)
            gains = np.hstack([gains, np.where(spare, -1.0, _FORBIDDEN)])
            rows, columns = linear_sum_assignment(gains, maximize=True)
            if gains[rows, columns].min() > _FORBIDDEN:
                chosen = ((r, c) for r, c in zip(rows, columns, strict=True) if c < len(self.offered))
                yield {self.needed[r]: partner for r, c in chosen if (partner := fitting[r][c])}

    def _as_partner(self, stored: Quantity, asked: Quantity) -> Quantity | None:
        """Return the asked quantity in the stored one's unit, if it may take its place."""
        found = asked.in_unit_of(stored)
        fits = found and _can_pair(stored, found) and (stored.value == found.value or self._is_free(stored))
        return found if fits else None

    def _units_suit(self, pairs: dict[Quantity, Quantity]) -> bool:
        """Tell whether only quantities' own units change. Those of rates and the answer are the program's."""
        converted = {a.dimension for a, b in pairs.items() if a.has_other_unit(b)}
        texts = (self.stored, self.mentioned), (self.asked, self.offered)
        for dimension in units.DIMENSIONS:
            (ours, our_loose), (theirs, their_loose) = (_units_of(dimension, *each) for each in texts)
            if {*our_loose} - {*their_loose} and {*their_loose} - {*our_loose}:
                return False
            if dimension in converted and (our_loose != their_loose or ours.isdisjoint(theirs)):
                return False
        return True

    def _is_repeat(self, stored: Quantity) -> bool:
        return stored not in self.located and stored.value in {q.value for q in self.located}

    def _repeats(self) -> int:
        return sum(map(self._is_repeat, self.needed))

    def _leaves_nothing_over(self, pairs: dict[Quantity, Quantity]) -> bool:
        """Tell whether each asked quantity is explained. One more is another operation or question."""
        used = {q.span for q in pairs.values()}
        paired = {q.span for q in pairs}
        known = {q.value for q in pairs.values()} | {q.value for q in self.mentioned if q.span not in paired}
        explained = {
            q.span
            for q in self.offered
            if q.role in ("whole", "share", "text") and (q.value in known or (q.in_words and q.value == 1))
        }
        return all(q.span in used | explained for q in self.offered)

    def _alignment(self, pairs: dict[Quantity, Quantity]) -> Alignment | None:
        arguments = list(self.arguments)
        changes = {(a.value, pairs[a].value) for a in self.located}
        if _is_crossed(pairs) or not (self._leaves_nothing_over(pairs) and self._units_suit(pairs)):
            return None
        if any(a.value != b.value and (a.value, b.value) not in changes for a, b in pairs.items()):
            return None
        for stored, place in self.located.items():
            if (value := pairs[stored].value) != stored.value:
                arguments[place] = _as_argument(value, arguments[place], self.traits.is_formula)
                if arguments[place] is None:
                    return None
        spans = {
            a: (a.span_with_unit, b.span_with_unit) if a.has_other_unit(b) else (a.span, b.span)
            for a, b in pairs.items()
        }
        sources = dict(spans[a] for a, b in pairs.items() if a.value != b.value or a.has_other_unit(b))
        # Both halves of a fraction must come from one fraction.
        if any(sources.get(ours, theirs) != theirs for ours, theirs in spans.values()):
            return None
        restated = self.stored
        for (start, end), source in sorted(sources.items(), reverse=True):
            restated = restated[:start] + self.asked[slice(*source)] + restated[end:]
        slots = (
            Slot(place, self.stored[slice(*spans[q][0])], self.asked[slice(*spans[q][1])], pairs[q].start)
            for q, place in self.located.items()
        )
        return Alignment(arguments, tuple(slots), restated)


def alignments(
    stored: str, arguments: Sequence[Any], program: str, asked: str, contexts: Contexts, *, may_vary: bool
) -> list[Alignment]:
    """List the ways in which an asked question gives a stored one's arguments.

    There is none if a quantity is missing or left over, and there are two if the values and their words
    disagree.
    """
    aligner = _Aligner(stored, arguments, program, may_vary, asked)
    found = list(aligner.alignments(lambda: aligner.by_context(contexts)))
    return list({each.restated: each for each in reversed(found)}.values())[::-1]


def is_possible(
    stored: str, own: Sequence[Any], program: str, asked: str, slots: Sequence[Slot], arguments: Sequence[Any]
) -> bool:
    """Tell whether `alignments` would give these slots and arguments, if its model paired quantities so."""
    aligner = _Aligner(stored, own, program, True, asked)
    return len(own) == len(arguments) and any(
        (found.slots, found.arguments) == (tuple(slots), list(arguments))
        for found in aligner.alignments(lambda: aligner.by_claim(slots, arguments))
    )
