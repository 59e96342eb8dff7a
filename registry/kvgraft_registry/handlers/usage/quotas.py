"""Reading and setting quotas."""

from kvgraft.base import limits
from kvgraft.rpc.calls import Right
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog.usage import quotas
from kvgraft_registry.handlers.call import LARGEST_NUMBER, Call


def usage(call: Call, request: pb.GetUsageRequest) -> pb.GetUsageResponse:
    with call.database.read() as db:
        reply = quotas.usage(db, request.namespace)
    reply.keeps_deleted = call.store.keeps_deleted
    return reply


def set_quota(call: Call, request: pb.SetQuotaRequest) -> pb.SetQuotaResponse:
    # A namespace's own admin is who the quota is there to hold back.
    call.caller.require(Right.ADMIN, EVERY)
    limits.require_at_most(LARGEST_NUMBER, request.quota_bytes, "bytes in a quota")
    with call.change() as db:
        size = request.quota_bytes if request.HasField("quota_bytes") else None
        quotas.set_quota(db, call.caller.label, request.namespace, size)
    return pb.SetQuotaResponse()
