"""Reading, setting and removing tags."""

from functools import partial

from kvgraft.formats import attestation
from kvgraft.rpc.calls import Right
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import tags
from kvgraft_registry.catalog.database import Transaction
from kvgraft_registry.catalog.removing import removed
from kvgraft_registry.handlers.call import Call


def get(call: Call, request: pb.GetTagRequest) -> pb.GetTagResponse:
    with call.database.read() as db:
        rows = tags.history(db, request.namespace, request.name, request.tag)
    return pb.GetTagResponse(
        attestations=[row.envelope for row in rows if row.artifact], counter=rows[0].counter if rows else 0
    )


def set_tag(call: Call, request: pb.SetTagRequest) -> pb.SetTagResponse:
    entry = attestation.verify_tag(request.attestation)
    if request.mirrored or request.older_than:
        call.caller.require(Right.ADMIN, request.namespace)
    with call.change() as db:
        tags.apply(
            db,
            call.caller.label,
            request.namespace,
            entry,
            mirrored=request.mirrored,
            older_than=request.older_than,
        )
    return pb.SetTagResponse()


def add_version(call: Call, request: pb.AddVersionRequest) -> pb.AddVersionResponse:
    with call.change() as db:
        tags.add_version(db, call.caller.label, request)
    return pb.AddVersionResponse()


def delete(call: Call, request: pb.DeleteTagRequest) -> pb.DeleteTagResponse:
    def remove(db: Transaction) -> pb.DeleteTagResponse:
        deleted = tags.delete(db, call.caller.label, request, partial(removed.remember, db))
        return pb.DeleteTagResponse(deleted=deleted)

    return call.change_once(request, pb.DeleteTagResponse, remove)


def set_immutable(call: Call, request: pb.SetTagImmutableRequest) -> pb.SetTagImmutableResponse:
    if not request.immutable:
        call.caller.require(Right.ADMIN, request.namespace)
    with call.change() as db:
        tags.set_immutable(db, call.caller.label, request)
    return pb.SetTagImmutableResponse()
