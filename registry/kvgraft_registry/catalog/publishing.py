"""The rows that a new artifact or attestation adds."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, LimitExceeded
from kvgraft.formats import log_format
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Claim, Deposit, Dispute, Replay, Tag
from kvgraft_registry.catalog import schema, totals, transparency_log
from kvgraft_registry.catalog.artifacts import unshared_bytes
from kvgraft_registry.catalog.callers import signers
from kvgraft_registry.catalog.database import Transaction, insert_many, now, upsert
from kvgraft_registry.catalog.removing import tombstones
from kvgraft_registry.catalog.schema import artifacts, attestations, step_results


def accepted_attestations(
    db: Transaction, namespace: str, artifact: Artifact, *, mirrored: bool
) -> tuple[list[Attestation[Claim]], list[str]]:
    """The attestations whose keys may sign here, and why the rest may not.

    It refuses an artifact that has a tombstone, or no deposit that is accepted.
    """
    # Under the catalog's lock, so that no erasure comes between this and the commit.
    tombstones.require_none(db, namespace, artifact.digest)
    judged = [
        (found, signers.refusal(db, namespace, found.signer, found, mirrored=mirrored))
        for found in artifact.attestations
    ]
    deposits = [refused for found, refused in judged if isinstance(found.claim, Deposit)]
    if all(deposits):
        raise next(filter(None, deposits))
    return [found for found, refused in judged if not refused], [
        str(refused) for _, refused in judged if refused
    ]


def insert(db: Transaction, namespace: str, artifact: Artifact, opening: Digest | None) -> int:
    row = sa.insert(artifacts).values(
        namespace=namespace,
        digest=artifact.digest,
        kind=artifact.kind,
        fingerprint=artifact.fingerprint.digest,
        fingerprint_fields=canonical.encode(dict(artifact.fingerprint)),
        opening=opening,
        prompt=artifact.prompt_digest,
        model=artifact.claims(Deposit)[0].claim.model[:200].replace("\0", ""),
        tokens=artifact.tokens,
        size=artifact.size,
        created_at=now(db),
        used_at=0,
    )
    key: Any = db.execute(row).inserted_primary_key
    number = int(key.id)
    db.execute(sa.insert(schema.manifests).values(artifact=number, data=artifact.data))
    references = sa.insert(schema.artifact_chunks).values(artifact=number, namespace=namespace)
    insert_many(db, references, ({"digest": chunk.digest} for chunk in artifact.chunks))
    totals.add(db, namespace, {totals.ARTIFACTS: 1, totals.NEEDED_BYTES: unshared_bytes(db, number)})
    return number


def _results(artifact: Artifact) -> Iterator[dict[str, object]]:
    for step in artifact.state.steps:
        for part, held in enumerate(step.parts):
            if held:
                yield {"key": step.key, "part": part, "result": Digest.of(canonical.encode(held))}


def record_results(db: Transaction, namespace: str, number: int, artifact: Artifact) -> list[Digest]:
    """Record what each step came to, and return the keys for which another artifact has other bytes."""
    if artifact.kind != "state":
        return []
    insert_many(db, sa.insert(step_results).values(namespace=namespace, artifact=number), _results(artifact))
    ours, theirs = step_results, step_results.alias()

    def rival(differs: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
        same_step = [theirs.c[name] == ours.c[name] for name in ("namespace", "key", "part")]
        return sa.select(theirs.c.artifact).where(*same_step, differs).limit(1).scalar_subquery()

    # Two ranges, where `!=` would walk over every artifact that agrees.
    other = sa.func.coalesce(rival(theirs.c.result < ours.c.result), rival(theirs.c.result > ours.c.result))
    rivals = {k: o for k, o in db.execute(sa.select(ours.c.key, other).where(ours.c.artifact == number)) if o}
    return [step.key for step in artifact.state.steps if step.key in rivals][: limits.BATCH]


def log_dispute(db: Transaction, actor: str, namespace: str, found: Attestation[Claim]) -> None:
    """One that is not kept with its artifact."""
    facts = {"artifact": found.subject, "key": found.signer}
    envelope = log_format.encode_envelope(found.envelope)
    transparency_log.append(db, actor, log_format.DISPUTE, namespace, envelope=envelope, **facts)


def add_attestation(
    db: Transaction, actor: str, namespace: str, number: int, artifact: Artifact, found: Attestation[Claim]
) -> bool:
    """Keep a key's first attestation of each kind, and index its steps. Returns whether it was the first."""
    if isinstance(found.claim, Tag):
        raise InvalidInput("a tag was given among an artifact's attestations")
    columns = attestations.c.kind, attestations.c.signer, sa.func.length(attestations.c.envelope)
    known = {
        (kind, signer): size
        for kind, signer, size in db.execute(sa.select(*columns).where(attestations.c.artifact == number))
    }
    if (found.claim.kind, found.signer) in known:
        return False
    envelope = ""
    if isinstance(found.claim, Dispute):
        envelope = log_format.encode_envelope(found.envelope)
    try:
        limits.require_at_most(limits.ATTESTATIONS, len(known) + 1, "attestations on one artifact")
        size = sum(known.values()) + len(found.envelope)
        limits.require_at_most(limits.ALL_ATTESTATION_BYTES, size, "bytes of attestations")
    except LimitExceeded:
        if not envelope:
            raise
        # Filling an artifact up must not shield it. Clients hear of a dispute from the log in any case.
        log_dispute(db, actor, namespace, found)
        return True
    row = {
        "artifact": number,
        "kind": found.claim.kind,
        "signer": str(found.signer),
        "envelope": found.envelope,
    }
    db.execute(sa.insert(attestations).values(row))
    event = "attest" if found.claim.kind == Claim.kind else found.claim.kind
    transparency_log.append(
        db,
        actor,
        event,
        namespace,
        artifact=artifact.digest,
        key=found.signer,
        attestation=found.digest,
        envelope=envelope,
    )
    if artifact.kind == "state" and isinstance(found.claim, Deposit | Replay):
        deposited = isinstance(found.claim, Deposit)
        vouched = {
            "namespace": namespace,
            "signer": str(found.signer),
            "artifact": number,
            "deposited": deposited,
        }
        rows = [vouched | {"key": step.key} for step in artifact.state.steps]
        upsert(db, schema.steps, rows, *["deposited"] * deposited)
    return True
