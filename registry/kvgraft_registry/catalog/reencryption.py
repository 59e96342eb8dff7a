"""The rows that change when a namespace gets a new key, and its objects are encrypted with it.

An object is stale while it is plain, or encrypted with an earlier key.
"""

import secrets

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.formats import encryption
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import key_versions, keyring, totals
from kvgraft_registry.catalog.conditions import IS_LIVE
from kvgraft_registry.catalog.database import Condition, Transaction, fetch_all, has_rows, now, upsert
from kvgraft_registry.catalog.records import ArtifactRow, ObjectRow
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


def _is_stale(namespace: str, version: int) -> Condition:
    return (objects.c.namespace == namespace) & ~objects.c.key.endswith(key_versions.suffix(version))


def _drop_stale_prefixes(db: Transaction, namespace: str, version: int) -> None:
    """Drop the wanted prefixes under other keys. They are only requests, which servers make again."""
    current_start = encryption.prefix_for(version)
    start = sa.func.substr(wanted.c.prefix, 1, len(current_start), type_=sa.LargeBinary)
    db.execute(sa.delete(wanted).where(wanted.c.namespace == namespace, start != current_start))


def begin(db: Transaction, namespace: str, version: int, change: str) -> None:
    """Encrypt what is new with this version from now on. `change` is the id of the call that made it."""
    row = {"namespace": namespace, "version": version, "change": change, "settled": False}
    upsert(db, encrypted, [row], "version", "change", "settled")
    _drop_stale_prefixes(db, namespace, version)


def status(db: Transaction, namespace: str) -> pb.Encryption:
    setting = key_versions.setting(db, namespace)
    if setting is None:
        return pb.Encryption(key_version=0)
    if setting.settled:
        return pb.Encryption(key_version=setting.version)
    is_stale = _is_stale(namespace, setting.version)
    chunks_left = db.execute(sa.select(sa.func.count()).where(is_stale)).scalar_one()
    has_stale_upload = sa.exists().where(
        leases.c.session == sessions.c.id, leases.c.key == objects.c.key, is_stale, ~IS_LIVE
    )
    time = now(db)
    open_uploads = sa.select(sessions.c.expires_at).where(sessions.c.expires_at > time, has_stale_upload)
    ends = db.execute(open_uploads).scalars().all()
    return pb.Encryption(
        key_version=setting.version,
        converting=True,
        chunks_left=chunks_left,
        open_uploads=len(ends),
        lapse_seconds=max(ends, default=time) - time,
    )


def some_stale(db: Transaction, namespace: str, version: int, most: int) -> list[ObjectRow]:
    """Return some live objects that are stale, from a random place, so that replicas seldom take the same."""
    query = sa.select(objects).where(_is_stale(namespace, version), IS_LIVE)
    query = query.order_by(objects.c.digest).limit(most)
    is_later = objects.c.digest >= Digest.from_raw(secrets.token_bytes(32))
    return fetch_all(db, ObjectRow, query.where(is_later)) or fetch_all(db, ObjectRow, query)


def swap(db: Transaction, old: ObjectRow, key: str, stored_size: int) -> None:
    """Point a chunk at the pending object `key`. Its row stays, so a commit that waits for it finds it."""
    lock_old = sa.select(objects.c.key).where(objects.c.key == old.key, IS_LIVE).with_for_update()
    take_new = sa.delete(objects).where(objects.c.key == key, objects.c.state == State.PENDING.value)
    if db.execute(lock_old).first() is None or not db.execute(take_new).rowcount:
        erasure.add(db, old.namespace, [key])  # One of the two has gone meanwhile, so the copy is of no use.
        return
    db.execute(sa.update(objects).where(objects.c.key == old.key).values(key=key, stored_size=stored_size))
    db.execute(sa.update(leases).where(leases.c.key == old.key).values(key=key))
    being_erased = sa.select(erasing).where(erasing.c.namespace == old.namespace, erasing.c.key == old.key)
    if has_rows(db, being_erased):
        erasure.add(db, old.namespace, [key])  # The erasure must reach the copy too.
    else:
        erasure.add(db, old.namespace, [old.key])
    totals.add_chunks(db, old.namespace, {old.digest: stored_size - old.stored_size})


def erase_leftovers(db: Transaction, namespace: str, version: int) -> None:
    """Have some stale objects destroyed: doomed ones, and uploads whose sessions have ended."""
    query = sa.select(objects.c.key).where(_is_stale(namespace, version), ~IS_LIVE, garbage.unleased_now(db))
    erasure.add(db, namespace, db.execute(query.limit(garbage.BATCH)).scalars().all())


def is_converted(db: Transaction, namespace: str, version: int) -> bool:
    """Whether no stale object is left, in the catalog or waiting to be destroyed."""
    if has_rows(db, sa.select(objects.c.key).where(_is_stale(namespace, version))):
        return False
    return not erasure.pending(db, namespace)


def settle(db: Transaction, namespace: str, version: int) -> bool:
    """Drop the earlier keys, if nothing needs them. Returns whether it did."""
    setting = key_versions.setting(db, namespace, lock=True)
    if setting is None or setting.version != version:
        return False
    if not is_converted(db, namespace, version):
        return False
    _drop_stale_prefixes(db, namespace, version)
    keyring.drop_older(db, namespace, version)
    return True


def mark_settled(db: Transaction, namespace: str, version: int) -> None:
    unrotated = sa.update(encrypted).where(encrypted.c.namespace == namespace, encrypted.c.version == version)
    db.execute(unrotated.values(settled=True))


def mark_unsettled(db: Transaction, namespace: str) -> None:
    db.execute(sa.update(encrypted).where(encrypted.c.namespace == namespace).values(settled=False))


def some_artifacts(db: Transaction, namespace: str, most: int) -> list[ArtifactRow]:
    query = sa.select(artifacts).where(artifacts.c.namespace == namespace)
    return fetch_all(db, ArtifactRow, query.limit(most))


def doom_all(db: Transaction, namespace: str) -> int:
    """Doom every object of a namespace, and return the bytes that were live."""
    in_namespace = objects.c.namespace == namespace
    size = db.execute(sa.select(sa.func.sum(objects.c.stored_size)).where(in_namespace, IS_LIVE)).scalar()
    db.execute(sa.update(objects).where(in_namespace).values(key_versions.DOOMED))
    return int(size or 0)
