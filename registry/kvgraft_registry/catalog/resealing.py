"""The rows that change when a namespace gets a new key, and its objects are sealed with it."""

import secrets
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.formats import encryption
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import key_versions, keyring, totals
from kvgraft_registry.catalog.chunks import IS_LIVE
from kvgraft_registry.catalog.database import Transaction, now, upsert
from kvgraft_registry.catalog.removing import erasure, garbage
from kvgraft_registry.catalog.schema import (
    State,
    artifacts,
    encrypted,
    erasing,
    leases,
    objects,
    sessions,
    wanted,
)


def _stale(namespace: str, version: int) -> sa.ColumnElement[bool]:
    return (objects.c.namespace == namespace) & ~objects.c.key.endswith(key_versions.suffix(version))


def _drop_stale_prefixes(db: Transaction, namespace: str, version: int) -> None:
    """They are only requests, which servers make again."""
    start = encryption.prefix_for(version)
    theirs = sa.func.substr(wanted.c.prefix, 1, len(start), type_=sa.LargeBinary)
    db.execute(sa.delete(wanted).where(wanted.c.namespace == namespace, theirs != start))


def begin(db: Transaction, namespace: str, version: int, change: str) -> None:
    row = {"version": version, "change": change, "settled": False}
    upsert(db, encrypted, [{"namespace": namespace} | row], *row)
    _drop_stale_prefixes(db, namespace, version)


def status(db: Transaction, namespace: str) -> pb.Encryption:
    row = key_versions.setting(db, namespace)
    if not row or row.settled:
        return pb.Encryption(key_version=row.version if row else 0)
    left = db.execute(sa.select(sa.func.count()).where(_stale(namespace, row.version))).scalar_one()
    holding = sa.exists().where(
        leases.c.session == sessions.c.id,
        leases.c.key == objects.c.key,
        _stale(namespace, row.version),
        ~IS_LIVE,
    )
    time = now(db)
    ends = db.execute(sa.select(sessions.c.expires_at).where(sessions.c.expires_at > time, holding)).all()
    return pb.Encryption(
        key_version=row.version,
        converting=True,
        chunks_left=left,
        open_uploads=len(ends),
        lapse_seconds=max((end - time for (end,) in ends), default=0),
    )


def some_stale(db: Transaction, namespace: str, version: int, most: int) -> Sequence[Any]:
    """Live ones, from a random place, so that replicas seldom take the same."""
    query = (
        sa.select(objects).where(_stale(namespace, version), IS_LIVE).order_by(objects.c.digest).limit(most)
    )
    later = objects.c.digest >= Digest.from_raw(secrets.token_bytes(32))
    return db.execute(query.where(later)).all() or db.execute(query).all()


def swap(db: Transaction, old: Any, key: str, stored_size: int) -> None:
    """Point a chunk at the pending object `key`. Its row stays, so a commit that waits for it finds it."""
    is_live = sa.select(objects.c.key).where(objects.c.key == old.key, IS_LIVE).with_for_update()
    pending = sa.delete(objects).where(objects.c.key == key, objects.c.state == State.PENDING.value)
    if not (db.execute(is_live).first() and db.execute(pending).rowcount):
        erasure.add(db, old.namespace, [key])
        return
    db.execute(sa.update(objects).where(objects.c.key == old.key).values(key=key, stored_size=stored_size))
    db.execute(sa.update(leases).where(leases.c.key == old.key).values(key=key))
    being_erased = sa.select(erasing.c.key).where(
        erasing.c.namespace == old.namespace, erasing.c.key == old.key
    )
    erasure.add(db, old.namespace, [key if db.execute(being_erased).first() else old.key])
    totals.add_chunks(db, old.namespace, {old.digest: stored_size - old.stored_size})


def erase_leftovers(db: Transaction, namespace: str, version: int) -> None:
    """Uploads under an earlier key, once their sessions have ended, and what was doomed."""
    query = sa.select(objects.c.key).where(_stale(namespace, version), ~IS_LIVE, garbage.unleased_now(db))
    erasure.add(db, namespace, db.execute(query.limit(garbage.BATCH)).scalars().all())


def is_converted(db: Transaction, namespace: str, version: int) -> bool:
    stale = db.execute(sa.select(objects.c.key).where(_stale(namespace, version)).limit(1)).first()
    return not (stale or erasure.pending(db, namespace))


def settle(db: Transaction, namespace: str, version: int) -> bool:
    """Drop the earlier keys, if nothing needs them."""
    if key_versions.setting(db, namespace, lock=True).version != version or not is_converted(
        db, namespace, version
    ):
        return False
    _drop_stale_prefixes(db, namespace, version)
    keyring.drop_older(db, namespace, version)
    return True


def mark_settled(db: Transaction, namespace: str, version: int) -> None:
    same = encrypted.c.namespace == namespace, encrypted.c.version == version
    db.execute(sa.update(encrypted).where(*same).values(settled=True))


def mark_unsettled(db: Transaction, namespace: str) -> None:
    db.execute(sa.update(encrypted).where(encrypted.c.namespace == namespace).values(settled=False))


def some_artifacts(db: Transaction, namespace: str, most: int) -> Sequence[Any]:
    return db.execute(sa.select(artifacts).where(artifacts.c.namespace == namespace).limit(most)).all()


def doom_all(db: Transaction, namespace: str) -> int:
    """Returns the bytes that were live."""
    ours = objects.c.namespace == namespace
    size = db.execute(sa.select(sa.func.sum(objects.c.stored_size)).where(ours, IS_LIVE)).scalar()
    db.execute(sa.update(objects).where(ours).values(key_versions.DOOMED))
    return int(size or 0)
