"""Finding the entry that a question asks for, and the arguments that it gives. No language model runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvgraft_worker.library.matching import alignment, answers, meaning, template, wording
from kvgraft_worker.library.matching.alignment import Slot
from kvgraft_worker.library.storage.index import Corrections, Index, LibraryEntry, Wording
from kvgraft_worker.library.workspace import Workspace

# The judge reads only this many entries, and only those with at least this cosine.
_CANDIDATES = 3
_NOT_FAR = 0.6


@dataclass(frozen=True, slots=True)
class EntryMatch:
    """An entry that a question asks for, with the arguments that the question gives it."""

    entry: LibraryEntry
    arguments: list[Any]
    confidence: float | None = None
    """How sure the judge is. None if the match is proved."""
    slots: tuple[Slot, ...] = ()
    judge: str = ""
    """Who says that it asks the same thing."""
    wording: Wording | None = None
    """The correction that says so."""


def nearest(space: Workspace, current: Index, question: str, least_cosine: float = -1) -> list[LibraryEntry]:
    """List the entries that a question is near to, nearest first."""
    entries = list(current.entries.values())
    found = space.router.nearest(current, question, space.embedder(current), "entries") if entries else []
    return [entries[each.place] for each in found if each.cosine >= least_cosine]


def is_worded_as(stored: str, asked: str) -> bool:
    """Tell whether two questions have the same words, whatever their values."""
    return _without_values(stored) == _without_values(asked)


def _without_values(question: str) -> list[str | None]:
    return [term if isinstance(term, str) else None for term in wording.terms(question)]


def bars(miss: str, entry: LibraryEntry, question: str) -> bool:
    """Tell whether a recorded near miss bars an entry from answering a question.

    A near miss holds for any values, unless only its values set it apart from the entry's question.
    """
    if is_worded_as(entry.question, miss):
        return wording.terms(miss) == wording.terms(question)
    return is_worded_as(miss, question)


def _evidence_for(match: EntryMatch) -> tuple[bool, int]:
    """Rank a match: an entry with these very values is best, and then the one with the most examples."""
    return match.arguments == match.entry.values, len(match.entry.problem.examples)


def _proved(entries: list[LibraryEntry], question: str) -> EntryMatch | None:
    bound = [(e, template.arguments_for(e.question, e.values, question, e.program)) for e in entries]
    fitting = [
        EntryMatch(e, values)
        for e, values in bound
        if values is not None and (values == e.values or e.transfers)
    ]
    return max(fitting, key=_evidence_for, default=None)


def aligned(
    space: Workspace, current: Index, entry: LibraryEntry, stored: str, values: list[Any], question: str
) -> list[alignment.Alignment]:
    contexts = space.embedder(current).contexts
    return alignment.alignments(stored, values, entry.program, question, contexts, may_vary=entry.is_general)


def _corrected(space: Workspace, current: Index, notes: Corrections, question: str) -> Iterator[EntryMatch]:
    """Yield the matches by a wording that a caller has vouched for."""
    for known in notes.wordings:
        entry = current.entries.get(known.entry)
        if entry and known.program == entry.digests()["program"]:
            values = template.arguments_for(known.question, known.values, question, entry.program)
            if values is not None and (values == known.values or entry.transfers):
                found = aligned(space, current, entry, known.question, known.values, question)
                slots = next((each.slots for each in found if each.arguments == values), ())
                yield EntryMatch(entry, values, 1.0, slots, "a correction", known)


def _is_reversed(entry: LibraryEntry, arguments: list[Any]) -> bool:
    """Tell whether a question gives as a new fact what the entry works out.

    It then probably asks for one of the entry's facts.
    """
    changed = [new for old, new in zip(entry.values, arguments, strict=True) if new != old]
    return len(changed) == 1 and answers.same(answers.written(changed[0]), entry.answer)


def _by_meaning(
    space: Workspace, current: Index, entries: list[LibraryEntry], question: str, threshold: float
) -> Iterator[EntryMatch]:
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
                    yield EntryMatch(entry, found.arguments, round(confidence, 4), found.slots, judge.name)


def find(space: Workspace, question: str, threshold: float | None) -> EntryMatch | None:
    """Find the entry that a question asks for. Without a threshold, only a proved match counts."""
    version = space.store.version()
    table = space.entry_table
    for own in table.with_question(version, question):
        if template.arguments_for(own.question, own.values, question) == own.values:
            return EntryMatch(own, own.values)
    notes = space.store.corrections()

    def is_allowed(entry: LibraryEntry) -> bool:
        return not any(m.entry == entry.id and bars(m.question, entry, question) for m in notes.near_misses)

    alike = [*filter(is_allowed, table.of_the_same_shape(version, question))]
    proved = _proved(alike, question)
    if proved or threshold is None:
        return proved
    current = space.store.load()
    for corrected in _corrected(space, current, notes, question):
        if is_allowed(corrected.entry):
            return corrected
    if not space.has_judge(current):
        return None
    near = [*filter(is_allowed, nearest(space, current, question, _NOT_FAR))]
    found = _by_meaning(space, current, near[:_CANDIDATES], question, threshold)
    return max(found, key=lambda match: match.confidence or 0, default=None)


def is_absurd(question: str, entry: LibraryEntry, output: str) -> bool:
    """Tell whether the answer is a negative count, which speaks against a match by meaning."""
    is_negative = re.match(r"-\d", output) and not entry.answer.startswith("-")
    return bool(is_negative and re.search(r"\bhow many\b", question, re.IGNORECASE))
