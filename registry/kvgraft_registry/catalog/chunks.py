"""The rows of live chunks, and of the store that holds them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import Conflict
from kvgraft.formats.manifest import Chunk
from kvgraft_registry.catalog import totals
from kvgraft_registry.catalog.database import Transaction, batches, has_table, upsert
from kvgraft_registry.catalog.key_versions import DOOMED
from kvgraft_registry.catalog.schema import State, artifact_chunks, catalog, erasing, objects, store_locations

# A literal: a planner cannot match a parameter to the partial index.
IS_LIVE = objects.c.state == sa.literal_column(f"'{State.LIVE}'")
REFERS = (artifact_chunks.c.namespace == objects.c.namespace) & (artifact_chunks.c.digest == objects.c.digest)


def live(db: Transaction, namespace: str, digests: Iterable[str], *, lock: bool = False) -> dict[Digest, Any]:
    """The rows of those chunks that are live. Everyone locks in digest order, so nobody deadlocks."""
    rows = {}
    for batch in batches(sorted({Digest(digest) for digest in digests})):
        query = sa.select(objects).where(
            objects.c.namespace == namespace, objects.c.digest.in_(batch), IS_LIVE
        )
        if lock:
            query = query.order_by(objects.c.digest).with_for_update(read=True)
        rows.update({row.digest: row for row in db.execute(query)})
    return rows


def require_live(rows: dict[Digest, Any], chunks: Sequence[Chunk]) -> None:
    lacking = [c for c in chunks if c.digest not in rows or rows[c.digest].size != c.size]
    if lacking:
        raise Conflict(
            f"the registry lacks {len(lacking):,} of the artifact's chunks, such as "
            f"{lacking[0].digest.short}: deposit or publish it again"
        )


def some_live_keys(db: Transaction, count: int) -> Sequence[str]:
    return db.execute(sa.select(objects.c.key).where(IS_LIVE).limit(count)).scalars().all()


def some_dying_keys(db: Transaction, count: int) -> Sequence[str]:
    """Keys of objects that have yet to be deleted from the store."""
    doomed = sa.select(objects.c.key).where(objects.c.state == State.DOOMED.value)
    keys = db.execute(doomed.limit(count)).scalars().all()
    if keys or not has_table(db, erasing):
        return keys
    return db.execute(sa.select(erasing.c.key).limit(count)).scalars().all()


@dataclass(frozen=True, slots=True)
class StoreRecord:
    """What a catalog knows of its store."""

    proof: str | None
    """The label that the store must have. None until the catalog has claimed one."""
    locations: frozenset[str]
    """The names of all the stores that it has claimed."""
    can_change: bool
    """False in an SQLite catalog whose disk was too full to gain the table."""


def store_record(db: Transaction, *, lock: bool = False) -> StoreRecord:
    if not has_table(db, store_locations):
        return StoreRecord(None, frozenset(), can_change=False)
    if lock:
        db.execute(sa.select(catalog.c.id).with_for_update()).all()
    rows = db.execute(sa.select(store_locations)).all()
    return StoreRecord(rows[0].proof if rows else None, frozenset(r.location for r in rows), can_change=True)


def record_store(db: Transaction, location: str, proof: str) -> None:
    upsert(db, store_locations, [{"location": location, "proof": proof}])
    db.execute(sa.update(store_locations).values(proof=proof))


def is_in_use(db: Transaction, key: str) -> bool:
    state = db.execute(sa.select(objects.c.state).where(objects.c.key == key)).scalar()
    return state in (State.PENDING, State.LIVE)


def revive(db: Transaction, row: Any, stored_size: int) -> None:
    """Make a quarantined object live again, unless its chunk has got another meanwhile."""
    still_doomed = sa.update(objects).where(objects.c.key == row.key, objects.c.state == State.DOOMED.value)
    with suppress(sa.exc.IntegrityError), db.begin_nested():
        if db.execute(still_doomed.values(state=State.LIVE.value, stored_size=stored_size)).rowcount:
            totals.add_chunks(db, row.namespace, {row.digest: stored_size})


def doom(db: Transaction, row: Any) -> bool:
    """False if that object is not the chunk's any more."""
    still_live = sa.update(objects).where(objects.c.key == row.key, IS_LIVE)
    if was_live := bool(db.execute(still_live.values(DOOMED)).rowcount):
        totals.add_chunks(db, row.namespace, {row.digest: -row.stored_size})
    return was_live
