"""The data keys that a process can use. The catalog has each wrapped by one or more master keys."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from kvgraft.formats import sealing
from kvgraft.formats.sealing import DataKey
from kvgraft_registry.base import master_keys
from kvgraft_registry.base.master_keys import KeyUnavailable, MasterKey
from kvgraft_registry.catalog.database import Database, Transaction, has_table, lock_catalog, upsert
from kvgraft_registry.catalog.encryption import versions
from kvgraft_registry.catalog.schema import data_keys

_NO_MASTER = "give it --master-key, or set KVGRAFT_MASTER_KEY"


def _purpose(namespace: str, version: int) -> str:
    return f"data key {version} of the namespace {namespace}"


def _wrappings(db: Transaction, *where: Any) -> dict[tuple[str, int], dict[str, bytes]]:
    found: dict[tuple[str, int], dict[str, bytes]] = defaultdict(dict)
    for row in db.execute(sa.select(data_keys).where(*where)) if has_table(db, data_keys) else ():
        found[row.namespace, row.version][row.master] = row.wrapped
    return found


def _rows(key: DataKey, masters: Sequence[MasterKey]) -> list[dict[str, object]]:
    where, purpose = (
        {"namespace": key.namespace, "version": key.version},
        _purpose(key.namespace, key.version),
    )
    return [where | {"master": master.id, "wrapped": master.wrap(key.secret, purpose)} for master in masters]


class Keyring:
    """The catalog is asked each time, so a key that another replica has made or dropped is seen at once."""

    def __init__(self, given: Sequence[str]) -> None:
        self._masters = {master.id: master for master in map(master_keys.load, given)}
        self._unwrap = lru_cache(100_000)(lambda master, *what: self._masters[master].unwrap(*what))

    def __bool__(self) -> bool:
        return bool(self._masters)

    def _open(self, namespace: str, version: int, wrappings: dict[str, bytes]) -> DataKey:
        if master := next((name for name in self._masters if name in wrappings), None):
            return DataKey(
                namespace, version, self._unwrap(master, wrappings[master], _purpose(namespace, version))
            )
        if not wrappings:
            raise KeyUnavailable(f"the catalog lacks the {_purpose(namespace, version)}")
        if not self._masters:
            raise KeyUnavailable(
                f"the namespace {namespace} is encrypted, and the registry has no master key: {_NO_MASTER}"
            )
        raise KeyUnavailable(
            f"the namespace {namespace} is under the master key {' or '.join(sorted(wrappings))}, and the "
            f"registry has only {' and '.join(self._masters)}: give it the right one, or to rotate, both"
        )

    def key(self, db: Transaction, namespace: str, version: int) -> DataKey:
        found = _wrappings(db, data_keys.c.namespace == namespace, data_keys.c.version == version)
        return self._open(namespace, version, found.get((namespace, version), {}))

    def current(self, db: Transaction, namespace: str) -> DataKey | None:
        """None only if the namespace is plain."""
        version = versions.current(db, namespace)
        return self.key(db, namespace, version) if version else None

    def every(self, db: Transaction, namespace: str) -> list[DataKey]:
        """Empty if the namespace is plain."""
        found = _wrappings(db, data_keys.c.namespace == namespace)
        return [self._open(*which, wrappings) for which, wrappings in found.items()]

    def require_shared(self, db: Transaction) -> None:
        """Raises unless this process has a master key of those that are in use."""
        for row in db.execute(sa.select(data_keys).limit(1)).all():
            self.key(db, row.namespace, row.version)

    def add(self, db: Transaction, namespace: str, version: int) -> None:
        if not self._masters:
            raise KeyUnavailable(f"the registry has no master key to encrypt with: {_NO_MASTER}")
        key = DataKey(namespace, version, secrets.token_bytes(sealing.KEY_BYTES))
        db.execute(sa.insert(data_keys), _rows(key, list(self._masters.values())))

    def _lacking(self, wrappings: dict[tuple[str, int], dict[str, bytes]]) -> list[dict[str, object]]:
        return [
            row
            for which, held in wrappings.items()
            for row in _rows(
                self._open(*which, held), [m for m in self._masters.values() if m.id not in held]
            )
        ]

    def adopt(self, database: Database) -> list[str]:
        """Have just these master keys wrap every data key. Returns the others, which no longer do."""
        with database.read() as db:
            before = _wrappings(db)
        rows = self._lacking(before)  # It opens each, and may wait for KMS, so no lock is held.
        others = {master for held in before.values() for master in held} - self._masters.keys()
        if rows or others:
            with database.write() as db:
                lock_catalog(db)
                now = _wrappings(db)
                upsert(db, data_keys, [row for row in rows if (row["namespace"], row["version"]) in now])
                upsert(db, data_keys, self._lacking(_wrappings(db)))
                db.execute(sa.delete(data_keys).where(data_keys.c.master.not_in(self._masters)))
        return sorted(others)


def drop_older(db: Transaction, namespace: str, version: int) -> None:
    db.execute(sa.delete(data_keys).where(data_keys.c.namespace == namespace, data_keys.c.version < version))
