"""The rows that a new artifact or attestation adds."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.errors import Denied, InvalidInput, LimitExceeded
from kvgraft.formats import log_format
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Claim, Deposit, Dispute, Replay, Tag
from kvgraft_registry.catalog import schema, totals, transparency_log
from kvgraft_registry.catalog.artifacts import unshared_bytes
from kvgraft_registry.catalog.callers import signers
from kvgraft_registry.catalog.database import Condition, Transaction, insert_many, now, upsert
from kvgraft_registry.catalog.removing import tombstones
from kvgraft_registry.catalog.schema import artifacts, attestations, step_results

_MODEL_NAME_LENGTH = 200


def accepted_attestations(
    db: Transaction, namespace: str, artifact: Artifact, *, mirrored: bool
) -> tuple[list[Attestation[Claim]], list[str]]:
    """Return the attestations whose keys may sign here, and why the rest may not.

    It refuses an artifact that has a tombstone, or no deposit that is accepted.
    """
    # Under the catalog's lock, so that no erasure comes between this and the commit.
    tombstones.require_none(db, namespace, artifact.digest)
    accepted: list[Attestation[Claim]] = []
    refused: list[tuple[Claim, Denied]] = []
    for found in artifact.attestations:
        if refusal := signers.refusal(db, namespace, found.signer, found, mirrored=mirrored):
            refused.append((found.claim, refusal))
        else:
            accepted.append(found)
    if not any(isinstance(found.claim, Deposit) for found in accepted):
        raise next(refusal for claim, refusal in refused if isinstance(claim, Deposit))
    return accepted, [str(refusal) for _, refusal in refused]


def insert(db: Transaction, namespace: str, artifact: Artifact, opening: Digest | None) -> int:
    """Add an artifact with its manifest and its list of chunks, and return its number."""
    model = artifact.claims(Deposit)[0].claim.model
    row = sa.insert(artifacts).values(
        namespace=namespace,
        digest=artifact.digest,
        kind=artifact.kind,
        fingerprint=artifact.fingerprint.digest,
        fingerprint_fields=canonical.encode(dict(artifact.fingerprint)),
        opening=opening,
        prompt=artifact.prompt_digest,
        model=model[:_MODEL_NAME_LENGTH].replace("\0", ""),  # PostgreSQL's text cannot hold a NUL.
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
        for part, chunks in enumerate(step.parts):
            if chunks:
                yield {"key": step.key, "part": part, "result": Digest.of(canonical.encode(chunks))}


def record_results(db: Transaction, namespace: str, number: int, artifact: Artifact) -> list[Digest]:
    """Record what each step came to, and return the keys for which another artifact has other bytes."""
    if artifact.kind != "state":
        return []
    insert_many(db, sa.insert(step_results).values(namespace=namespace, artifact=number), _results(artifact))
    ours = step_results.c
    theirs = step_results.alias().c

    def first_rival(differs: Condition) -> sa.ScalarSelect[int]:
        same_part = (
            (theirs.namespace == ours.namespace) & (theirs.key == ours.key) & (theirs.part == ours.part)
        )
        return sa.select(theirs.artifact).where(same_part, differs).limit(1).scalar_subquery()

    # Two ranges, where `!=` would walk over every artifact that agrees.
    rival = sa.func.coalesce(
        first_rival(theirs.result < ours.result), first_rival(theirs.result > ours.result)
    )
    rows = db.execute(sa.select(ours.key, rival.label("rival")).where(ours.artifact == number))
    divergent = {row.key for row in rows if row.rival}
    return [step.key for step in artifact.state.steps if step.key in divergent][: limits.BATCH]


def log_dispute(db: Transaction, actor: str, namespace: str, found: Attestation[Claim]) -> None:
    """Log a dispute that is not kept with its artifact."""
    transparency_log.append(
        db,
        actor,
        log_format.DISPUTE,
        namespace,
        artifact=found.subject,
        key=found.signer,
        envelope=log_format.encode_envelope(found.envelope),
    )


def add_attestation(
    db: Transaction, actor: str, namespace: str, number: int, artifact: Artifact, found: Attestation[Claim]
) -> bool:
    """Keep a key's first attestation of each kind, and index its steps. Returns whether it was the first."""
    claim = found.claim
    if isinstance(claim, Tag):
        raise InvalidInput("a tag was given among an artifact's attestations")
    sizes = _attestation_sizes(db, number)
    if (claim.kind, found.signer) in sizes:
        return False
    try:
        limits.require_at_most(limits.ATTESTATIONS, len(sizes) + 1, "attestations on one artifact")
        total_size = sum(sizes.values()) + len(found.envelope)
        limits.require_at_most(limits.ALL_ATTESTATION_BYTES, total_size, "bytes of attestations")
    except LimitExceeded:
        if not isinstance(claim, Dispute):
            raise
        # Filling an artifact up must not shield it. Clients hear of a dispute from the log in any case.
        log_dispute(db, actor, namespace, found)
        return True
    db.execute(
        sa.insert(attestations).values(
            artifact=number, kind=claim.kind, signer=str(found.signer), envelope=found.envelope
        )
    )
    is_unknown_kind = claim.kind == Claim.kind
    transparency_log.append(
        db,
        actor,
        "attest" if is_unknown_kind else claim.kind,
        namespace,
        artifact=artifact.digest,
        key=found.signer,
        attestation=found.digest,
        envelope=log_format.encode_envelope(found.envelope) if isinstance(claim, Dispute) else "",
    )
    if artifact.kind == "state" and isinstance(claim, Deposit | Replay):
        _index_steps(db, namespace, number, artifact, found)
    return True


def _attestation_sizes(db: Transaction, number: int) -> dict[tuple[str, str], int]:
    """Return the bytes of each attestation that an artifact has, by kind and signer."""
    query = sa.select(attestations.c.kind, attestations.c.signer, sa.func.length(attestations.c.envelope))
    rows = db.execute(query.where(attestations.c.artifact == number))
    return {(kind, signer): size for kind, signer, size in rows}


def _index_steps(
    db: Transaction, namespace: str, number: int, artifact: Artifact, found: Attestation[Claim]
) -> None:
    is_deposit = isinstance(found.claim, Deposit)
    vouched = {
        "namespace": namespace,
        "signer": str(found.signer),
        "artifact": number,
        "deposited": is_deposit,
    }
    rows = [vouched | {"key": step.key} for step in artifact.state.steps]
    if is_deposit:
        upsert(db, schema.steps, rows, "deposited")  # It outranks the same key's earlier replay.
    else:
        upsert(db, schema.steps, rows)
