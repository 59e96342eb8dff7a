"""Registering signers, and retiring and revoking keys."""

from kvgraft.base import limits
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.formats import keys
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import check_name
from kvgraft.rpc.calls import Right
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog import transparency_log
from kvgraft_registry.catalog.callers import delegations, signers
from kvgraft_registry.handlers.call import Call


def set_signer(call: Call, request: pb.SetSignerRequest) -> pb.SetSignerResponse:
    namespace = request.namespace
    key = KeyId(request.key)
    with call.change() as db:
        names = {row.key: row.name for row in signers.of_namespace(db, namespace) if row.active}
        if not request.remove:
            name = check_name(request.name, "key name")
            if status := signers.ended(db, key):
                raise InvalidInput(f"the key {key.short} is {status}, and cannot be a signer")
            if any(other != key and name == taken for other, taken in names.items()):
                raise InvalidInput(f"another signer of the namespace {namespace} is named {name}")
            limits.require_at_most(limits.TRUSTED_KEYS, len({*names, key}), "signers of a namespace")
        elif key in names:
            name = names[key]
        elif request.mirrored:
            name = check_name(request.name, "key name")
        else:
            raise NotFound(f"the key {key.short} is not a signer of the namespace {namespace}")
        signers.set_signer(db, call.caller.label, namespace, key, name, active=not request.remove)
    return pb.SetSignerResponse()


def list_signers(call: Call, request: pb.ListSignersRequest) -> pb.ListSignersResponse:
    with call.database.read() as db:
        rows = signers.of_namespace(db, request.namespace)
        delegates = delegations.in_force(db, request.namespace)
    found = [
        pb.Signer(key=row.key, name=row.name, status=row.status or "active") for row in rows if row.active
    ]
    return pb.ListSignersResponse(signers=found, restricted=bool(rows), delegates=delegates)


def end_key(call: Call, request: pb.EndKeyRequest) -> pb.EndKeyResponse:
    """Retire or revoke a key. It reaches every namespace, so it takes an admin of all or the key itself."""
    key = KeyId(request.key)
    status = "revoked" if request.revoke else "retired"
    with call.change() as db:
        is_writer = any(right >= Right.WRITE for right in call.caller.grants.values())
        signed = keys.end_request(transparency_log.origin(db), revoke=request.revoke)
        if not (is_writer and key.verifies(request.proof, signed)):
            call.caller.require(Right.ADMIN, EVERY)
        before = signers.ended(db, key)
        if before not in (status, "revoked"):
            signers.end(db, call.caller.label, key, status)
    return pb.EndKeyResponse(status="revoked" if before == "revoked" else status)
