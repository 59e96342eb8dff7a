"""Computing a prompt's state and storing it as it comes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import takewhile

from kvgraft import attestation, canonical, codec, limits, manifest, schedule
from kvgraft.artifact import Artifact
from kvgraft.attestation import Deposit, Source
from kvgraft.connection import Connection
from kvgraft.digest import Bytes, Digest
from kvgraft.errors import KvgraftWarning
from kvgraft.lookup import Match, PrefixSearch
from kvgraft.manifest import Chunk, Part, StateManifest, StoredStep, Tokens
from kvgraft.reference import Reference
from kvgraft.schedule import Step
from kvgraft.source import Progress
from kvgraft.upload import Upload
from kvgraft_worker.base.engine import Context
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.core import graft
from kvgraft_worker.core.computation import Computation
from kvgraft_worker.core.machine import Machine


def _is_stored(part: Part, step: Step) -> bool:
    return part.mode == "append" or step.snapshot


def _reusable(match: Match, steps: Sequence[Step], upload: Upload) -> list[StoredStep]:
    """The leading steps of an artifact, as a fresh deposit of this prompt would list them."""
    state = match.located.artifact.state
    reusable = []
    # The last step always runs: state holds no logits.
    for step, theirs in zip(steps[:-1], state.steps[: match.steps], strict=False):
        wanted = [_is_stored(part, step) for part in state.parts]
        if any(want and not chunks for want, chunks in zip(wanted, theirs.parts, strict=True)):
            break
        parts = tuple(chunks if want else () for want, chunks in zip(wanted, theirs.parts, strict=True))
        reusable.append(StoredStep(theirs.key, theirs.tokens, parts))
    missing = upload.lease([chunk for step in reusable for part in step.parts for chunk in part])
    lost = (i for i, step in enumerate(reusable) if any(c.digest in missing for p in step.parts for c in p))
    return reusable[: next(lost, None)]


def _own_matches(connection: Connection, namespace: str, machine: Machine, prompt: Prompt) -> Iterator[Match]:
    """A key signs only what it computed, so only its own artifacts are reused."""
    steps, opening = machine.plan(prompt), schedule.opening(prompt.segments)
    key = connection.home.signing_key().id
    return iter(PrefixSearch(connection, namespace, machine.fingerprint, steps, opening, vouched_by=key))


def _tokens(prompt: Prompt, store: Callable[[Sequence[Bytes], int], tuple[Chunk, ...]]) -> Tokens:
    ids = codec.as_bytes(b"".join(map(schedule.pack_tokens, prompt)))
    return Tokens(store([ids], 1), tuple(map(len, prompt)), prompt.framing, prompt.tokenizer)


def earlier(
    connection: Connection, machine: Machine, prompt: Prompt, name: Reference | None
) -> Artifact | None:
    namespace, count = name.namespace if name else connection.namespace, len(machine.plan(prompt))
    tokens = _tokens(prompt, lambda pieces, _: tuple(map(codec.name, codec.split(pieces))))
    key = connection.home.signing_key().id
    for match in takewhile(lambda m: m.steps == count, _own_matches(connection, namespace, machine, prompt)):
        artifact = match.located.artifact
        if artifact.state.tokens != tokens or key not in [found.signer for found in artifact.claims(Deposit)]:
            continue
        row = next(connection.listing(namespace, digest=artifact.digest), None)
        if row and not row.damaged_chunks:
            entries = connection.tags.entries(name) if name and f"{name.name}:{name.tag}" in row.tags else []
            if name and (key, artifact.digest) not in [(entry.signer, entry.subject) for entry in entries]:
                connection.set_tag(name, artifact)
            return artifact
    return None


def _graft_own(
    connection: Connection, machine: Machine, context: Context, prompt: Prompt, upload: Upload
) -> list[StoredStep]:
    steps = machine.plan(prompt)
    match = next(_own_matches(connection, upload.namespace, machine, prompt), None)
    if match is None:
        return []
    if match.steps == len(steps):
        # Depositing a prompt again is how its artifact is repaired, whether or not anyone met the damage.
        upload.recheck(match.located.artifact.chunks)
    if not machine.grafts:
        return []
    reusable = _reusable(match, steps, upload)
    grafted = graft.restore(machine, context, match, len(reusable), signing=True)
    match.located.source.settle()
    return reusable[: grafted.steps]


def _check_size(layout: Sequence[Part], steps: Sequence[Step]) -> None:
    """Refuse before computing what could not be stored afterwards."""
    whole = {rows: [part.size(rows) for part in layout] for rows in {len(step.tokens) for step in steps}}
    count = sum(
        len(manifest.split_sizes(size))
        for step in steps
        for part, size in zip(layout, whole[len(step.tokens)], strict=True)
        if _is_stored(part, step)
    )
    limits.require_at_most(limits.CHUNKS, count, "chunks in the artifact (a larger --step makes fewer)")
    listed = 110 * (count + len(steps))
    limits.require_at_most(
        limits.MANIFEST_BYTES, listed, "bytes in the manifest (a larger --step makes fewer)"
    )


def deposit(
    connection: Connection,
    machine: Machine,
    prompt: Prompt,
    name: Reference | None,
    sources: Sequence[Source],
    progress: Progress | None,
) -> Artifact:
    engine, steps, key = machine.engine, machine.plan(prompt), connection.home.signing_key()
    _check_size(engine.layout, steps)
    with Upload(connection.service, name.namespace if name else connection.namespace, key.id) as upload:
        context = machine.open(prompt.tokens)
        stored = _graft_own(connection, machine, context, prompt, upload)
        computation = Computation(context, engine.layout, upload.send_content)
        rest = steps[len(stored) :]
        wanted = [[_is_stored(part, step) for part in engine.layout] for step in rest]
        with closing(computation.run(rest, wanted, progress)) as computed:
            stored += (step for step, _ in computed)
        tokens = _tokens(prompt, upload.send_content)
        data = canonical.encode(
            StateManifest(manifest.FORMAT, dict(machine.fingerprint), tokens, engine.layout, tuple(stored))
        )
        claim = Deposit(
            model=engine.origin.model,
            revision=engine.origin.revision,
            settings=machine.settings(),
            sources=tuple(sources),
            logits=computation.logits,
            canary=machine.attested_canary,
        )
        artifact = Artifact(data, [attestation.sign(key, Digest.of(data), claim).envelope])
        divergent = connection.commit(upload, artifact, name).divergent_steps
    if divergent:
        message = f"another artifact has other bytes for {len(divergent)} of these steps: run `kvgraft audit`"
        warnings.warn(message, KvgraftWarning, stacklevel=3)
    return artifact
