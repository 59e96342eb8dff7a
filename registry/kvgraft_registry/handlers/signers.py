"""Which keys may sign in a namespace, and keys that have been retired or revoked.

This keeps a registry tidy. It is not what clients trust: they go by their own policy.
"""

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.errors import Denied, InvalidInput, NotFound
from kvgraft.formats import keys, log_format
from kvgraft.formats.attestation import Attestation, Claim
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY, Right
from kvgraft_registry.catalog.database import upsert
from kvgraft_registry.catalog.schema import ended_keys, signers
from kvgraft_registry.handlers import transparency_log
from kvgraft_registry.handlers.call import Call


def ended(db: sa.Connection, key: str) -> str | None:
    return db.execute(sa.select(ended_keys.c.status).where(ended_keys.c.key == str(key))).scalar()


def refusal(
    db: sa.Connection, namespace: str, key: KeyId, found: Attestation[Claim] | None = None
) -> Denied | None:
    """Why this key cannot sign here, if it cannot. A namespace takes any key until it has had a signer."""
    status = ended(db, key)
    if status == "retired" and found and transparency_log.first_record(db, namespace, found.digest):
        return None
    if status:
        return Denied(f"the key {key.short} is {status}: make a new one with `kvgraft key generate --rotate`")
    rows = db.execute(sa.select(signers).where(signers.c.namespace == namespace)).all()
    if rows and not any(row.key == key and row.active for row in rows):
        return Denied(
            f"the key {key.short} is not a signer of the namespace {namespace}: "
            f"an admin can run `kvgraft key register {key} --name NAME -n {namespace}`"
        )
    return None


def require(db: sa.Connection, namespace: str, key: KeyId, found: Attestation[Claim] | None = None) -> None:
    if refused := refusal(db, namespace, key, found):
        raise refused


def set_signer(call: Call, request: pb.SetSignerRequest) -> pb.SetSignerResponse:
    namespace, key = request.namespace, KeyId(request.key)
    with call.change() as db:
        active = signers.c.namespace == namespace, signers.c.active
        names = {row.key: row.name for row in db.execute(sa.select(signers).where(*active))}
        if request.remove and key not in names:
            raise NotFound(f"the key {key.short} is not a signer of the namespace {namespace}")
        name = names[key] if request.remove else check_name(request.name, "key name")
        if not request.remove:
            if status := ended(db, key):
                raise InvalidInput(f"the key {key.short} is {status}, and cannot be a signer")
            if any(other != key and name == taken for other, taken in names.items()):
                raise InvalidInput(f"another signer of the namespace {namespace} is named {name}")
            limits.require_at_most(limits.TRUSTED_KEYS, len({*names, key}), "signers of a namespace")
        row = {"namespace": namespace, "key": str(key), "name": name, "active": not request.remove}
        upsert(db, signers, [row], "name", "active")
        transparency_log.append(
            call, db, "signer-remove" if request.remove else "signer-add", namespace, key=key, detail=name
        )
    return pb.SetSignerResponse()


def list_signers(call: Call, request: pb.ListSignersRequest) -> pb.ListSignersResponse:
    query = sa.select(signers, ended_keys.c.status).outerjoin_from(
        signers, ended_keys, ended_keys.c.key == signers.c.key
    )
    with call.database.read() as db:
        rows = db.execute(
            query.where(signers.c.namespace == request.namespace).order_by(signers.c.name)
        ).all()
    found = [
        pb.Signer(key=row.key, name=row.name, status=row.status or "active") for row in rows if row.active
    ]
    return pb.ListSignersResponse(signers=found, restricted=bool(rows))


def end_key(call: Call, request: pb.EndKeyRequest) -> pb.EndKeyResponse:
    """It reaches every namespace, so it takes an admin of all of them, or the key itself."""
    key, status = KeyId(request.key), "revoked" if request.revoke else "retired"
    with call.change() as db:
        writer = any(right >= Right.WRITE for right in call.caller.grants.values())
        if not (
            writer
            and key.verifies(
                request.proof, keys.end_request(transparency_log.origin(db), revoke=request.revoke)
            )
        ):
            call.caller.require(Right.ADMIN, EVERY)
        before = ended(db, key)
        if before not in (status, "revoked"):
            upsert(db, ended_keys, [{"key": str(key), "status": status}], "status")
            transparency_log.append(
                call,
                db,
                log_format.REVOKE if request.revoke else log_format.RETIRE,
                log_format.PUBLIC,
                key=key,
            )
    return pb.EndKeyResponse(status="revoked" if before == "revoked" else status)
