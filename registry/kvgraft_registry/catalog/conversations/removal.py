"""Removing turns. Whoever does it holds the namespace's settings alone.

A turn expires only once it has no children, so the turns before a stored one are always there.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import totals
from kvgraft_registry.catalog.conversations import packs
from kvgraft_registry.catalog.conversations.settings import SettingsRow
from kvgraft_registry.catalog.conversations.turns import change_children, is_of_caller
from kvgraft_registry.catalog.database import (
    Condition,
    Query,
    Transaction,
    batches,
    fetch_all,
    has_rows,
    select_fields,
)
from kvgraft_registry.catalog.schema import turn_packs, turns

_BATCH = 500


@dataclass(frozen=True, slots=True)
class _Link:
    """A turn, and how it hangs in its conversation."""

    id: int
    parent: Digest | None
    children: int


def _select(where: Condition) -> Query:
    return select_fields(_Link, turns).where(where)


def _is_cleared(settings: SettingsRow) -> Condition:
    return (turns.c.namespace == settings.namespace) & (turns.c.id <= settings.cleared_to)


def _has_expired(settings: SettingsRow, time: float) -> Condition:
    is_old = turns.c.stored_at < time - settings.keep_seconds
    return (turns.c.namespace == settings.namespace) & (turns.c.children == 0) & is_old


def _remove(db: Transaction, namespace: str, going: Sequence[_Link]) -> int:
    """Remove turns with their packs, and return the stored bytes of those."""
    size = 0
    for numbers in batches(link.id for link in going):
        size += packs.drop(db, namespace, turn_packs.c.turn.in_(numbers))
        db.execute(sa.delete(turns).where(turns.c.id.in_(numbers)))
    return size


def count_freed(db: Transaction, namespace: str, size: int) -> None:
    totals.add(db, namespace, {totals.STORED_BYTES: -size, totals.NEEDED_BYTES: -size})


def is_due(db: Transaction, settings: SettingsRow, time: float) -> bool:
    """Tell whether a namespace has turns that were cleared, or have expired by `time`."""
    return has_rows(db, _select(_is_cleared(settings))) or has_rows(db, _select(_has_expired(settings, time)))


def remove_some_due(db: Transaction, settings: SettingsRow, time: float) -> None:
    """Remove a batch of the turns that were cleared, or have expired by `time`."""
    going = fetch_all(db, _Link, _select(_is_cleared(settings)).limit(_BATCH))
    if not going:
        expired = _select(_has_expired(settings, time))
        generation = fetch_all(db, _Link, expired.limit(_BATCH))
        while generation and len(going) < _BATCH:
            going += generation
            lost = Counter(link.parent for link in generation if link.parent)
            change_children(db, settings.namespace, {parent: -count for parent, count in lost.items()})
            generation = fetch_all(db, _Link, expired.where(turns.c.digest.in_(lost)))
    count_freed(db, settings.namespace, _remove(db, settings.namespace, going))


def remove_caller(db: Transaction, settings: SettingsRow, name: Digest) -> pb.EraseConversationsResponse:
    """Remove every turn of each caller that gave a name. `count_freed` is still to be called."""
    going = fetch_all(db, _Link, _select(is_of_caller(settings, name)))
    return pb.EraseConversationsResponse(
        conversations=sum(1 for link in going if not link.children),
        turns=len(going),
        stored_bytes=_remove(db, settings.namespace, going),
    )
