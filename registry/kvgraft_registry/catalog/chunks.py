"""The rows of live chunks."""

from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import Conflict
from kvgraft.formats.manifest import Chunk
from kvgraft_registry.catalog import totals
from kvgraft_registry.catalog.database import Transaction, batches
from kvgraft_registry.catalog.encryption.versions import DOOMED
from kvgraft_registry.catalog.schema import State, artifact_chunks, objects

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


def is_in_use(db: Transaction, key: str) -> bool:
    state = db.execute(sa.select(objects.c.state).where(objects.c.key == key)).scalar()
    return state in (State.PENDING, State.LIVE)


def doom(db: Transaction, row: Any) -> bool:
    """False if that object is not the chunk's any more."""
    still_live = sa.update(objects).where(objects.c.key == row.key, IS_LIVE)
    if was_live := bool(db.execute(still_live.values(DOOMED)).rowcount):
        totals.subtract_objects(db, [row])
    return was_live
