"""Finding the entry that a question asks for, and the arguments that it gives. No language model runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvgraft_worker.library.matching import alignment, answers, meaning, template, wording
from kvgraft_worker.library.matching.alignment import Slot
from kvgraft_worker.library.storage.index import Corrections, Entry, Index, Wording
from kvgraft_worker.library.workspace import Workspace

_CANDIDATES, _NOT_FAR = 3, 0.6


@dataclass(frozen=True, slots=True)
class Match:
    entry: Entry
    arguments: list[Any]
    confidence: float | None = None
    """None if it is proved."""
    slots: tuple[Slot, ...] = ()
    judge: str = ""
    """Who says that it asks the same thing."""
    wording: Wording | None = None
    """The correction that says so."""


def nearest(space: Workspace, current: Index, question: str, least_cosine: float = -1) -> list[Entry]:
    entries = list(current.entries.values())
    found = space.router.nearest(current, question, space.embedder(current), "entries") if entries else []
    return [entries[each.place] for each in found if each.cosine >= least_cosine]


def is_worded_as(stored: str, asked: str) -> bool:
    """With any values."""
    ours, theirs = (
        [term if isinstance(term, str) else 0 for term in wording.terms(text)] for text in (stored, asked)
    )
    return ours == theirs


def bars(miss: str, entry: Entry, question: str) -> bool:
    """A near miss holds for any values, unless only its values set it apart from the entry's question."""
    if is_worded_as(entry.question, miss):
        return wording.terms(miss) == wording.terms(question)
    return is_worded_as(miss, question)


def _evidence_for(match: Match) -> tuple[bool, int]:
    """An entry with these very values comes first, and then the one with the most examples."""
    return match.arguments == match.entry.values, len(match.entry.problem.examples)


def _proved(entries: list[Entry], question: str) -> Match | None:
    bound = [(e, template.arguments_for(e.question, e.values, question, e.program)) for e in entries]
    fitting = [
        Match(e, values) for e, values in bound if values is not None and (values == e.values or e.transfers)
    ]
    return max(fitting, key=_evidence_for, default=None)


def aligned(
    space: Workspace, current: Index, entry: Entry, stored: str, values: list[Any], question: str
) -> list[alignment.Alignment]:
    contexts = space.embedder(current).contexts
    return alignment.alignments(stored, values, entry.program, question, contexts, may_vary=entry.is_general)


def _corrected(space: Workspace, current: Index, notes: Corrections, question: str) -> Iterator[Match]:
    """By a wording that a caller has vouched for."""
    for known in notes.wordings:
        entry = current.entries.get(known.entry)
        if entry and known.program == entry.digests()["program"]:
            values = template.arguments_for(known.question, known.values, question, entry.program)
            if values is not None and (values == known.values or entry.transfers):
                found = aligned(space, current, entry, known.question, known.values, question)
                slots = next((each.slots for each in found if each.arguments == values), ())
                yield Match(entry, values, 1.0, slots, "a correction", known)


def _is_reversed(entry: Entry, arguments: list[Any]) -> bool:
    """It gives as a new fact what the entry works out, so it probably asks for one of the entry's facts."""
    changed = [new for old, new in zip(entry.values, arguments, strict=True) if new != old]
    return len(changed) == 1 and answers.same(answers.written(changed[0]), entry.answer)


def _by_meaning(
    space: Workspace, current: Index, entries: list[Entry], question: str, threshold: float
) -> Iterator[Match]:
    for entry in entries:
        for found in aligned(space, current, entry, entry.question, entry.values, question):
            # The judge reads past case and commas.
            if _is_reversed(entry, found.arguments) or wording.differ_in_small_print(
                question, found.restated
            ):
                continue
            if judge := space.judge(current):
                confidence = meaning.sameness(question, found.restated, judge.entails, threshold)
                if confidence >= threshold:
                    yield Match(entry, found.arguments, round(confidence, 4), found.slots, judge.name)


def find(space: Workspace, question: str, threshold: float | None) -> Match | None:
    """Without a threshold, only what is proved."""
    version, table = space.store.version(), space.entry_table
    for own in table.with_question(version, question):
        if template.arguments_for(own.question, own.values, question) == own.values:
            return Match(own, own.values)
    notes = space.store.corrections()

    def is_allowed(entry: Entry) -> bool:
        return not any(m.entry == entry.id and bars(m.question, entry, question) for m in notes.near_misses)

    alike = [*filter(is_allowed, table.of_the_same_shape(version, question))]
    if (proved := _proved(alike, question)) or threshold is None:
        return proved
    current = space.store.load()
    if corrected := next(
        (m for m in _corrected(space, current, notes, question) if is_allowed(m.entry)), None
    ):
        return corrected
    if not space.has_judge(current):
        return None
    near = [*filter(is_allowed, nearest(space, current, question, _NOT_FAR))]
    found = _by_meaning(space, current, near[:_CANDIDATES], question, threshold)
    return max(found, key=lambda match: match.confidence or 0, default=None)


def is_absurd(question: str, entry: Entry, output: str) -> bool:
    """Whether the answer is a negative count, which speaks against a match by meaning."""
    is_negative = re.match(r"-\d", output) and not entry.answer.startswith("-")
    return bool(is_negative and re.search(r"\bhow many\b", question, re.IGNORECASE))
