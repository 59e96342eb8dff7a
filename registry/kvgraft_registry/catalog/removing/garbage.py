"""The chunks that nothing needs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from kvgraft.rpc.calls import Right
from kvgraft_registry.base.access import EVERY, Caller
from kvgraft_registry.base.settings import LONGEST_LEASE_SECONDS
from kvgraft_registry.catalog import totals
from kvgraft_registry.catalog.conditions import IS_NEEDED, REFERS
from kvgraft_registry.catalog.database import Condition, Database, Transaction, fetch_all, now
from kvgraft_registry.catalog.key_versions import DOOMED
from kvgraft_registry.catalog.records import ObjectRow
from kvgraft_registry.catalog.schema import State, artifact_chunks, leases, objects, sessions

BATCH = 500
_WINDOW = 20_000

IS_UNNEEDED = (objects.c.state != State.LIVE.value) | ~IS_NEEDED
"""No artifact would read an object."""
_HAS_NO_LEASE = ~sa.exists().where(leases.c.key == objects.c.key)


@dataclass(frozen=True, slots=True)
class _HeldObject(ObjectRow):
    """An object of an artifact."""

    is_shared: bool
    """Whether an earlier artifact lists its chunk too."""


def unleased_now(db: Transaction, key: sa.Column[str] = objects.c.key) -> Condition:
    """Return the condition that no unexpired session holds the object of a key."""
    return ~sa.exists().where(
        leases.c.key == key, leases.c.session == sessions.c.id, sessions.c.expires_at > now(db)
    )


def window_after(db: Transaction, after: str) -> tuple[Condition, str | None]:
    """Return the condition that picks the next run of objects, and its last key if there may be more.

    A scan goes run by run, so that its work is bounded however few objects it finds.
    """
    is_later = objects.c.key > after
    later_keys = sa.select(objects.c.key).where(is_later).order_by(objects.c.key)
    last = db.execute(later_keys.offset(_WINDOW - 1).limit(1)).scalar()
    if last is None:
        return is_later, None
    return is_later & (objects.c.key <= last), last


def _is_administered_by(caller: Caller) -> Condition:
    if caller.can(Right.ADMIN, EVERY):
        return sa.true()
    return objects.c.namespace.in_([name for name, right in caller.grants.items() if right is Right.ADMIN])


def candidates(
    database: Database, caller: Caller, after: str, *, dry_run: bool
) -> tuple[list[ObjectRow], str | None]:
    """Return the next objects that nothing needs, and the key to go on from, if any."""
    with database.read() as db:
        is_in_window, end_of_window = window_after(db, after)
        # A real collection has removed the expired sessions by now.
        is_unleased = unleased_now(db) if dry_run else _HAS_NO_LEASE
        query = sa.select(objects).where(is_in_window, IS_UNNEEDED, is_unleased, _is_administered_by(caller))
        rows = fetch_all(db, ObjectRow, query.order_by(objects.c.key).limit(BATCH))
    if len(rows) == BATCH:
        return rows, rows[-1].key
    return rows, end_of_window


def doom(database: Database, keys: Collection[str]) -> list[ObjectRow]:
    """Doom those of some objects that nothing needs, leases or has locked, and return them."""
    with database.write() as db:
        # Whatever is locked is in use. The second statement sees all that was committed before the lock.
        free = sa.select(objects.c.key).where(objects.c.key.in_(keys)).with_for_update(skip_locked=True)
        return doom_locked(db, db.execute(free).scalars().all())


def doom_locked(db: Transaction, keys: Collection[str], *, is_counted: bool = True) -> list[ObjectRow]:
    """Doom those that nothing needs or leases, among objects that the caller has locked, and return them.

    Unless it `is_counted` here, the caller must change the day's totals.
    """
    query = sa.select(objects).where(objects.c.key.in_(keys), IS_UNNEEDED, _HAS_NO_LEASE)
    rows = fetch_all(db, ObjectRow, query)
    db.execute(sa.update(objects).where(objects.c.key.in_([row.key for row in rows])).values(DOOMED))
    if is_counted:
        totals.subtract_unneeded(db, (row for row in rows if row.state == State.LIVE))
    return rows


def would_go_with(db: Transaction, batch: Collection[int], leaving: set[int]) -> Iterator[ObjectRow]:
    """Yield the objects of a batch of artifacts that only `leaving` artifacts need.

    Each comes with the last artifact that lists it, so that it is counted in only one batch.
    """
    ours = artifact_chunks.alias()
    sharers = sa.select(artifact_chunks.c.artifact).where(REFERS).correlate(objects, ours)
    has_earlier_sharer = sharers.where(artifact_chunks.c.artifact < ours.c.artifact).exists()
    has_later_sharer = sharers.where(artifact_chunks.c.artifact > ours.c.artifact).exists()
    query = (
        sa.select(objects, has_earlier_sharer.label("is_shared"))
        .join(ours, (ours.c.namespace == objects.c.namespace) & (ours.c.digest == objects.c.digest))
        .where(ours.c.artifact.in_(batch), objects.c.state == State.LIVE.value)
        .where(unleased_now(db), ~has_later_sharer)
    )
    for row in fetch_all(db, _HeldObject, query):
        holders = sa.select(artifact_chunks.c.artifact).where(
            artifact_chunks.c.namespace == row.namespace, artifact_chunks.c.digest == row.digest
        )
        if not row.is_shared or leaving.issuperset(db.execute(holders).scalars()):
            yield row


def expire_sessions(db: Transaction, time: float) -> None:
    db.execute(sa.delete(sessions).where(sessions.c.expires_at <= time))


def shorten_sessions(db: Transaction, lease_seconds: float) -> None:
    """Give one more lease to the sessions that a fast clock has renewed for longer than any lease can be."""
    time = now(db)
    lasts_too_long = sessions.c.expires_at > time + LONGEST_LEASE_SECONDS
    db.execute(sa.update(sessions).where(lasts_too_long).values(expires_at=time + lease_seconds))


def still_needed(db: Transaction, keys: Collection[str]) -> list[ObjectRow]:
    """Return the doomed ones among some objects, whose chunk an artifact needs and has no other object."""
    other = objects.alias()
    is_replaced = sa.exists().where(
        other.c.namespace == objects.c.namespace,
        other.c.digest == objects.c.digest,
        other.c.state == State.LIVE.value,
    )
    doomed = sa.select(objects).where(objects.c.key.in_(keys), objects.c.state == State.DOOMED.value)
    return fetch_all(db, ObjectRow, doomed.where(IS_NEEDED, ~is_replaced))


def drop_rows(db: Transaction, keys: Collection[str]) -> None:
    db.execute(sa.delete(objects).where(objects.c.key.in_(keys)))


def known_keys(db: Transaction, keys: Collection[str]) -> set[str]:
    """Return those of some keys that have a row."""
    return set(db.execute(sa.select(objects.c.key).where(objects.c.key.in_(keys))).scalars())
