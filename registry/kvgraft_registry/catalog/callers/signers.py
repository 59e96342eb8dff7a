"""Which keys may sign in a namespace, and keys that have been retired or revoked.

This keeps a registry tidy. It is not what clients trust: they go by their own policy.
"""

from dataclasses import dataclass

import sqlalchemy as sa

from kvgraft.errors import Denied
from kvgraft.formats import log_format
from kvgraft.formats.attestation import Attestation, Claim
from kvgraft.formats.keys import KeyId
from kvgraft_registry.catalog import transparency_log
from kvgraft_registry.catalog.callers import delegations
from kvgraft_registry.catalog.database import Transaction, fetch_all, upsert
from kvgraft_registry.catalog.schema import ended_keys, signers


@dataclass(frozen=True, slots=True)
class SignerRow:
    """A key that is, or was, registered in a namespace."""

    key: str
    name: str
    active: bool
    """False once it has been unregistered."""
    status: str | None
    """What `ended` says of it."""


def ended(db: Transaction, key: str) -> str | None:
    """Return "retired" or "revoked", or None for a key that is still good."""
    return db.execute(sa.select(ended_keys.c.status).where(ended_keys.c.key == str(key))).scalar()


def _has_ended(key: KeyId, status: str) -> Denied:
    return Denied(f"the key {key.short} is {status}: make a new one with `kvgraft key generate --rotate`")


def refusal(
    db: Transaction,
    namespace: str,
    key: KeyId,
    found: Attestation[Claim] | None = None,
    *,
    mirrored: bool = False,
) -> Denied | None:
    """Return why this key cannot sign here, if it cannot.

    A namespace takes any key until it has had a signer.
    What is `mirrored` may be by a key that was a signer of its source at the time.
    """
    status = ended(db, key)
    if status == "retired" and found and transparency_log.first_record(db, namespace, found.digest):
        return None  # It signed this before it was retired.
    if status:
        return _has_ended(key, status)
    rows = db.execute(sa.select(signers).where(signers.c.namespace == namespace)).all()
    if mirrored or not rows:
        return None
    if any(row.key == key and row.active for row in rows):
        return None
    if key in delegations.in_force(db, namespace):
        return None
    return Denied(
        f"the key {key.short} is not a signer of the namespace {namespace}: "
        f"an admin can run `kvgraft key register {key} --name NAME -n {namespace}`"
    )


def require(
    db: Transaction,
    namespace: str,
    key: KeyId,
    found: Attestation[Claim] | None = None,
    *,
    mirrored: bool = False,
) -> None:
    """Raise the key's `refusal`, if it has one."""
    if refused := refusal(db, namespace, key, found, mirrored=mirrored):
        raise refused


def require_not_ended(db: Transaction, key: KeyId) -> None:
    """Raise if a key is retired or revoked. Any other may sign turns.

    Only servers graft a turn, and they share its key. To register that would have every reader trust it.
    """
    if status := ended(db, key):
        raise _has_ended(key, status)


def of_namespace(db: Transaction, namespace: str) -> list[SignerRow]:
    """List a namespace's signers by name, with those that are no longer active."""
    query = (
        sa.select(signers, ended_keys.c.status)
        .outerjoin_from(signers, ended_keys, ended_keys.c.key == signers.c.key)
        .where(signers.c.namespace == namespace)
        .order_by(signers.c.name)
    )
    return fetch_all(db, SignerRow, query)


def set_signer(db: Transaction, actor: str, namespace: str, key: KeyId, name: str, *, active: bool) -> None:
    """Register a key in a namespace, or unregister it."""
    row = {"namespace": namespace, "key": str(key), "name": name, "active": active}
    upsert(db, signers, [row], "name", "active")
    event = "signer-add" if active else "signer-remove"
    transparency_log.append(db, actor, event, namespace, key=key, detail=name)


def end(db: Transaction, actor: str, key: KeyId, status: str, detail: str = "") -> None:
    """Retire or revoke a key in every namespace."""
    upsert(db, ended_keys, [{"key": str(key), "status": status}], "status")
    event = log_format.REVOKE if status == "revoked" else log_format.RETIRE
    transparency_log.append(db, actor, event, log_format.PUBLIC, key=key, detail=detail)
