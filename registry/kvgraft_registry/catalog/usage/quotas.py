"""Quotas on a namespace's stored bytes. An upload counts at its full size until it is confirmed."""

import sqlalchemy as sa

from kvgraft.errors import QuotaExceeded
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import transparency_log
from kvgraft_registry.catalog.database import Transaction, has_table, now, upsert
from kvgraft_registry.catalog.schema import State, leases, objects, quotas, sessions, wanted


def _stored(db: Transaction, namespace: str) -> int:
    leased = leases.c.key == objects.c.key, leases.c.session == sessions.c.id, sessions.c.expires_at > now(db)
    # An abandoned upload must not block its own retry.
    under_way = (objects.c.state == State.PENDING.value) & sa.exists().where(*leased)
    counted = (objects.c.namespace == namespace) & ((objects.c.state == State.LIVE.value) | under_way)
    sums = [sa.select(sa.func.sum(objects.c.stored_size)).where(counted)]
    if has_table(db, wanted):
        queued = wanted.c.namespace == namespace, wanted.c.expires_at > now(db)
        sums.append(sa.select(sa.func.sum(wanted.c.size)).where(*queued))
    return sum(int(db.execute(query).scalar() or 0) for query in sums)


def _quota(namespace: str) -> sa.Select[int]:
    return sa.select(quotas.c.bytes).where(quotas.c.namespace == namespace)


def require_room(db: Transaction, namespace: str, size: int) -> None:
    # Locked, so that two uploads cannot both take the last of the room.
    quota = db.execute(_quota(namespace).with_for_update()).scalar()
    if quota is not None and (stored := _stored(db, namespace)) + size > quota:
        raise QuotaExceeded(
            f"the namespace {namespace} stores {stored:,} bytes, and {size:,} more would pass its quota of "
            f"{quota:,}: remove artifacts and run `kvgraft gc`, or raise it with `kvgraft quota`"
        )


def usage(db: Transaction, namespace: str) -> pb.GetUsageResponse:
    quota = db.execute(_quota(namespace)).scalar()
    return pb.GetUsageResponse(stored_bytes=_stored(db, namespace), quota_bytes=quota)


def set_quota(db: Transaction, actor: str, namespace: str, size: int | None) -> None:
    transparency_log.append(db, actor, "quota", namespace, detail="none" if size is None else str(size))
    if size is None:
        db.execute(sa.delete(quotas).where(quotas.c.namespace == namespace))
    else:
        upsert(db, quotas, [{"namespace": namespace, "bytes": size}], "bytes")
