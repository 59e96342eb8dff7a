"""Making an artifact visible. It is visible only when it is complete and has been verified."""

from collections.abc import Iterator

import sqlalchemy as sa

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, LimitExceeded
from kvgraft.formats import attestation, log_format, schedule
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Claim, Deposit, Dispute, Replay, Tag
from kvgraft.formats.keys import KeyId
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import schema
from kvgraft_registry.catalog.database import now, upsert
from kvgraft_registry.catalog.schema import artifacts, attestations, step_results
from kvgraft_registry.handlers import chunks, lookup, ownership, signers, tags, transparency_log, uploads
from kvgraft_registry.handlers.artifacts import find, load, require
from kvgraft_registry.handlers.call import Call, lock_catalog


def commit(call: Call, request: pb.CommitArtifactRequest) -> pb.CommitArtifactResponse:
    namespace = request.namespace
    artifact = Artifact(request.artifact.manifest, request.artifact.attestations)
    if not artifact.claims(Deposit):
        raise InvalidInput(f"{artifact.digest.short} has no deposit attestation")
    tag = attestation.verify_tag(request.tag) if request.tag else None
    if tag and tag.subject != artifact.digest:
        raise InvalidInput(f"the tag is for {tag.subject.short}, not for {artifact.digest.short}")
    opening = _check_tokens(call, namespace, artifact) if artifact.kind == "state" else None

    with call.database.write() as db:
        if request.session:
            uploads.close_session(db, namespace, request.session)
        # Held until the end, so that no collection can doom a chunk that is about to be referenced.
        held = chunks.live(db, namespace, (chunk.digest for chunk in artifact.chunks), lock=True)
        chunks.require_live(held, artifact.chunks)
        lock_catalog(db)
        accepted, dropped = _by_signers(db, namespace, artifact)
        existing = find(db, namespace, artifact.digest)
        if not existing:
            transparency_log.append(call, db, "publish", namespace, artifact=artifact.digest)
        number = existing.id if existing else _insert(db, namespace, artifact, opening)
        db.execute(sa.update(artifacts).where(artifacts.c.id == number).values(used_at=now(db)))
        divergent = [] if existing else _record_results(db, namespace, number, artifact)
        for found in accepted:
            _add_attestation(call, db, namespace, number, artifact, found)
        if tag:
            tags.apply(call, db, namespace, tag)
    if divergent:
        call.events.diverged()
    ownership.try_update(call.database, call.store)
    return pb.CommitArtifactResponse(created=not existing, divergent_steps=divergent, dropped=dropped)


def _by_signers(
    db: sa.Connection, namespace: str, artifact: Artifact
) -> tuple[list[Attestation[Claim]], list[str]]:
    """The attestations whose keys may sign here, which must include a deposit, and why the rest may not."""
    judged = [(found, signers.refusal(db, namespace, found.signer, found)) for found in artifact.attestations]
    deposits = [refused for found, refused in judged if isinstance(found.claim, Deposit)]
    if all(deposits):
        raise next(filter(None, deposits))
    return [found for found, refused in judged if not refused], [
        str(refused) for _, refused in judged if refused
    ]


def attest(call: Call, request: pb.AttestRequest) -> pb.AttestResponse:
    namespace = request.namespace
    with call.database.read() as db:
        if request.signer:
            signers.require(db, namespace, KeyId(request.signer))
        manifest = load(db, require(db, namespace, request.digest).id, signers=()).manifest
    artifact = Artifact(manifest, request.attestations)
    if artifact.attestations:
        with call.change() as db:
            number = require(db, namespace, artifact.digest).id
            for found in artifact.attestations:
                signers.require(db, namespace, found.signer, found)
                _add_attestation(call, db, namespace, number, artifact, found)
    return pb.AttestResponse()


def _check_tokens(call: Call, namespace: str, artifact: Artifact) -> Digest:
    """Prove that the step keys are those of the tokens, and return the prompt's opening."""
    tokens = artifact.state.tokens
    segments = schedule.unpack_segments(chunks.content(call, namespace, tokens.chunks), tokens.segments)
    artifact.state.check_steps(segments)
    return schedule.opening(segments)


def _insert(db: sa.Connection, namespace: str, artifact: Artifact, opening: Digest | None) -> int:
    row = sa.insert(artifacts).values(
        namespace=namespace,
        digest=artifact.digest,
        kind=artifact.kind,
        fingerprint=artifact.fingerprint.digest,
        fingerprint_fields=canonical.encode(dict(artifact.fingerprint)),
        opening=opening,
        prompt=Digest.of(canonical.encode(artifact.state.tokens)) if opening else None,
        model=artifact.claims(Deposit)[0].claim.model[:200].replace("\0", ""),
        tokens=artifact.tokens,
        size=artifact.size,
        created_at=now(db),
        used_at=0,
    )
    number: int = db.execute(row.returning(artifacts.c.id)).scalar_one()
    db.execute(sa.insert(schema.manifests).values(artifact=number, data=artifact.data))
    references = sa.insert(schema.artifact_chunks).values(artifact=number, namespace=namespace)
    db.execute(references, [{"digest": chunk.digest} for chunk in artifact.chunks])
    return number


def _results(artifact: Artifact) -> Iterator[dict[str, object]]:
    for step in artifact.state.steps:
        for part, held in enumerate(step.parts):
            if held:
                yield {"key": step.key, "part": part, "result": Digest.of(canonical.encode(held))}


def _record_results(db: sa.Connection, namespace: str, number: int, artifact: Artifact) -> list[Digest]:
    """Record what each step came to, and return the keys for which another artifact has other bytes."""
    results = list(_results(artifact)) if artifact.kind == "state" else []
    if not results:
        return []
    db.execute(sa.insert(step_results).values(namespace=namespace, artifact=number), results)
    ours, theirs = step_results, step_results.alias()

    def rival(differs: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
        same_step = [theirs.c[name] == ours.c[name] for name in ("namespace", "key", "part")]
        return sa.select(theirs.c.artifact).where(*same_step, differs).limit(1).scalar_subquery()

    # Two ranges, where `!=` would walk over every artifact that agrees.
    other = sa.func.coalesce(rival(theirs.c.result < ours.c.result), rival(theirs.c.result > ours.c.result))
    rivals = {k: o for k, o in db.execute(sa.select(ours.c.key, other).where(ours.c.artifact == number)) if o}
    return [step.key for step in artifact.state.steps if step.key in rivals][: limits.BATCH]


def _add_attestation(
    call: Call, db: sa.Connection, namespace: str, number: int, artifact: Artifact, found: Attestation[Claim]
) -> None:
    """Keep a key's first attestation of each kind, and index the steps that it vouches for."""
    if isinstance(found.claim, Tag):
        raise InvalidInput("a tag was given among an artifact's attestations")
    columns = attestations.c.kind, attestations.c.signer, sa.func.length(attestations.c.envelope)
    known = {
        (kind, signer): size
        for kind, signer, size in db.execute(sa.select(*columns).where(attestations.c.artifact == number))
    }
    if (found.claim.kind, found.signer) in known:
        return
    envelope = ""
    if isinstance(found.claim, Dispute):
        envelope = log_format.encode_envelope(found.envelope)
        call.events.disputed()
    try:
        limits.require_at_most(limits.ATTESTATIONS, len(known) + 1, "attestations on one artifact")
        size = sum(known.values()) + len(found.envelope)
        limits.require_at_most(limits.ALL_ATTESTATION_BYTES, size, "bytes of attestations")
    except LimitExceeded:
        if not envelope:
            raise
        # Filling an artifact up must not shield it. Clients hear of a dispute from the log in any case.
        transparency_log.append(
            call,
            db,
            log_format.DISPUTE,
            namespace,
            artifact=artifact.digest,
            key=found.signer,
            envelope=envelope,
        )
        return
    row = {
        "artifact": number,
        "kind": found.claim.kind,
        "signer": str(found.signer),
        "envelope": found.envelope,
    }
    db.execute(sa.insert(attestations).values(row))
    event = "attest" if found.claim.kind == Claim.kind else found.claim.kind
    transparency_log.append(
        call,
        db,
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
        rows = [
            vouched | {"key": lookup.index_key(step.key, artifact.state.format)}
            for step in artifact.state.steps
        ]
        upsert(db, schema.steps, rows, *["deposited"] * deposited)
