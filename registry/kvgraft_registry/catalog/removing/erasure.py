"""The rows of an erasure: its tombstones, and the objects that it has yet to destroy."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.formats import log_format
from kvgraft_registry.catalog import artifacts, tags, transparency_log
from kvgraft_registry.catalog.conditions import IS_LIVE, REFERS
from kvgraft_registry.catalog.database import Transaction, batches, dialect_insert, upsert
from kvgraft_registry.catalog.records import ArtifactRow
from kvgraft_registry.catalog.removing import garbage, removed
from kvgraft_registry.catalog.removing.garbage import IS_UNNEEDED
from kvgraft_registry.catalog.schema import artifact_chunks, erasing, leases, objects, wanted


def tombstones(db: Transaction, namespace: str, digest: str) -> list[log_format.Body]:
    """List every tombstone that an artifact has had, oldest first, even those that were lifted."""
    entries = transparency_log.about(db, namespace, digest, event=log_format.OTHER_NOTICE)
    return [entry.body for entry in entries if entry.body and entry.erasure]


def bury(db: Transaction, actor: str, namespace: str, digest: Digest, erasure: str) -> None:
    """Remove an artifact, if it is there, with even its immutable tags, and log a tombstone."""
    detail = log_format.ERASE + erasure
    if any(body.detail == detail for body in tombstones(db, namespace, digest)):
        return  # The same call, sent again.
    if row := artifacts.find(db, namespace, digest):
        _remove(db, actor, row)
    removed.forget(db, namespace, digest)
    transparency_log.append(db, actor, log_format.OTHER_NOTICE, namespace, artifact=digest, detail=detail)
    # Any of them may be part of the prompt. They are only requests, which servers make again.
    db.execute(sa.delete(wanted).where(wanted.c.namespace == namespace))


def _remove(db: Transaction, actor: str, row: ArtifactRow) -> None:
    """Remove an artifact, and list its objects to be destroyed."""
    its_objects = sa.select(objects.c.namespace, objects.c.key).where(
        REFERS, artifact_chunks.c.artifact == row.id
    )
    listing = dialect_insert(db, erasing).from_select(["namespace", "key"], its_objects)
    db.execute(listing.on_conflict_do_nothing())
    tags.erase(db, actor, row.id)
    leased = db.execute(its_objects.where(sa.exists().where(leases.c.key == objects.c.key))).all()
    artifacts.remove(db, actor, row)
    for batch in batches(each.key for each in leased):
        _end_leases_on_unneeded(db, batch)


def _end_leases_on_unneeded(db: Transaction, keys: Collection[str]) -> None:
    """End the leases on those objects that no artifact needs. An upload that relies on one loses it."""
    unneeded = sa.select(objects.c.key).where(objects.c.key.in_(keys), IS_UNNEEDED)
    db.execute(sa.delete(leases).where(leases.c.key.in_(unneeded)))


def add(db: Transaction, namespace: str, keys: Collection[str]) -> None:
    """List objects to be destroyed with all their versions."""
    upsert(db, erasing, [{"namespace": namespace, "key": key} for key in sorted(keys)])


def add_refused(db: Transaction, namespace: str, session: str, chunks: Collection[str]) -> None:
    """Add what a refused upload holds or lists, unless an artifact needs it."""
    unneeded = sa.select(objects.c.key).where(objects.c.namespace == namespace, IS_UNNEEDED)
    leased = sa.select(leases.c.key).where(leases.c.session == session)
    keys = set(db.execute(unneeded.where(objects.c.key.in_(leased))).scalars())
    for batch in batches(chunks):
        keys.update(db.execute(unneeded.where(objects.c.digest.in_(batch))).scalars())
    add(db, namespace, keys)


def add_unneeded(db: Transaction, namespace: str, after: str) -> str | None:
    """Add a run of the namespace's objects that no artifact needs. Returns the key to go on from, if any."""
    is_in_window, end_of_window = garbage.window_after(db, after)
    unneeded = sa.select(objects.c.key).where(is_in_window, objects.c.namespace == namespace, IS_UNNEEDED)
    add(db, namespace, db.execute(unneeded.order_by(objects.c.key)).scalars().all())
    return end_of_window


def pending(db: Transaction, namespace: str, *, only_doomed: bool = False) -> Sequence[str]:
    """Return the keys of some objects that are to be destroyed, and that no upload holds.

    `only_doomed` leaves an erased artifact's objects to its erasure, which reports how many they were.
    """
    query = sa.select(erasing.c.key).where(
        erasing.c.namespace == namespace, garbage.unleased_now(db, erasing.c.key)
    )
    if only_doomed:
        query = query.where(~sa.exists().where(objects.c.key == erasing.c.key, IS_LIVE))
    return db.execute(query.order_by(erasing.c.key).limit(garbage.BATCH)).scalars().all()


def waiting(db: Transaction, namespace: str) -> int:
    """Count the objects that are to be destroyed, and that no artifact needs."""
    query = sa.select(sa.func.count()).join_from(erasing, objects, objects.c.key == erasing.c.key)
    return db.execute(query.where(erasing.c.namespace == namespace, IS_UNNEEDED)).scalar_one()


def doom(db: Transaction, keys: Collection[str]) -> tuple[list[str], int]:
    """Doom those of some objects that no artifact needs. Returns their keys, and their bytes."""
    lock = (
        sa.select(objects.c.key).where(objects.c.key.in_(keys)).order_by(objects.c.digest).with_for_update()
    )
    db.execute(lock).all()
    _end_leases_on_unneeded(db, keys)
    doomed = garbage.doom_locked(db, keys)
    # A key with no row counts too: a collection may have dropped that, and left the object's old versions.
    needed = garbage.known_keys(db, keys) - {row.key for row in doomed}
    return [key for key in keys if key not in needed], sum(row.stored_size for row in doomed)


def done(db: Transaction, namespace: str, keys: Collection[str]) -> None:
    """Take objects off the list of those to be destroyed."""
    db.execute(sa.delete(erasing).where(erasing.c.namespace == namespace, erasing.c.key.in_(keys)))
