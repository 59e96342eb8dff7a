"""Remembering a caller's word that a question is an entry's, or is not."""

import json
from collections.abc import Sequence
from typing import Any

from kvgraft.base import limits
from kvgraft.errors import InvalidInput, NotFound
from kvgraft_worker.library import finding, problems
from kvgraft_worker.library.storage import index
from kvgraft_worker.library.storage.index import Corrections, Index, LibraryEntry, NearMiss, Wording
from kvgraft_worker.library.workspace import Workspace


def _arguments(
    space: Workspace, current: Index, entry: LibraryEntry, question: str, given: Sequence[Any] | None
) -> list[Any]:
    if given is None:
        found = finding.aligned(space, current, entry, entry.question, entry.values, question)
        if len(found) != 1:
            raise InvalidInput(
                f"it is not clear which values this gives: pass arguments like {entry.arguments:.80}"
            )
        [guess] = found
        # Nothing judges a correction, so two new values could take each other's place unnoticed.
        if sum(1 for old, new in zip(entry.values, guess.arguments, strict=True) if old != new) > 1:
            raise InvalidInput(
                f"it is not clear which value is which: pass arguments. {json.dumps(guess.arguments):.80} "
                f"would mean {guess.restated!r:.300}"
            )
        return guess.arguments
    values = problems.as_list(given, "arguments")
    if len(values) != len(entry.values):
        raise InvalidInput(f"the entry {entry.id} takes arguments like {entry.arguments:.80}")
    if values != entry.values and not entry.is_general:
        raise InvalidInput(f"the entry {entry.id} was verified only for {entry.arguments:.80}")
    return values


def correct(
    space: Workspace, question: str, name: str, *, same: bool, arguments: Sequence[Any] | None
) -> list[Any] | None:
    """Record that a question asks the same as an entry, or does not.

    A later correction of the same wording replaces an earlier one.
    """
    current = space.store.load()
    if not (entry := current.entries.get(name)):
        raise NotFound(f"the library {space.store.name} has no entry {name!r:.100}")
    if not same and (arguments is not None or index.entry_id(question) == entry.id):
        raise InvalidInput("a near miss has no arguments, and is not the entry's own question")
    values = _arguments(space, current, entry, question, arguments) if same else None

    def change(old: Corrections) -> Corrections:
        def is_replaced(known: Wording | NearMiss) -> bool:
            if isinstance(known, NearMiss):
                return known.entry == name and finding.bars(known.question, entry, question)
            return (known.entry == name or same) and finding.is_worded_as(known.question, question)

        wordings = [known for known in old.wordings if not is_replaced(known)]
        misses = [known for known in old.near_misses if not is_replaced(known)]
        if same:
            wordings.append(
                Wording(name, question, json.dumps(values, ensure_ascii=False), entry.digests()["program"])
            )
        else:
            misses.append(NearMiss(name, question))
        limits.require_at_most(
            index.MOST_CORRECTIONS, len(wordings) + len(misses), "corrections in a library"
        )
        return Corrections(index.FORMAT, tuple(wordings), tuple(misses))

    space.store.update_corrections(change)
    return values
