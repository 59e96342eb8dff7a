"""Delegations, which the registry only carries. A reader checks each against the roots that it trusts."""

from collections.abc import Sequence

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.formats import log_format
from kvgraft.formats.attestation import Attestation, Delegation, delegation_id
from kvgraft_registry.catalog import transparency_log
from kvgraft_registry.catalog.database import Transaction, has_table, now
from kvgraft_registry.catalog.schema import delegations, ended_keys

_REVOKED = sa.exists().where(ended_keys.c.key == delegations.c.id)


def in_force(db: Transaction, namespace: str) -> Sequence[str]:
    """The keys that have one."""
    root_ended = sa.exists().where(ended_keys.c.key == delegations.c.root)
    good = delegations.c.namespace == namespace, delegations.c.expires_at > now(db), ~_REVOKED, ~root_ended
    query = sa.select(delegations.c.key).where(*good).distinct()
    return db.execute(query).scalars().all() if has_table(db, delegations) else []


def exist(db: Transaction, namespace: str, key: str) -> bool:
    return bool(db.execute(sa.select(delegations.c.id).filter_by(namespace=namespace, key=str(key))).first())


def unrevoked(db: Transaction, namespace: str, key: str) -> Sequence[str]:
    theirs = delegations.c.namespace == namespace, delegations.c.key == str(key)
    return db.execute(sa.select(delegations.c.id).where(*theirs, ~_REVOKED)).scalars().all()


def best(db: Transaction, namespace: str) -> list[bytes]:
    """For each root and key, the one that lasts longest. Ended ones count too, for their keys' disputes."""
    query = sa.select(delegations).where(delegations.c.namespace == namespace)
    rows = (
        db.execute(query.order_by(~_REVOKED, delegations.c.expires_at)) if has_table(db, delegations) else ()
    )
    return list({(row.root, row.key): row.envelope for row in rows}.values())


def add(db: Transaction, actor: str, found: Attestation[Delegation]) -> None:
    claim, ours = found.claim, delegations.c.namespace == found.claim.namespace
    row = {"namespace": claim.namespace, "key": str(claim.key), "id": str(delegation_id(found))}
    if db.execute(sa.select(delegations.c.id).filter_by(**row)).first():
        return
    pairs = {*map(tuple, db.execute(sa.select(delegations.c.root, delegations.c.key).where(ours).distinct()))}
    limits.require_at_most(
        limits.TRUSTED_KEYS, len({*pairs, (found.signer, claim.key)}), "delegates of a namespace"
    )
    db.execute(
        sa.insert(delegations).values(
            root=str(found.signer), expires_at=claim.expires, envelope=found.envelope, **row
        )
    )
    facts = {
        "key": claim.key,
        "attestation": found.digest,
        "envelope": log_format.encode_envelope(found.envelope),
    }
    transparency_log.append(db, actor, log_format.DELEGATE, claim.namespace, detail=claim.name, **facts)
