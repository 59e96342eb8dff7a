"""What a collection removes: artifacts that retention lets go, and chunks that nothing needs."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import sqlalchemy as sa

from kvgraft.formats.reference import LIBRARY_PREFIX
from kvgraft_registry.base.access import EVERY, Caller, Right
from kvgraft_registry.catalog import reads
from kvgraft_registry.catalog.database import Database, Transaction, batches, now
from kvgraft_registry.catalog.schema import (
    State,
    artifact_chunks,
    artifacts,
    immutable_tags,
    leases,
    names,
    objects,
    sessions,
    tags,
)

BATCH = 500
_REFERS = (artifact_chunks.c.namespace == objects.c.namespace) & (
    artifact_chunks.c.digest == objects.c.digest
)
_UNNEEDED = (objects.c.state != State.LIVE.value) | ~sa.exists().where(_REFERS)
_UNLEASED = ~sa.exists().where(leases.c.key == objects.c.key)


def _unleased_at(time: float) -> sa.ColumnElement[bool]:
    held = (
        (leases.c.key == objects.c.key) & (leases.c.session == sessions.c.id) & (sessions.c.expires_at > time)
    )
    return ~sa.exists().where(held)


def _administered(caller: Caller, column: sa.Column[str]) -> sa.ColumnElement[bool]:
    if caller.can(Right.ADMIN, EVERY):
        return sa.true()
    return column.in_([name for name, right in caller.grants.items() if right is Right.ADMIN])


def _batches_where(
    database: Database, caller: Caller, condition: sa.ColumnElement[bool]
) -> Iterator[list[Any]]:
    query = sa.select(objects).where(condition, _administered(caller, objects.c.namespace))
    after = ""
    while True:
        with database.read() as db:
            rows = db.execute(query.where(objects.c.key > after).order_by(objects.c.key).limit(BATCH)).all()
        if not rows:
            return
        yield list(rows)
        after = rows[-1].key


def candidates(database: Database, caller: Caller) -> Iterator[list[Any]]:
    return _batches_where(database, caller, _UNNEEDED & _UNLEASED)


def doom(database: Database, keys: Collection[str]) -> list[Any]:
    with database.write() as db:
        # Whatever is locked is in use. The second statement sees all that was committed before the lock.
        free = sa.select(objects.c.key).where(objects.c.key.in_(keys)).with_for_update(skip_locked=True)
        locked = db.execute(free).scalars().all()
        doom = sa.update(objects).where(objects.c.key.in_(locked), _UNNEEDED, _UNLEASED)
        return list(db.execute(doom.values(state=State.DOOMED.value).returning(objects)))


def would_go(database: Database, caller: Caller, leaving: list[int]) -> Iterator[Any]:
    with database.read() as db:
        unleased = _unleased_at(now(db))
    yield from itertools.chain.from_iterable(_batches_where(database, caller, _UNNEEDED & unleased))
    references = (
        sa.select(sa.func.count()).where(_REFERS).correlate(objects).scalar_subquery().label("references")
    )
    ours = artifact_chunks.alias()
    query = sa.select(objects, references).join(
        ours, (ours.c.namespace == objects.c.namespace) & (ours.c.digest == objects.c.digest)
    )
    lost: dict[str, int] = defaultdict(int)
    with database.read() as db:
        for batch in batches(leaving):
            for row in db.execute(
                query.where(ours.c.artifact.in_(batch), objects.c.state == State.LIVE.value, unleased)
            ):
                lost[row.key] += 1
                if lost[row.key] == row.references:
                    yield row


def expire_sessions(db: Transaction) -> None:
    db.execute(sa.delete(sessions).where(sessions.c.expires_at <= now(db)))


def drop_rows(db: Transaction, keys: Collection[str]) -> None:
    db.execute(sa.delete(objects).where(objects.c.key.in_(keys)))


def known_keys(db: Transaction, keys: Collection[str]) -> set[str]:
    return set(db.execute(sa.select(objects.c.key).where(objects.c.key.in_(keys))).scalars())


def _newest(db: sa.Connection, namespace: str, count: int) -> tuple[set[int], set[int]]:
    """The artifacts that have ever had a name, and those among the newest `count` of some name."""
    query = sa.select(names.c.name, artifacts.c.fingerprint, artifacts.c.id).join(artifacts)
    versions = defaultdict(list)
    for row in db.execute(query.where(artifacts.c.namespace == namespace).order_by(names.c.change.desc())):
        versions[row.name, row.fingerprint].append(row.id)
    return {n for found in versions.values() for n in found}, {
        n for found in versions.values() for n in found[:count]
    }


def expired(db: sa.Connection, namespace: str, keep_last: int, unused_seconds: float) -> list[Any]:
    """The rows that no rule keeps. Immutable tags, libraries and plain data are always kept."""
    if not keep_last and not unused_seconds:
        return []
    same_tag = [tags.c[name] == immutable_tags.c[name] for name in ("namespace", "name", "tag")]
    query = sa.select(artifacts.c.id, artifacts.c.namespace, artifacts.c.digest).where(
        artifacts.c.namespace == namespace,
        artifacts.c.kind == "state",
        ~sa.exists().where(tags.c.artifact == artifacts.c.id, *same_tag),
        ~sa.exists().where(
            tags.c.artifact == artifacts.c.id,
            sa.func.substr(tags.c.name, 1, len(LIBRARY_PREFIX)) == LIBRARY_PREFIX,
        ),
    )
    if unused_seconds:
        query = query.where(artifacts.c.used_at < now(db) - unused_seconds - reads.RESOLUTION)
    rows = db.execute(query.order_by(artifacts.c.id)).all()
    if not keep_last:
        return list(rows)
    named, newest = _newest(db, namespace, keep_last)
    # An artifact that never had a name is no version of anything, so only its age can end it.
    return [row for row in rows if row.id not in newest and (row.id in named or unused_seconds)]


def namespaces(db: sa.Connection) -> list[str]:
    return list(db.execute(sa.select(artifacts.c.namespace).distinct()).scalars())
