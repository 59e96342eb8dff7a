"""The chunks that nothing needs."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.rpc.calls import Right
from kvgraft_registry.base.access import EVERY, Caller
from kvgraft_registry.base.settings import LONGEST_LEASE_SECONDS
from kvgraft_registry.catalog import totals
from kvgraft_registry.catalog.chunks import REFERS
from kvgraft_registry.catalog.database import Database, Transaction, now
from kvgraft_registry.catalog.key_versions import DOOMED
from kvgraft_registry.catalog.schema import (
    State,
    artifact_chunks,
    leases,
    objects,
    sessions,
)

BATCH = 500
_WINDOW = 20_000
UNNEEDED = (objects.c.state != State.LIVE.value) | ~sa.exists().where(REFERS)
_UNLEASED = ~sa.exists().where(leases.c.key == objects.c.key)


def unleased_now(db: Transaction, key: sa.Column[str] = objects.c.key) -> sa.ColumnElement[bool]:
    time = now(db)
    held = (leases.c.key == key) & (leases.c.session == sessions.c.id) & (sessions.c.expires_at > time)
    return ~sa.exists().where(held)


def _administered(caller: Caller, column: sa.Column[str]) -> sa.ColumnElement[bool]:
    if caller.can(Right.ADMIN, EVERY):
        return sa.true()
    return column.in_([name for name, right in caller.grants.items() if right is Right.ADMIN])


def candidates(
    database: Database, caller: Caller, after: str, *, dry_run: bool
) -> tuple[list[Any], str | None]:
    """The next objects that nothing needs, and the key to go on from, if any. Its work is bounded."""
    with database.read() as db:
        later = sa.select(objects.c.key).where(objects.c.key > after).order_by(objects.c.key)
        end = db.execute(later.offset(_WINDOW - 1).limit(1)).scalar()
        query = later.with_only_columns(objects).where(
            UNNEEDED,
            unleased_now(db) if dry_run else _UNLEASED,
            _administered(caller, objects.c.namespace),
        )
        rows = list(db.execute((query.where(objects.c.key <= end) if end else query).limit(BATCH)))
    return rows, rows[-1].key if len(rows) == BATCH else end


def doom(database: Database, keys: Collection[str]) -> list[Any]:
    with database.write() as db:
        # Whatever is locked is in use. The second statement sees all that was committed before the lock.
        free = sa.select(objects.c.key).where(objects.c.key.in_(keys)).with_for_update(skip_locked=True)
        return doom_locked(db, db.execute(free).scalars().all())


def doom_locked(db: Transaction, keys: Collection[str]) -> list[Any]:
    rows = db.execute(sa.select(objects).where(objects.c.key.in_(keys), UNNEEDED, _UNLEASED)).all()
    doomed = objects.c.key.in_([row.key for row in rows])
    db.execute(sa.update(objects).where(doomed).values(DOOMED))
    totals.subtract_unneeded(db, (row for row in rows if row.state == State.LIVE))
    return list(rows)


def would_go_with(db: Transaction, batch: Collection[int], leaving: set[int]) -> Iterator[Any]:
    """The objects that only `leaving` artifacts need. Each is found with the last of those that holds it."""
    ours = artifact_chunks.alias()
    sharers = sa.select(artifact_chunks.c.artifact).where(REFERS).correlate(objects, ours)
    query = (
        sa.select(
            objects, sharers.where(artifact_chunks.c.artifact < ours.c.artifact).exists().label("shared")
        )
        .join(ours, (ours.c.namespace == objects.c.namespace) & (ours.c.digest == objects.c.digest))
        .where(ours.c.artifact.in_(batch), objects.c.state == State.LIVE.value, unleased_now(db))
        .where(~sharers.where(artifact_chunks.c.artifact > ours.c.artifact).exists())
    )
    for row in db.execute(query).all():
        holders = sa.select(artifact_chunks.c.artifact).where(
            artifact_chunks.c.namespace == row.namespace, artifact_chunks.c.digest == row.digest
        )
        if not row.shared or leaving.issuperset(db.execute(holders).scalars()):
            yield row


def expire_sessions(db: Transaction, time: float) -> None:
    db.execute(sa.delete(sessions).where(sessions.c.expires_at <= time))


def shorten_sessions(db: Transaction, lease_seconds: float) -> None:
    """Give one more lease to the sessions that a fast clock has renewed for longer than any lease can be."""
    time = now(db)
    too_long = sessions.c.expires_at > time + LONGEST_LEASE_SECONDS
    db.execute(sa.update(sessions).where(too_long).values(expires_at=time + lease_seconds))


def still_needed(db: Transaction, keys: Collection[str]) -> Sequence[Any]:
    """The doomed ones among some objects, whose chunk an artifact needs and has no other object."""
    other = objects.alias()
    is_replaced = sa.exists().where(
        other.c.namespace == objects.c.namespace,
        other.c.digest == objects.c.digest,
        other.c.state == State.LIVE.value,
    )
    query = sa.select(objects).where(objects.c.key.in_(keys), objects.c.state == State.DOOMED.value)
    return db.execute(query.where(sa.exists().where(REFERS), ~is_replaced)).all()


def drop_rows(db: Transaction, keys: Collection[str]) -> None:
    db.execute(sa.delete(objects).where(objects.c.key.in_(keys)))


def known_keys(db: Transaction, keys: Collection[str]) -> set[str]:
    return set(db.execute(sa.select(objects.c.key).where(objects.c.key.in_(keys))).scalars())
