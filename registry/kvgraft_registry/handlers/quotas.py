"""Quotas on a namespace's stored bytes. An upload counts at its full size until it is confirmed."""

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.errors import QuotaExceeded
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY, Right
from kvgraft_registry.catalog.database import now, upsert
from kvgraft_registry.catalog.schema import State, leases, objects, quotas, sessions
from kvgraft_registry.handlers import transparency_log
from kvgraft_registry.handlers.call import Call


def _stored(db: sa.Connection, namespace: str) -> int:
    leased = leases.c.key == objects.c.key, leases.c.session == sessions.c.id, sessions.c.expires_at > now(db)
    # An abandoned upload must not block its own retry.
    under_way = (objects.c.state == State.PENDING.value) & sa.exists().where(*leased)
    counted = (objects.c.namespace == namespace) & ((objects.c.state == State.LIVE.value) | under_way)
    return int(db.execute(sa.select(sa.func.sum(objects.c.stored_size)).where(counted)).scalar() or 0)


def _quota(namespace: str) -> sa.Select[int]:
    return sa.select(quotas.c.bytes).where(quotas.c.namespace == namespace)


def require_room(db: sa.Connection, namespace: str, size: int) -> None:
    # Locked, so that two uploads cannot both take the last of the room.
    quota = db.execute(_quota(namespace).with_for_update()).scalar()
    if quota is not None and (stored := _stored(db, namespace)) + size > quota:
        raise QuotaExceeded(
            f"the namespace {namespace} stores {stored:,} bytes, and {size:,} more would pass its quota of "
            f"{quota:,}: remove artifacts and run `kvgraft gc`, or raise it with `kvgraft quota`"
        )


def usage(call: Call, request: pb.GetUsageRequest) -> pb.GetUsageResponse:
    with call.database.read() as db:
        quota = db.execute(_quota(request.namespace)).scalar()
        return pb.GetUsageResponse(stored_bytes=_stored(db, request.namespace), quota_bytes=quota)


def set_quota(call: Call, request: pb.SetQuotaRequest) -> pb.SetQuotaResponse:
    # A namespace's own admin is who the quota is there to hold back.
    call.caller.require(Right.ADMIN, EVERY)
    limits.require_at_most(1 << 62, request.quota_bytes, "bytes in a quota")
    with call.change() as db:
        transparency_log.append(
            call,
            db,
            "quota",
            request.namespace,
            detail=str(request.quota_bytes if request.HasField("quota_bytes") else "none"),
        )
        if request.HasField("quota_bytes"):
            upsert(db, quotas, [{"namespace": request.namespace, "bytes": request.quota_bytes}], "bytes")
        else:
            db.execute(sa.delete(quotas).where(quotas.c.namespace == request.namespace))
    return pb.SetQuotaResponse()
