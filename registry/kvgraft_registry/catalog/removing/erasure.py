"""The rows of an erasure: its tombstones, and the objects that it has yet to destroy."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.formats import log_format
from kvgraft_registry.catalog import artifacts, tags, transparency_log
from kvgraft_registry.catalog.chunks import REFERS
from kvgraft_registry.catalog.database import Transaction, upsert
from kvgraft_registry.catalog.database.statements import dialect_insert
from kvgraft_registry.catalog.removing import garbage
from kvgraft_registry.catalog.schema import artifact_chunks, erasing, leases, objects, wanted


def tombstones(db: Transaction, namespace: str, digest: str) -> list[log_format.Body]:
    entries = transparency_log.about(db, namespace, digest, event=log_format.NOTICE)
    return [entry.body for entry in entries if entry.body and entry.erasure]


def bury(db: Transaction, actor: str, namespace: str, digest: Digest, erasure: str) -> None:
    """Remove an artifact, if it is there, with even its immutable tags, and log a tombstone."""
    detail = log_format.ERASE + erasure
    if any(body.detail == detail for body in tombstones(db, namespace, digest)):
        return  # The same call, sent again.
    if row := artifacts.find(db, namespace, digest):
        its = sa.select(objects.c.namespace, objects.c.key).where(
            REFERS, artifact_chunks.c.artifact == row.id
        )
        db.execute(
            dialect_insert(db, erasing).from_select(["namespace", "key"], its).on_conflict_do_nothing()
        )
        tags.erase(db, actor, row.id)
        artifacts.remove(db, actor, row)
    transparency_log.append(db, actor, log_format.NOTICE, namespace, artifact=digest, detail=detail)
    # Any of them may be part of the prompt. They are only requests, which servers make again.
    db.execute(sa.delete(wanted).where(wanted.c.namespace == namespace))


def add(db: Transaction, namespace: str, keys: Collection[str]) -> None:
    upsert(db, erasing, [{"namespace": namespace, "key": key} for key in sorted(keys)])


def pending(db: Transaction, namespace: str) -> Sequence[str]:
    query = sa.select(erasing.c.key).where(erasing.c.namespace == namespace).order_by(erasing.c.key)
    return db.execute(query.limit(garbage.BATCH)).scalars().all()


def doom(db: Transaction, keys: Collection[str]) -> tuple[list[str], int]:
    """Returns those that no artifact needs, and their bytes. An upload that has leased one loses it."""
    chosen = objects.c.key.in_(keys)
    db.execute(sa.select(objects.c.key).where(chosen).order_by(objects.c.digest).with_for_update()).all()
    unneeded = sa.select(objects.c.key).where(chosen, garbage.UNNEEDED)
    db.execute(sa.delete(leases).where(leases.c.key.in_(unneeded)))
    doomed = garbage.doom_locked(db, keys)
    # A collection may have dropped a row already, and left the object's old versions.
    needed = garbage.known_keys(db, keys) - {row.key for row in doomed}
    return [key for key in keys if key not in needed], sum(row.stored_size for row in doomed)


def done(db: Transaction, namespace: str, keys: Collection[str]) -> None:
    db.execute(sa.delete(erasing).where(erasing.c.namespace == namespace, erasing.c.key.in_(keys)))
