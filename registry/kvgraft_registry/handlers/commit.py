"""Making an artifact visible. It is visible only when it is complete and has been verified."""

from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats import attestation, schedule
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Claim, Deposit, Dispute
from kvgraft.formats.keys import KeyId
from kvgraft.rpc.calls import Right
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import chunks, publishing, sessions, tags, transparency_log
from kvgraft_registry.catalog.artifacts import find, load, require
from kvgraft_registry.catalog.callers import signers
from kvgraft_registry.catalog.database import Transaction, lock_catalog, now
from kvgraft_registry.catalog.usage import last_use
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.handlers.chunks import content


def commit(call: Call, request: pb.CommitArtifactRequest) -> pb.CommitArtifactResponse:
    """Check an artifact, and record it with its attestations and its tag in one transaction."""
    namespace = request.namespace
    if request.mirrored:
        call.caller.require(Right.ADMIN, namespace)
    artifact = Artifact(request.artifact.manifest, request.artifact.attestations)
    if not artifact.claims(Deposit):
        raise InvalidInput(f"{artifact.digest.short} has no deposit attestation")
    tag = attestation.verify_tag(request.tag) if request.tag else None
    if tag and tag.subject != artifact.digest:
        raise InvalidInput(f"the tag is for {tag.subject.short}, not for {artifact.digest.short}")
    opening = _check_tokens(call, namespace, artifact) if artifact.kind == "state" else None

    store_time = call.store.estimate_now()
    with call.database.write() as db:
        if request.session:
            sessions.close_session(db, namespace, request.session)
        # Held until the end, so that no collection can doom a chunk that is about to be referenced.
        held = chunks.live(db, namespace, (chunk.digest for chunk in artifact.chunks), lock=True)
        chunks.require_live(held, artifact.chunks)
        lock_catalog(db)
        accepted, dropped = publishing.accepted_attestations(
            db, namespace, artifact, mirrored=request.mirrored
        )
        existing = find(db, namespace, artifact.digest)
        if existing:
            number = existing.id
        else:
            transparency_log.append(db, call.caller.label, "publish", namespace, artifact=artifact.digest)
            number = publishing.insert(db, namespace, artifact, opening)
        last_use.record(db, [number], now(db), store_time)
        divergent = [] if existing else publishing.record_results(db, namespace, number, artifact)
        for found in accepted:
            _add_attestation(call, db, namespace, number, artifact, found)
        if tag:
            tags.apply(db, call.caller.label, namespace, tag)
    if divergent:
        call.events.diverged()
    call.store.try_update_marker()
    return pb.CommitArtifactResponse(created=not existing, divergent_steps=divergent, dropped=dropped)


def attest(call: Call, request: pb.AttestRequest) -> pb.AttestResponse:
    """Add attestations to a stored artifact. With none, it only checks that the signer could sign here."""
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


def log_dispute(call: Call, request: pb.LogDisputeRequest) -> pb.LogDisputeResponse:
    found = attestation.verify(request.attestation)
    if not isinstance(found.claim, Dispute):
        raise InvalidInput(f"a {found.claim.kind} attestation was given as a dispute")
    with call.change() as db:
        publishing.log_dispute(db, call.caller.label, request.namespace, found)
    return pb.LogDisputeResponse()


def _add_attestation(
    call: Call, db: Transaction, namespace: str, number: int, artifact: Artifact, found: Attestation[Claim]
) -> None:
    is_new = publishing.add_attestation(db, call.caller.label, namespace, number, artifact, found)
    if is_new and isinstance(found.claim, Dispute):
        call.events.disputed()


def _check_tokens(call: Call, namespace: str, artifact: Artifact) -> Digest:
    """Prove that the step keys are those of the tokens, and return the prompt's opening."""
    tokens = artifact.state.tokens
    segments = schedule.unpack_segments(content(call, namespace, tokens.chunks), tokens.segments)
    artifact.state.check_steps(segments)
    return schedule.opening(segments)
