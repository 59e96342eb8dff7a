"""Which version of its key a namespace encrypts with. Version zero is no key: plain."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from kvgraft_registry.catalog.database import Transaction, fetch_first
from kvgraft_registry.catalog.schema import State, encrypted, objects

_MARK = ".k"

DOOMED = {
    "state": State.DOOMED.value,
    "stored_size": sa.case((objects.c.key.contains(_MARK), 0), else_=objects.c.stored_size),
}
"""The values that doom an object. Migration 0006's trigger refuses an encrypted one that keeps its size."""


@dataclass(frozen=True, slots=True)
class EncryptionState:
    """Where an encrypted namespace stands."""

    version: int
    """Of the data key that encrypts what is new."""
    change: str
    """The id of the call that made that key."""
    settled: bool
    """Whether everything is under that key."""


def suffix(version: int) -> str:
    """Return what the key of an object ends in, if it is encrypted with this version."""
    return f"{_MARK}{version}" if version else ""


def of_object(key: str) -> int:
    """Return the version that an object is encrypted with."""
    return int(key.partition(_MARK)[2] or 0)


def setting(
    db: Transaction, namespace: str, *, lock: bool = False, share: bool = False
) -> EncryptionState | None:
    """Return a namespace's encryption, or None if it is plain. `lock` and `share` hold its row."""
    query = sa.select(encrypted).where(encrypted.c.namespace == namespace)
    if lock or share:
        query = query.with_for_update(read=share)
    return fetch_first(db, EncryptionState, query)


def current(db: Transaction, namespace: str, *, hold: bool = False) -> int:
    """Return the version that encrypts what is new. With `hold`, it outlasts this transaction."""
    encryption = setting(db, namespace, share=hold)
    return encryption.version if encryption else 0


def unsettled(db: Transaction) -> Sequence[str]:
    """List the namespaces that still have something to encrypt with their newest key."""
    return db.execute(sa.select(encrypted.c.namespace).where(~encrypted.c.settled)).scalars().all()
