"""Running totals by day, so that reading a namespace's history does not walk over its artifacts."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft_registry.catalog.database import Transaction, batches, has_table, now
from kvgraft_registry.catalog.database.statements import dialect_insert
from kvgraft_registry.catalog.schema import artifact_chunks, daily_totals, objects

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
