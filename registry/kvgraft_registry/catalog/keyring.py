"""The data keys that a process can use. The catalog has each wrapped by one or more master keys."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from kvgraft.errors import InvalidInput
from kvgraft.formats import encryption
from kvgraft.formats.encryption import DataKey
from kvgraft_registry.base import master_keys
from kvgraft_registry.base.master_keys import KeyUnavailable, MasterKey
from kvgraft_registry.catalog import key_versions, schema
from kvgraft_registry.catalog.database import Database, Transaction, has_table, lock_catalog, upsert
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


@dataclass(frozen=True, slots=True)
class MasterKeyUse:
    """What a master key opens in a catalog."""

    id: str
    data_keys: int
    """How many it wraps."""
    given: bool
    """Whether this process has it."""


def _rotations(db: Transaction) -> Sequence[Any]:
    """The master keys that were brought in beside another or retired, the newest first."""
    query = sa.select(schema.master_keys).order_by(schema.master_keys.c.number.desc())
    return db.execute(query).all() if has_table(db, schema.master_keys) else []


def _record_rotation(db: Transaction, master: str, *, retired: bool) -> None:
    number = max((row.number for row in _rotations(db)), default=0) + 1
    upsert(
        db, schema.master_keys, [{"id": master, "number": number, "retired": retired}], "number", "retired"
    )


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
        version = key_versions.current(db, namespace)
        return self.key(db, namespace, version) if version else None

    def every(self, db: Transaction, namespace: str) -> list[DataKey]:
        """Empty if the namespace is plain."""
        found = _wrappings(db, data_keys.c.namespace == namespace)
        return [self._open(*which, wrappings) for which, wrappings in found.items()]

    def require_shared(self, db: Transaction) -> None:
        """Raises unless this process has a master key of those that are in use."""
        for row in db.execute(sa.select(data_keys).limit(1)).all():
            self.key(db, row.namespace, row.version)

    def _require_newest(self, db: Transaction) -> None:
        """A data key that only an outgoing master key wraps would be lost with that key."""
        rotated_in = [row.id for row in _rotations(db) if not row.retired]
        # Where no rotation is on record, any of them may be the newest.
        in_use = db.execute(sa.select(data_keys.c.master).distinct()).scalars().all()
        for master in rotated_in[:1] or in_use:
            if master not in self._masters:
                raise KeyUnavailable(
                    f"the catalog's newest master key may be {master}, and the registry has only "
                    f"{' and '.join(self._masters)}: give it that one too, or see `kvgraft master-key retire`"
                )

    def add(self, db: Transaction, namespace: str, version: int) -> None:
        if not self._masters:
            raise KeyUnavailable(f"the registry has no master key to encrypt with: {_NO_MASTER}")
        self._require_newest(db)
        key = DataKey(namespace, version, secrets.token_bytes(encryption.KEY_BYTES))
        db.execute(sa.insert(data_keys), _rows(key, self._wrapping(db)))

    def _wrapping(self, db: Transaction) -> list[MasterKey]:
        """The master keys that must wrap each data key. A retired one does only if it is given first."""
        retired = {row.id for row in _rotations(db) if row.retired}
        return [key for place, key in enumerate(self._masters.values()) if not place or key.id not in retired]

    def _lacking(
        self, wrappings: dict[tuple[str, int], dict[str, bytes]], masters: Sequence[MasterKey]
    ) -> list[dict[str, object]]:
        return [
            row
            for which, held in wrappings.items()
            for row in _rows(self._open(*which, held), [m for m in masters if m.id not in held])
        ]

    def adopt(self, database: Database) -> None:
        """Have these master keys wrap every data key, beside any others that do."""
        with database.read() as db:
            before = _wrappings(db)
            masters = self._wrapping(db)
        rows = self._lacking(before, masters)  # It opens each, and may wait for KMS, so no lock is held.
        if not rows:
            return
        with database.write() as db:
            lock_catalog(db)
            present = _wrappings(db)
            masters = self._wrapping(db)
            for master in reversed(masters):
                if not any(master.id in held for held in present.values()):
                    _record_rotation(db, master.id, retired=False)
            ids = {master.id for master in masters}
            still_due = [r for r in rows if (r["namespace"], r["version"]) in present and r["master"] in ids]
            upsert(db, data_keys, still_due)
            upsert(db, data_keys, self._lacking(_wrappings(db), masters))

    def uses(self, db: Transaction) -> list[MasterKeyUse]:
        """Every master key that wraps a data key."""
        counts = Counter(master for held in _wrappings(db).values() for master in held)
        return [MasterKeyUse(name, count, name in self._masters) for name, count in sorted(counts.items())]

    def known_masters(self, db: Transaction) -> set[str]:
        """The ids of the master keys that wrap a data key, or once did."""
        return {use.id for use in self.uses(db)} | {row.id for row in _rotations(db)}

    def retire(self, database: Database, master: str) -> None:
        """Drop a master key's wrappings, once this process has opened every data key without it."""
        staying = [key for key in self._masters.values() if key.id != master]
        if not staying:
            raise InvalidInput(
                f"retiring {master} needs the master key that stays: give it with --master-key, or set "
                "KVGRAFT_MASTER_KEY"
            )
        self.adopt(database)
        with database.read() as db:
            before = _wrappings(db)
        self._require_opened_by(staying, before)  # It may wait for KMS, so no lock is held.
        with database.write() as db:
            lock_catalog(db)
            self._require_opened_by(staying, _wrappings(db))
            db.execute(sa.delete(data_keys).where(data_keys.c.master == master))
            _record_rotation(db, master, retired=True)

    def _require_opened_by(
        self, masters: Sequence[MasterKey], wrappings: dict[tuple[str, int], dict[str, bytes]]
    ) -> None:
        for which, held in wrappings.items():
            theirs = {master.id: held[master.id] for master in masters if master.id in held}
            if not theirs:
                raise KeyUnavailable(
                    f"the {_purpose(*which)} would be lost: give the master key that stays first"
                )
            self._open(*which, theirs)


def drop_older(db: Transaction, namespace: str, version: int) -> None:
    db.execute(sa.delete(data_keys).where(data_keys.c.namespace == namespace, data_keys.c.version < version))
