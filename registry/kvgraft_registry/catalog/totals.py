"""Running totals by day, so that reading a namespace's history does not walk over its artifacts."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft_registry.catalog.database import Transaction, batches, has_table, now
from kvgraft_registry.catalog.database.statements import dialect_insert
from kvgraft_registry.catalog.schema import State, artifact_chunks, artifacts, daily_totals, objects

DAY = 86_400

ARTIFACTS = "artifacts"
STORED_BYTES = "stored_bytes"
"""Those of every live chunk, which is what a quota counts."""
NEEDED_BYTES = "needed_bytes"
"""Those of the live chunks that an artifact refers to."""
LEVELS = (ARTIFACTS, STORED_BYTES, NEEDED_BYTES)
"""A day has its change in each of these. Every other name is a sum of that day's use."""

PROMPT_TOKENS = {
    "total": "prompt_tokens",
    "from_memory": "tokens_from_memory",
    "from_registry": "tokens_from_registry",
}
"""For each count of `daily_prompts`, its name here and in the statistics."""

_IS_NEEDED = sa.exists().where(
    artifact_chunks.c.namespace == objects.c.namespace, artifact_chunks.c.digest == objects.c.digest
)


def day_of(time: float) -> int:
    """The days since 1970, in UTC."""
    return int(time // DAY)


def add(db: Transaction, namespace: str, amounts: Mapping[str, int]) -> None:
    """Call it late in a transaction: all of the namespace's writers wait for these rows."""
    rows = [{"name": name, "amount": amount} for name, amount in sorted(amounts.items()) if amount]
    if rows and has_table(db, daily_totals):
        insert = dialect_insert(db, daily_totals).values(namespace=namespace, day=day_of(now(db)))
        summed = {"amount": daily_totals.c.amount + insert.excluded.amount}
        db.execute(
            insert.on_conflict_do_update(index_elements=list(daily_totals.primary_key), set_=summed), rows
        )


def add_chunks(db: Transaction, namespace: str, changes: Mapping[Digest, int]) -> None:
    """Count a change in the live bytes of each of some chunks."""
    needed = 0
    for batch in batches(changes):
        query = sa.select(objects.c.digest).where(
            objects.c.namespace == namespace, objects.c.digest.in_(batch)
        )
        needed += sum(changes[digest] for digest in db.execute(query.where(_IS_NEEDED).distinct()).scalars())
    add(db, namespace, {STORED_BYTES: sum(changes.values()), NEEDED_BYTES: needed})


def subtract_unneeded(db: Transaction, rows: Iterable[Any]) -> None:
    """Count objects that no artifact needs, and that have just stopped being live."""
    sizes: Counter[str] = Counter()
    for row in rows:
        sizes[row.namespace] += row.stored_size
    for namespace, size in sorted(sizes.items()):
        add(db, namespace, {STORED_BYTES: -size})


def shortfall(db: Transaction, namespace: str) -> dict[str, int]:
    """What the totals lack, since an earlier release changes a catalog without them."""
    live = objects.c.namespace == namespace, objects.c.state == State.LIVE.value
    true = {
        ARTIFACTS: sa.select(sa.func.count()).where(artifacts.c.namespace == namespace),
        STORED_BYTES: sa.select(sa.func.sum(objects.c.stored_size)).where(*live),
        NEEDED_BYTES: sa.select(sa.func.sum(objects.c.stored_size)).where(*live, _IS_NEEDED),
    }
    counted = sa.select(sa.func.sum(daily_totals.c.amount)).where(daily_totals.c.namespace == namespace)
    return {
        name: int(db.execute(query).scalar() or 0)
        - int(db.execute(counted.where(daily_totals.c.name == name)).scalar() or 0)
        for name, query in true.items()
    }
