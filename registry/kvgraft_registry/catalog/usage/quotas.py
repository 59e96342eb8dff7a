"""Quotas on a namespace's stored bytes. An upload counts at its full size until it is confirmed."""

import sqlalchemy as sa

from kvgraft.errors import QuotaExceeded
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import totals, transparency_log
from kvgraft_registry.catalog.database import Transaction, now, upsert
from kvgraft_registry.catalog.schema import State, daily_totals, leases, objects, quotas, sessions, wanted


def _stored(db: Transaction, namespace: str) -> int:
    """Return the bytes that count: live chunks, uploads that are under way, and wanted prefixes.

    Each upload asks, so the live ones come from the running totals, and no other object is read.
    """
    time = now(db)
    live = sa.select(sa.func.sum(daily_totals.c.amount)).where(
        daily_totals.c.namespace == namespace, daily_totals.c.name == totals.STORED_BYTES
    )
    # An abandoned upload must not block its own retry.
    leased = sa.select(leases.c.key).join(sessions)
    leased = leased.where(sessions.c.namespace == namespace, sessions.c.expires_at > time)
    under_way = sa.select(sa.func.sum(objects.c.stored_size)).where(
        objects.c.key.in_(leased), objects.c.state == State.PENDING.value
    )
    prefixes = sa.select(sa.func.sum(wanted.c.size)).where(
        wanted.c.namespace == namespace, wanted.c.expires_at > time
    )
    # In one statement, so that an upload which becomes live meanwhile is counted once.
    sums = db.execute(sa.select(*(query.scalar_subquery() for query in (live, under_way, prefixes)))).one()
    return sum(int(each or 0) for each in sums)


def _select_quota(namespace: str) -> sa.Select[int]:
    return sa.select(quotas.c.bytes).where(quotas.c.namespace == namespace)


def require_room(db: Transaction, namespace: str, size: int) -> None:
    """Raise `QuotaExceeded` unless so many more bytes fit."""
    # Locked, so that two uploads cannot both take the last of the room.
    quota = db.execute(_select_quota(namespace).with_for_update()).scalar()
    if quota is None:
        return
    stored = _stored(db, namespace)
    if stored + size > quota:
        raise QuotaExceeded(
            f"the namespace {namespace} stores {stored:,} bytes, and {size:,} more would pass its quota of "
            f"{quota:,}: remove artifacts and run `kvgraft gc`, or raise it with `kvgraft quota`"
        )


def usage(db: Transaction, namespace: str) -> pb.GetUsageResponse:
    quota = db.execute(_select_quota(namespace)).scalar()
    return pb.GetUsageResponse(stored_bytes=_stored(db, namespace), quota_bytes=quota)


def set_quota(db: Transaction, actor: str, namespace: str, size: int | None) -> None:
    """Set a namespace's quota. None lifts it."""
    transparency_log.append(db, actor, "quota", namespace, detail="none" if size is None else str(size))
    if size is None:
        db.execute(sa.delete(quotas).where(quotas.c.namespace == namespace))
    else:
        upsert(db, quotas, [{"namespace": namespace, "bytes": size}], "bytes")
