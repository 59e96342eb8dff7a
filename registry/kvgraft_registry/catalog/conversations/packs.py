"""The objects of packs. They are chunks like any other, but nobody has to collect them.

A pack that its turn no longer needs is doomed at once, and listed in `erasing`, from which it leaves the
store. So is one that was uploaded for a turn that never came.
"""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import Conflict
from kvgraft.formats.turn import StoredTurn
from kvgraft_registry.catalog import sessions, totals
from kvgraft_registry.catalog.conditions import IS_LIVE, IS_NEEDED, IS_PACK_OF
from kvgraft_registry.catalog.database import Condition, Query, Transaction, batches, fetch_all, now
from kvgraft_registry.catalog.records import ObjectRow
from kvgraft_registry.catalog.removing import erasure, garbage
from kvgraft_registry.catalog.schema import State, leases, objects, turn_packs, turns
from kvgraft_registry.catalog.schema import sessions as session_rows

_SESSION_MARK = "/turns"


def session_id(namespace: str, session: str) -> str:
    """Return the id of a batch's session. It is marked, so that what it leaves behind can be found."""
    return sessions.session_id(namespace, session) + _SESSION_MARK


def make_live(db: Transaction, stored_sizes: Mapping[str, int]) -> None:
    """Make the pending objects of these keys live, or raise if one has been doomed."""
    is_pending = objects.c.state == State.PENDING.value
    for keys in batches(stored_sizes):
        locked = sa.select(objects.c.key).where(objects.c.key.in_(keys), is_pending).with_for_update()
        if len(db.execute(locked).all()) != len(keys):
            raise Conflict("the upload of these turns has lapsed")
        update = sa.update(objects).where(objects.c.key == sa.bindparam("ticket"))
        rows = [{"ticket": key, "stored_size": stored_sizes[key]} for key in keys]
        try:
            db.execute(update.values(state=State.LIVE.value), rows)
        except sa.exc.IntegrityError:  # A chunk has only one live object.
            raise Conflict("another call is storing the same packs") from None


def _locking(query: Query) -> Query:
    """Have a query lock the objects that it finds. Until then, re-encryption can give one another key."""
    return query.order_by(objects.c.digest).with_for_update(of=objects)


def unclaimed(db: Transaction, session: str) -> list[ObjectRow]:
    """Lock and return the objects that a session has uploaded, and that nothing needs."""
    query = sa.select(objects).join(leases, leases.c.key == objects.c.key)
    return fetch_all(
        db, ObjectRow, _locking(query.where(leases.c.session == session, ~(IS_LIVE & IS_NEEDED)))
    )


def _discard(db: Transaction, namespace: str, keys: Collection[str]) -> int:
    """Doom those of some locked objects that nothing needs, to be destroyed. Returns their stored bytes."""
    size = 0
    for batch in batches(keys):
        doomed = garbage.doom_locked(db, batch, is_counted=False)
        size += sum(row.stored_size for row in doomed if row.state == State.LIVE)
        erasure.add(db, namespace, [row.key for row in doomed])
    return size


def end_session(db: Transaction, namespace: str, session: str, left: Collection[str]) -> int:
    """End a batch's session, and discard the objects that are `left`. Returns the live bytes among those."""
    db.execute(sa.delete(session_rows).where(session_rows.c.id == session))
    return _discard(db, namespace, left)


def abandon(db: Transaction, namespace: str, session: str) -> None:
    """End a session whose turns will not come."""
    freed = end_session(db, namespace, session, [row.key for row in unclaimed(db, session)])
    totals.add(db, namespace, {totals.STORED_BYTES: -freed})


def lapsed_sessions(db: Transaction, namespace: str) -> Sequence[str]:
    """List some sessions of batches whose worker, or whose registry, was killed."""
    query = sa.select(session_rows.c.id).where(
        session_rows.c.namespace == namespace,
        session_rows.c.id.endswith(_SESSION_MARK),
        session_rows.c.expires_at <= now(db),
    )
    return db.execute(query.limit(garbage.BATCH)).scalars().all()


def drop(db: Transaction, namespace: str, which: Condition) -> int:
    """Take packs from their turns, and discard them. Returns their stored bytes, for the caller to count."""
    query = sa.select(objects.c.key).join(turn_packs, IS_PACK_OF).where(which)
    keys = db.execute(_locking(query)).scalars().all()
    db.execute(sa.delete(turn_packs).where(which))
    return _discard(db, namespace, keys)


def release(db: Transaction, namespace: str, releasing: Sequence[StoredTurn]) -> int:
    """Drop the packs that turns release, if those are their own caller's. Returns their stored bytes."""
    asked: dict[Digest, Digest] = {
        pack: turn.manifest.caller for turn in releasing for pack in turn.manifest.releases
    }
    owners = sa.select(turn_packs.c.digest, turns.c.caller).join_from(turn_packs, turns)
    in_namespace = turn_packs.c.namespace == namespace
    size = 0
    for digests in batches(asked):
        rows = db.execute(owners.where(in_namespace, turn_packs.c.digest.in_(digests)))
        own = [row.digest for row in rows if row.caller == asked[row.digest]]
        size += drop(db, namespace, in_namespace & turn_packs.c.digest.in_(own))
    return size
