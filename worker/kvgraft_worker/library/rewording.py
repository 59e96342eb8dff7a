"""Whether two questions have the same terms in another order, and then which values answer to which.

Whole phrases may move. What decides the meaning may not change: the words that touch, each value's label and
unit, what is asked and what is given, and the order of the given clauses.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise, permutations
from typing import Literal

from kvgraft_worker.library import wording
from kvgraft_worker.library.wording import Term, Value

_MOST_VALUES, _MOST_TERMS = 6, 120

# Words that carry no meaning of their own, by what they do to those on either side.
_BIND = {"a", "an", "the", "of", "its", "their", "her", "his", "my", "our", "all"}
_PART = {"at", "on", "for", "as", "to", "i", "me", "she", "he", "they", "can", "will", "would", "was", "were"}
_CUT = {"and", "if", "when", "that", "which", "so", "where", "then", "given"}
# Each starts a phrase, and binds only what follows it.
_LEADS = {"from", "to", "between", "after", "before", "among", "until", "without"}
# One question may leave these out, but not put one in place of another.
_OPTIONAL = {"take", "hold", "keep", "use", "convert", "write", "express", "need", "degree", "cost"}
_BEFORE_A_VALUE = {"number", "list", "word", "string", "is", "are"}
_PARTS = _PART | _OPTIONAL | wording.FILLERS
_ASKING = {"how", "what", "which", "count", "sum"}

_Join = Literal["tight", "loose", "none"]
_Role = Literal["asked", "given", "precision"]


@dataclass(frozen=True, slots=True)
class _Item:
    term: str | tuple[Value, ...]
    """A word, or a run of values."""
    join: _Join
    """To the item before."""
    clause: int
    role: _Role


class Reading:
    def __init__(self, question: str) -> None:
        self.items: list[_Item] = []
        self.optional: set[str] = set()
        for words, asks in wording.clauses(question):
            precision = _precision(words)
            if words[:1] and words[0] in _PART | {"in"} and words[1:2] in (["what"], ["which"]):
                words, asks = words[2:], True
            self._add(words, "asked" if asks or _ASKING & {*words[:3]} else "given")
            self._add(precision, "precision")
        self.runs = [item.term for item in self.items if isinstance(item.term, tuple)]

    def terms(self, runs: Sequence[tuple[Value, ...]]) -> list[Term]:
        """With `runs` in the places of its own."""
        given = iter(runs)
        return [
            t for item in self.items for t in (next(given) if isinstance(item.term, tuple) else [item.term])
        ]

    def _add(self, words: Sequence[Term], role: _Role) -> None:
        join: _Join = "none"
        clause = len(self.items)
        for last, word, following in zip([None, *words], words, [*words[1:], None], strict=False):
            earlier = self.items[-1] if join == "tight" else None
            if isinstance(word, Value) and earlier and isinstance(earlier.term, tuple) and last not in _BIND:
                self.items[-1] = replace(earlier, term=(*earlier.term, word))
            elif _binds(last, word, following):
                pass
            elif word in _CUT:
                join, clause = "none", len(self.items)
                role = "given" if word in ("if", "when", "given") else role
            elif word in _PARTS and not (word == "to" and isinstance(following, Value)):
                self.optional |= _OPTIONAL & {word}
                join = "none" if join == "none" else "loose"
            else:
                term = (word,) if isinstance(word, Value) else str(wording.stem(word))
                self.items.append(_Item(term, "loose" if earlier and word in _LEADS else join, clause, role))
                join = "tight"


def _binds(last: Term | None, word: Term, following: Term | None) -> bool:
    listed = word == "and" and isinstance(last, Value)
    return word in _BIND or (isinstance(following, Value) and (listed or word in _BEFORE_A_VALUE))


def _precision(words: list[Term]) -> list[Term]:
    """Takes out a phrase such as "rounded to 2 decimals", which means the same wherever it stands."""
    for at, (first, second) in enumerate(pairwise(words)):
        if (isinstance(first, Value) and second == "decimal") or first == "nearest":
            start, end = at, at + 2 + (words[at + 2 : at + 3] == ["place"])
            while start and words[start - 1] in ("the", "to", "round", "and", "correct"):
                start -= 1
            if words[start - 1 : start] == ["("] and words[end : end + 1] == [")"]:
                start, end = start - 1, end + 1
            del words[start:end]
            return [first, second]
    return []


class _Graph:
    """A reading in which each run of values goes by a number, so that two readings can be compared."""

    def __init__(self, reading: Reading, numbers: Sequence[int]) -> None:
        given = iter(numbers)
        self.items = reading.items
        self.names: list[Hashable] = [
            next(given) if isinstance(i.term, tuple) else i.term for i in self.items
        ]
        joined = list(zip(self.names, self.names[1:], self.items[1:], strict=False))
        self.tight = {(a, b) for a, b, item in joined if item.join == "tight"}
        self.links = {(a, b) for a, b, item in joined if item.join != "none"}
        self.units = Counter(b for a, b, item in joined if item.join == "tight" and isinstance(a, int))
        self.counts = Counter(self.names)

    def having(self, role: str) -> set[Hashable]:
        return {name for name, item in zip(self.names, self.items, strict=True) if item.role == role}

    def around(self, number: int) -> set[Hashable]:
        return {a for a, b in self.links if b == number} | {b for a, b in self.tight if a == number}

    def given_clauses(self) -> dict[Hashable, int]:
        pairs = zip(self.names, self.items, strict=True)
        return {name: item.clause for name, item in pairs if item.role == "given" and self.counts[name] == 1}


def _same_terms(a: _Graph, b: _Graph) -> bool:
    """A unit need not be repeated after each value."""
    return a.counts.keys() == b.counts.keys() and all(
        count == b.counts[name] or count - a.units[name] == b.counts[name] - b.units[name]
        for name, count in a.counts.items()
    )


def _same_neighbours(a: _Graph, b: _Graph) -> bool:
    """A word may gain or lose a neighbour, but not trade one for another. A sign keeps both of its own."""
    for side in (0, 1):
        ours, theirs = defaultdict(set), defaultdict(set)
        for graph, found in ((a, ours), (b, theirs)):
            for pair in graph.tight:
                found[pair[side]].add(pair[1 - side])
        if any(not (ours[name] <= theirs[name] or theirs[name] <= ours[name]) for name in list(ours)):
            return False
    signs = {name for name in a.counts if isinstance(name, str) and not name.isalnum()}
    turned = any((y, x) in b.tight - a.tight for x, y in a.tight - b.tight)
    return not turned and not any(signs & {*pair} for pair in a.tight ^ b.tight)


def _nothing_is_swapped(a: _Graph, b: _Graph) -> bool:
    lost, gained = a.links - b.links, b.links - a.links
    crossed = any({(w, z), (y, x)} <= gained for (w, x), (y, z) in combinations(lost, 2))
    differences = [(x, y) for x, y in zip(a.names, b.names, strict=False) if x != y]
    transposed = len(differences) == 2 and differences[0] == differences[1][::-1]
    asked_instead = [(x.having("asked") - y.having("asked")) & y.having("given") for x, y in ((a, b), (b, a))]
    return not (crossed or transposed or all(asked_instead))


def _same_sequence(a: _Graph, b: _Graph) -> bool:
    """What is given may be steps, or events, whose order matters."""
    ours, theirs = a.given_clauses(), b.given_clauses()
    pairs = combinations(ours.keys() & theirs.keys(), 2)
    return all((ours[x] - ours[y]) * (theirs[x] - theirs[y]) >= 0 for x, y in pairs)


def alignments(stored: Reading, asked: Reading) -> Iterator[list[tuple[Value, ...]]]:
    """Each way in which the asked question's runs of values can stand for the stored one's, in its order."""
    count = len(stored.runs)
    substituted = stored.optional - asked.optional and asked.optional - stored.optional
    if substituted or not 0 < count == len(asked.runs) <= _MOST_VALUES or len(asked.items) > _MOST_TERMS:
        return
    a = _Graph(stored, range(count))
    if a.counts.keys() != _Graph(asked, range(count)).counts.keys():
        return
    plain = [name for name in a.having("asked") | a.having("given") if isinstance(name, int)]
    lone = plain[0] if len(plain) == 1 else None  # It cannot be taken for another.
    for numbers in permutations(range(count)):
        b = _Graph(asked, numbers)
        anchored = all(a.around(number) & b.around(number) for number in numbers if number != lone)
        checks = (_same_terms, _same_neighbours, _nothing_is_swapped, _same_sequence)
        if (
            anchored
            and a.having("precision") == b.having("precision")
            and all(check(a, b) for check in checks)
        ):
            yield [asked.runs[numbers.index(number)] for number in range(count)]
