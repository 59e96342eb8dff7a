"""Computing an artifact again from its tokens. Nothing is grafted, and every step is compared."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import accumulate

import numpy as np

from kvgraft.base import limits
from kvgraft.base.digest import Bytes, Digest
from kvgraft.connection.connection import Connection
from kvgraft.errors import FingerprintMismatch, KvgraftError
from kvgraft.formats import attestation, codec
from kvgraft.formats.attestation import Attestation, Claim, Deposit, Dispute, Replay
from kvgraft.formats.keys import KeyId
from kvgraft.formats.manifest import Chunk, Part
from kvgraft.formats.reference import Reference
from kvgraft.transfer.source import ArtifactWithSource, Progress
from kvgraft.trust.notices import Disputed
from kvgraft_worker.base import prompt
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.base.results import Replayed
from kvgraft_worker.core.computation import ChunkPosition, Computation
from kvgraft_worker.core.model_runner import ModelRunner


def _first_tensor(resolved: ArtifactWithSource, place: ChunkPosition, ours: Sequence[Bytes]) -> str:
    """The name of the first tensor in a chunk whose stored bytes differ, if they can be read."""
    stored = resolved.artifact.state.steps[place.step]
    part: Part = resolved.artifact.state.parts[place.part]
    with suppress(KvgraftError, ValueError):
        theirs = resolved.source.content(stored.parts[place.part][place.chunk :][:1])
        first = place.chunk * limits.CHUNK_BYTES + (codec.as_bytes(theirs) != np.concatenate(ours)).argmax()
        ends = accumulate(tensor.size(stored.tokens) for tensor in part.tensors)
        return next((t.name for t, end in zip(part.tensors, ends, strict=True) if end > first), part.group)
    return f"the {part.group} layers"


def _compare(
    runner: ModelRunner, resolved: ArtifactWithSource, logits: set[Digest], progress: Progress | None
) -> Replay | Dispute:
    state, tokens = resolved.artifact.state, Prompt(resolved.segments())
    prompt.check(tokens, runner.engine)
    steps = runner.plan(tokens)[: len(state.steps)]
    if state.parts != runner.engine.layout:
        return Dispute(step=0, key=steps[0].key, tensor="the layout")
    differing: dict[ChunkPosition, Sequence[Bytes]] = {}

    def note_differing(batch: Sequence[tuple[ChunkPosition, Chunk, Sequence[Bytes]]]) -> None:
        for place, chunk, content in batch:
            if state.steps[place.step].parts[place.part][place.chunk :][:1] != (chunk,):
                differing[place] = content

    computation = Computation(runner.open(tokens.token_count), state.parts, note_differing)
    wanted = [[bool(chunks) for chunks in step.parts] for step in state.steps]
    with closing(computation.run(steps, wanted, progress)) as computed:
        for number, (theirs, ours) in enumerate(zip(state.steps, computed, strict=True)):
            for index, chunks in enumerate(theirs.parts):
                if chunks != ours.parts[index]:
                    places = (ChunkPosition(number, index, at) for at in range(len(ours.parts[index])))
                    place = next(
                        (place for place in places if place in differing), ChunkPosition(number, index, 0)
                    )
                    tensor = _first_tensor(resolved, place, differing.get(place, []))
                    digests = tuple(chunk.digest for chunk in chunks)
                    return Dispute(step=number, key=theirs.key, part=index, chunks=digests, tensor=tensor)
    if steps[-1].end == tokens.token_count and logits and computation.logits not in logits:
        return Dispute(step=len(steps) - 1, key=steps[-1].key, tensor="the logits")
    return Replay(logits=computation.logits)


def _claims(connection: Connection, resolved: ArtifactWithSource) -> list[Deposit]:
    """A stranger could add a deposit with a wrong hash, to have a good artifact disputed."""
    trusted = connection.verifier.trust(resolved.namespace).depositors
    return [deposit.claim for deposit in resolved.artifact.claims(Deposit) if deposit.signer in trusted]


def _verdict(
    connection: Connection, runner: ModelRunner, resolved: ArtifactWithSource, progress: Progress | None
) -> Replay | Dispute:
    claims, fingerprint = _claims(connection, resolved), runner.fingerprint
    logits = {claim.logits for claim in claims if claim.logits}
    verdict = _compare(runner, resolved, logits, runner.watching(fingerprint, progress))
    runner.require_unchanged(fingerprint, signing=True)  # A dispute is a signature too.
    canaries = {claim.canary for claim in claims if claim.canary}
    if isinstance(verdict, Dispute) and canaries and runner.attested_canary not in canaries:
        raise FingerprintMismatch(
            f"{resolved.label} differs here at step {verdict.step}, but so does the canary that its "
            "depositor signed: this machine computes other bits, and can neither replay nor dispute it"
        )
    return verdict


def _adopt_tags(
    connection: Connection, resolved: ArtifactWithSource, old: KeyId, before: float | None
) -> tuple[str, ...]:
    artifact, adopted = resolved.artifact, []
    if row := connection.catalog.artifacts.summary(resolved.namespace, artifact.digest):
        for name in (Reference.parse_tag(tag, resolved.namespace) for tag in row.tags):
            known = connection.verifier.tags.seen(name)
            for entry in connection.verifier.tags.entries(name):
                if (entry.signer, entry.subject) == (
                    old,
                    artifact.digest,
                ) and connection.verifier.logged_before(resolved.namespace, entry, before):
                    connection.verifier.tags.advance(entry, known)
                    connection.publisher.set_tag(
                        replace(name, date_is_pinned=entry.claim.date_is_pinned), artifact
                    )
                    adopted.append(str(name))
    return tuple(adopted)


def replay(
    connection: Connection,
    runner: ModelRunner,
    resolved: ArtifactWithSource,
    adopt: KeyId | None,
    before: float | None,
    progress: Progress | None,
) -> Replayed:
    """With `adopt`, what that key signed `before` a time is signed anew, if the artifact is right."""
    artifact, namespace, key = resolved.artifact, resolved.namespace, connection.home.signing_key()
    # Whether this key may sign here is found out before the work.
    connection.catalog.artifacts.require_may_attest(namespace, artifact.digest, key.id)
    verdict = _verdict(connection, runner, resolved, progress)
    claim: Claim = verdict
    theirs = [deposit for deposit in artifact.claims(Deposit) if deposit.signer == adopt]
    if isinstance(verdict, Replay) and any(
        connection.verifier.logged_before(namespace, d, before) for d in theirs
    ):
        # Only what was computed here is claimed: the source files were the old key's word.
        origin = runner.engine.origin
        claim = Deposit(
            model=origin.model,
            revision=origin.revision,
            settings=runner.settings(),
            logits=verdict.logits,
            canary=runner.attested_canary,
        )
    envelopes = [attestation.sign(key, artifact.digest, claim).envelope]
    if isinstance(verdict, Dispute):  # This machine knows, whatever the registry does with the news.
        connection.home.record_notices(
            disputes=[Disputed.of(Attestation(envelopes[0], key.id, artifact.digest, verdict))]
        )
    connection.catalog.artifacts.attest(namespace, artifact.digest, envelopes)
    if isinstance(verdict, Dispute):
        return Replayed(artifact.digest, matches=False, step=verdict.step, tensor=verdict.tensor)
    tags = _adopt_tags(connection, resolved, adopt, before) if adopt else ()
    own = key.id in {deposit.signer for deposit in artifact.claims(Deposit)}
    return Replayed(
        artifact.digest, matches=True, own_deposit=own, adopted=isinstance(claim, Deposit), tags=tags
    )
