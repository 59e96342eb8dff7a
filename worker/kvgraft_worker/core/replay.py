"""Computing an artifact again from its tokens. Nothing is grafted, and every step is compared."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import accumulate

import numpy as np

from kvgraft.base import limits
from kvgraft.base.digest import Bytes, Digest
from kvgraft.connection.connection import Connection
from kvgraft.connection.verifier import TrustVerifier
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


def _first_tensor(resolved: ArtifactWithSource, place: ChunkPosition, computed: Sequence[Bytes]) -> str:
    """Name the first tensor in a chunk whose stored bytes differ, or its layers if they cannot be read."""
    step = resolved.artifact.state.steps[place.step]
    part: Part = resolved.artifact.state.parts[place.part]
    with suppress(KvgraftError, ValueError):
        stored = resolved.source.content(step.parts[place.part][place.chunk : place.chunk + 1])
        differs = codec.as_bytes(stored) != np.concatenate(computed)
        offset = place.chunk * limits.CHUNK_BYTES + differs.argmax()
        ends = accumulate(tensor.size(step.tokens) for tensor in part.tensors)
        for tensor, end in zip(part.tensors, ends, strict=True):
            if end > offset:
                return tensor.name
        return part.group
    return f"the {part.group} layers"


def _compare(
    runner: ModelRunner, resolved: ArtifactWithSource, logits: set[Digest], progress: Progress | None
) -> Replay | Dispute:
    """Compute an artifact's steps, and dispute the first that differs.

    `logits` has the hashes that trusted depositors signed for the last step.
    """
    state = resolved.artifact.state
    tokens = Prompt(resolved.segments())
    prompt.check(tokens, runner.engine)
    steps = runner.plan(tokens)[: len(state.steps)]
    if state.parts != runner.engine.layout:
        return Dispute(step=0, key=steps[0].key, tensor="the layout")
    differing: dict[ChunkPosition, Sequence[Bytes]] = {}

    def note_differing(batch: Sequence[tuple[ChunkPosition, Chunk, Sequence[Bytes]]]) -> None:
        for place, chunk, content in batch:
            listed = state.steps[place.step].parts[place.part]
            if place.chunk >= len(listed) or listed[place.chunk] != chunk:
                differing[place] = content

    computation = Computation(runner.open(tokens.token_count), state.parts, note_differing)
    wanted = [[bool(chunks) for chunks in step.parts] for step in state.steps]
    with closing(computation.run(steps, wanted, progress)) as computed:
        for number, (stored, replayed) in enumerate(zip(state.steps, computed, strict=True)):
            for index, chunks in enumerate(stored.parts):
                if chunks != replayed.parts[index]:
                    places = (ChunkPosition(number, index, at) for at in range(len(replayed.parts[index])))
                    place = next(
                        (place for place in places if place in differing), ChunkPosition(number, index, 0)
                    )
                    tensor = _first_tensor(resolved, place, differing.get(place, []))
                    digests = tuple(chunk.digest for chunk in chunks)
                    return Dispute(step=number, key=stored.key, part=index, chunks=digests, tensor=tensor)
    if steps[-1].end == tokens.token_count and logits and computation.logits not in logits:
        return Dispute(step=len(steps) - 1, key=steps[-1].key, tensor="the logits")
    return Replay(logits=computation.logits)


def _trusted_deposits(verifier: TrustVerifier, resolved: ArtifactWithSource) -> list[Deposit]:
    """Return what trusted keys claimed when they deposited an artifact.

    A stranger could add a deposit with a wrong hash, to have a good artifact disputed.
    """
    trusted = verifier.trust(resolved.namespace).depositors
    return [deposit.claim for deposit in resolved.artifact.claims(Deposit) if deposit.signer in trusted]


def _verdict(
    verifier: TrustVerifier, runner: ModelRunner, resolved: ArtifactWithSource, progress: Progress | None
) -> Replay | Dispute:
    """Replay an artifact, and return the claim to sign. A machine with another canary may not dispute."""
    claims = _trusted_deposits(verifier, resolved)
    fingerprint = runner.fingerprint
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
    """Sign anew the tags that the key `old` gave an artifact `before` a time, and return their names."""
    artifact = resolved.artifact
    verifier = connection.verifier
    row = connection.catalog.artifacts.summary(resolved.namespace, artifact.digest)
    if not row:
        return ()
    adopted = []
    for tag in row.tags:
        name = Reference.parse_tag(tag, resolved.namespace)
        known = verifier.tags.seen(name)
        for entry in verifier.tags.entries(name):
            if entry.signer != old or entry.subject != artifact.digest:
                continue
            if not verifier.logged_before(resolved.namespace, entry, before):
                continue
            verifier.tags.advance(entry, known)
            connection.publisher.set_tag(replace(name, date_is_pinned=entry.claim.date_is_pinned), artifact)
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
    """Compute an artifact again, and sign that it matches or dispute it.

    With `adopt`, what that key signed `before` a time is signed anew, if the artifact is right.
    """
    artifact = resolved.artifact
    namespace = resolved.namespace
    key = connection.home.signing_key()
    # Whether this key may sign here is found out before the work.
    connection.catalog.artifacts.require_may_attest(namespace, artifact.digest, key.id)
    verdict = _verdict(connection.verifier, runner, resolved, progress)
    claim: Claim = verdict
    old_deposits = [deposit for deposit in artifact.claims(Deposit) if deposit.signer == adopt]
    if isinstance(verdict, Replay) and any(
        connection.verifier.logged_before(namespace, deposit, before) for deposit in old_deposits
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
    is_own_deposit = key.id in {deposit.signer for deposit in artifact.claims(Deposit)}
    return Replayed(
        artifact.digest,
        matches=True,
        own_deposit=is_own_deposit,
        adopted=isinstance(claim, Deposit),
        tags=tags,
    )
