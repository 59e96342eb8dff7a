"""The rows of live chunks, and of the store that holds them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import Conflict
from kvgraft.formats.manifest import Chunk
from kvgraft_registry.catalog import totals
from kvgraft_registry.catalog.conditions import IS_LIVE
from kvgraft_registry.catalog.database import Transaction, batches, fetch_all, upsert
from kvgraft_registry.catalog.key_versions import DOOMED
from kvgraft_registry.catalog.records import ObjectRow
from kvgraft_registry.catalog.schema import State, catalog, erasing, objects, store_locations


def live(
    db: Transaction, namespace: str, digests: Iterable[str], *, lock: bool = False
) -> dict[Digest, ObjectRow]:
    """Return the objects of those chunks that are live."""
    query = sa.select(objects).where(objects.c.namespace == namespace, IS_LIVE)
    if lock:  # Everyone locks in digest order, so nobody deadlocks.
        query = query.order_by(objects.c.digest).with_for_update(read=True)
    found = {}
    for batch in batches(sorted({Digest(digest) for digest in digests})):
        for row in fetch_all(db, ObjectRow, query.where(objects.c.digest.in_(batch))):
            found[row.digest] = row
    return found


def require_live(rows: Mapping[Digest, ObjectRow], chunks: Sequence[Chunk]) -> None:
    """Raise `Conflict` unless each chunk is among the rows, with the right size."""
    lacking = [chunk for chunk in chunks if chunk.digest not in rows or rows[chunk.digest].size != chunk.size]
    if lacking:
        raise Conflict(
            f"the registry lacks {len(lacking):,} of the artifact's chunks, such as "
            f"{lacking[0].digest.short}: deposit or publish it again"
        )


def some_live_keys(db: Transaction, count: int) -> Sequence[str]:
    return db.execute(sa.select(objects.c.key).where(IS_LIVE).limit(count)).scalars().all()


def some_dying_keys(db: Transaction, count: int) -> Sequence[str]:
    """Return keys of objects that have yet to be deleted from the store."""
    doomed = sa.select(objects.c.key).where(objects.c.state == State.DOOMED.value)
    if keys := db.execute(doomed.limit(count)).scalars().all():
        return keys
    return db.execute(sa.select(erasing.c.key).limit(count)).scalars().all()


@dataclass(frozen=True, slots=True)
class StoreRecord:
    """What a catalog knows of its store."""

    proof: str | None
    """The label that the store must have. None until the catalog has claimed one."""
    locations: frozenset[str]
    """The names of all the stores that it has claimed."""


def store_record(db: Transaction, *, lock: bool = False) -> StoreRecord:
    if lock:
        db.execute(sa.select(catalog.c.id).with_for_update()).all()
    rows = db.execute(sa.select(store_locations)).all()
    proof = rows[0].proof if rows else None
    return StoreRecord(proof, frozenset(row.location for row in rows))


def record_store(db: Transaction, location: str, proof: str) -> None:
    """Note that a store has been claimed. Its proof replaces that of every earlier one."""
    upsert(db, store_locations, [{"location": location, "proof": proof}])
    db.execute(sa.update(store_locations).values(proof=proof))


def is_in_use(db: Transaction, key: str) -> bool:
    state = db.execute(sa.select(objects.c.state).where(objects.c.key == key)).scalar()
    return state in (State.PENDING, State.LIVE)


def revive(db: Transaction, row: ObjectRow, stored_size: int) -> None:
    """Make a quarantined object live again, unless its chunk has got another meanwhile."""
    still_doomed = sa.update(objects).where(objects.c.key == row.key, objects.c.state == State.DOOMED.value)
    with suppress(sa.exc.IntegrityError), db.begin_nested():
        if db.execute(still_doomed.values(state=State.LIVE.value, stored_size=stored_size)).rowcount:
            totals.add_chunks(db, row.namespace, {row.digest: stored_size})


def doom(db: Transaction, row: ObjectRow) -> bool:
    """Stop serving a live object. Returns False if it is not the chunk's any more."""
    still_live = sa.update(objects).where(objects.c.key == row.key, IS_LIVE)
    if not db.execute(still_live.values(DOOMED)).rowcount:
        return False
    totals.add_chunks(db, row.namespace, {row.digest: -row.stored_size})
    return True
