"""Running totals by day, so that reading a namespace's history does not walk over its artifacts."""

from collections import Counter
from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft_registry.catalog.conditions import IS_NEEDED
from kvgraft_registry.catalog.database import Transaction, accumulate, batches, now
from kvgraft_registry.catalog.records import ObjectRow
from kvgraft_registry.catalog.schema import daily_totals, objects

DAY = 86_400

ARTIFACTS = "artifacts"
STORED_BYTES = "stored_bytes"
"""The bytes of every live chunk, which is what a quota counts."""
NEEDED_BYTES = "needed_bytes"
"""The bytes of the live chunks that an artifact or a turn refers to."""
LEVELS = (ARTIFACTS, STORED_BYTES, NEEDED_BYTES)
"""A day has its change in each of these. Every other name is a sum of that day's use."""

PROMPT_TOKENS = {
    "total": "prompt_tokens",
    "from_memory": "tokens_from_memory",
    "from_registry": "tokens_from_registry",
}
"""For each count of `daily_prompts`, its name here and in the statistics."""


def day_of(time: float) -> int:
    """Return the days since 1970, in UTC."""
    return int(time // DAY)


def add(db: Transaction, namespace: str, amounts: Mapping[str, int]) -> None:
    """Add to today's totals. Call it late in a transaction: the namespace's writers wait for the rows."""
    names = sorted(name for name, amount in amounts.items() if amount)
    if not names:
        return
    today = {"namespace": namespace, "day": day_of(now(db))}
    accumulate(db, daily_totals, [today | {"name": name, "amount": amounts[name]} for name in names])


def add_chunks(db: Transaction, namespace: str, changes: Mapping[Digest, int]) -> None:
    """Count a change in the live bytes of each of some chunks."""
    needed = 0
    query = sa.select(objects.c.digest).where(objects.c.namespace == namespace, IS_NEEDED).distinct()
    for batch in batches(changes):
        digests = db.execute(query.where(objects.c.digest.in_(batch))).scalars()
        needed += sum(changes[digest] for digest in digests)
    add(db, namespace, {STORED_BYTES: sum(changes.values()), NEEDED_BYTES: needed})


def subtract_unneeded(db: Transaction, rows: Iterable[ObjectRow]) -> None:
    """Count objects that no artifact needs, and that have just stopped being live."""
    sizes: Counter[str] = Counter()
    for row in rows:
        sizes[row.namespace] += row.stored_size
    for namespace, size in sorted(sizes.items()):
        add(db, namespace, {STORED_BYTES: -size})
