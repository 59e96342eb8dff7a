"""Which version of its key a namespace seals with. Version zero is no key: plain."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft_registry.catalog.database import Transaction, has_table
from kvgraft_registry.catalog.schema import State, encrypted, objects

_MARK = ".k"

DOOMED = {
    "state": State.DOOMED.value,
    "stored_size": sa.case((objects.c.key.contains(_MARK), 0), else_=objects.c.stored_size),
}
"""The values that doom an object. A trigger refuses a sealed one's otherwise: see migration 0006."""


def suffix(version: int) -> str:
    """What an object's key ends in."""
    return f"{_MARK}{version}" if version else ""


def of_object(key: str) -> int:
    return int(key.partition(_MARK)[2] or 0)


def setting(db: Transaction, namespace: str, *, lock: bool = False, share: bool = False) -> Any:
    """Its row, or None if it is plain."""
    query = sa.select(encrypted).where(encrypted.c.namespace == namespace)
    query = query.with_for_update(read=share) if lock or share else query
    return db.execute(query).first() if has_table(db, encrypted) else None


def current(db: Transaction, namespace: str, *, hold: bool = False) -> int:
    """With `hold`, the key cannot be destroyed before this transaction ends."""
    row = setting(db, namespace, share=hold)
    return int(row.version) if row else 0


def unsettled(db: Transaction) -> Sequence[str]:
    query = sa.select(encrypted.c.namespace).where(~encrypted.c.settled)
    return db.execute(query).scalars().all() if has_table(db, encrypted) else []
