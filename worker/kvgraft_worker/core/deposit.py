"""Computing a prompt's state and storing it as it comes."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import compress, takewhile

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Bytes, Digest
from kvgraft.catalog import Catalog
from kvgraft.connection.connection import Connection
from kvgraft.connection.lookup import Match, PrefixSearch
from kvgraft.connection.resolver import Resolver
from kvgraft.connection.usage import microseconds_for
from kvgraft.errors import KvgraftWarning
from kvgraft.formats import attestation, codec, manifest, schedule
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit, Source, Tag
from kvgraft.formats.keys import KeyId
from kvgraft.formats.manifest import Chunk, ManifestTokens, Part, StateManifest, StoredStep
from kvgraft.formats.reference import Reference
from kvgraft.formats.schedule import Step
from kvgraft.transfer.source import Progress
from kvgraft.transfer.upload import Upload
from kvgraft_worker.base.engine import Context, Exporter
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.core import restore_points
from kvgraft_worker.core.computation import ChunkPosition, Computation
from kvgraft_worker.core.model_runner import GraftingRunner, ModelRunner
from kvgraft_worker.core.restoring import Supply, restore

_MANIFEST_BYTES_AN_ENTRY = 110
"""About what one chunk or one step takes in a manifest."""


def _reusable(match: Match, stored_parts: Sequence[Sequence[bool]], upload: Upload) -> list[StoredStep]:
    """Return the leading steps of an artifact, as a fresh deposit of this prompt would list them."""
    matched = match.resolved.artifact.state.steps[: match.steps]
    reusable = []
    # The last step always runs: state holds no logits.
    for wanted, step in zip(stored_parts[:-1], matched, strict=False):
        if any(want and not chunks for want, chunks in zip(wanted, step.parts, strict=True)):
            break
        parts = tuple(chunks if want else () for want, chunks in zip(wanted, step.parts, strict=True))
        reusable.append(StoredStep(step.key, step.tokens, parts))
    missing = upload.lease([chunk for step in reusable for part in step.parts for chunk in part])
    for number, step in enumerate(reusable):
        if any(chunk.digest in missing for part in step.parts for chunk in part):
            return reusable[:number]
    return reusable


def _matches_signed_by(
    key: KeyId, resolver: Resolver, namespace: str, runner: ModelRunner, prompt: Prompt, steps: Sequence[Step]
) -> Iterator[Match]:
    """Find one key's artifacts that start as the prompt does, longest first.

    A key signs only what it computed, so a deposit reuses no other key's steps.
    """
    opening = schedule.opening(prompt.segments)
    return iter(PrefixSearch(resolver, namespace, runner.fingerprint, steps, opening, vouched_by=key))


def _token_bytes(prompt: Prompt) -> list[Bytes]:
    return [codec.as_bytes(b"".join(map(schedule.pack_tokens, prompt)))]


def _tokens(prompt: Prompt) -> ManifestTokens:
    chunks = tuple(map(codec.name, codec.split(_token_bytes(prompt))))
    return ManifestTokens(chunks, tuple(map(len, prompt)), prompt.framing, prompt.tokenizer)


def _of_the_same_prompt(
    matches: Iterable[Match], tokens: ManifestTokens, steps: Sequence[Step]
) -> Iterator[Match]:
    whole = takewhile(lambda match: match.steps == len(steps), matches)
    return (match for match in whole if match.resolved.artifact.state.tokens == tokens)


def _with_pin(name: Reference | None, prompt: Prompt) -> Reference | None:
    """Add to a tag whether its prompt's date is pinned, which is signed with it."""
    return replace(name, date_is_pinned=prompt.facts.date_is_pinned) if name and prompt.date else name


def _says_all(claim: Tag, name: Reference) -> bool:
    """Tell whether a signed tag already states all that signing `name` now would."""
    if name.is_file and not claim.file:
        return False
    return name.date_is_pinned in (None, claim.date_is_pinned)


def _ensure_tag(
    connection: Connection, name: Reference, artifact: Artifact, listed_tags: Sequence[str], key: KeyId
) -> None:
    """Tag an artifact, unless this key has already given it the same tag."""
    if f"{name.name}:{name.tag}" in listed_tags:
        for entry in connection.verifier.tags.entries(name):
            if entry.signer == key and entry.subject == artifact.digest and _says_all(entry.claim, name):
                return
    connection.publisher.set_tag(name, artifact)


def earlier(
    connection: Connection, runner: ModelRunner, prompt: Prompt, name: Reference | None
) -> Artifact | None:
    """Find this key's undamaged deposit of the very same prompt, and give it the tag `name`."""
    name = _with_pin(name, prompt)
    namespace = name.namespace if name else connection.namespace
    steps = runner.plan(prompt)
    key = connection.home.signing_key().id
    matches = _matches_signed_by(key, connection.resolver, namespace, runner, prompt, steps)
    for match in _of_the_same_prompt(matches, _tokens(prompt), steps):
        artifact = match.resolved.artifact
        if key not in [found.signer for found in artifact.claims(Deposit)]:
            continue
        row = connection.catalog.artifacts.summary(namespace, artifact.digest)
        if row and not row.damaged_chunks:
            if name:
                _ensure_tag(connection, name, artifact, row.tags, key)
            return artifact
    return None


def _graft_reusable(
    runner: GraftingRunner,
    context: Context,
    match: Match,
    stored_parts: Sequence[Sequence[bool]],
    upload: Upload,
) -> list[StoredStep]:
    """Graft the steps that a deposit can take from an earlier one, and return them."""
    reusable = _reusable(match, stored_parts, upload)
    grafted = restore(runner, context, Supply.of(match), len(reusable), signing=True)
    match.resolved.source.start_deferred_writes()
    return reusable[: grafted.steps]


def _check_size(
    layout: Sequence[Part], steps: Sequence[Step], stored_parts: Sequence[Sequence[bool]]
) -> None:
    """Refuse before computing what could not be stored afterwards."""
    part_sizes = {rows: [part.size(rows) for part in layout] for rows in {len(step.tokens) for step in steps}}
    count = sum(
        len(manifest.split_sizes(size))
        for step, wanted in zip(steps, stored_parts, strict=True)
        for size in compress(part_sizes[len(step.tokens)], wanted)
    )
    limits.require_at_most(limits.CHUNKS, count, "chunks in the artifact (a larger --step makes fewer)")
    listed = _MANIFEST_BYTES_AN_ENTRY * (count + len(steps))
    limits.require_at_most(
        limits.MANIFEST_BYTES, listed, "bytes in the manifest (a larger --step makes fewer)"
    )


def require_not_erased(
    catalog: Catalog,
    namespace: str,
    prompt: Prompt,
    sources: Sequence[Source],
    tokenizer: Tokenizer | None,
) -> None:
    """Refuse a prompt whose tokens, text or source files a tombstone forbids."""
    tokens = prompt.token_ids
    can_decode = tokenizer is not None and max(tokens) < tokenizer.size
    catalog.tombstones.check_prompt(
        namespace,
        tokens=schedule.pack_tokens(tokens),
        text=tokenizer.decode(tokens, markers=True) if tokenizer and can_decode else "",
        files=[source.digest for source in sources],
    )


def deposit(
    connection: Connection,
    runner: ModelRunner,
    prompt: Prompt,
    name: Reference | None,
    sources: Sequence[Source],
    progress: Progress | None,
    tokenizer: Tokenizer | None = None,
) -> Artifact:
    """Compute a prompt's state, upload it as it comes, and then sign and commit the artifact.

    Steps that this key has deposited before are grafted and not computed again.
    """
    engine = runner.engine
    steps = runner.plan(prompt)
    key = connection.home.signing_key()
    layout = engine.layout
    tokens = _tokens(prompt)
    fingerprint = runner.fingerprint
    chat = prompt.all_facts()
    namespace = name.namespace if name else connection.namespace
    with connection.publisher.upload(namespace, key.id) as upload:
        require_not_erased(connection.catalog, upload.namespace, prompt, sources, tokenizer)
        matches = _matches_signed_by(key.id, connection.resolver, upload.namespace, runner, prompt, steps)
        match = next(matches, None)
        stored_parts = restore_points.to_store(layout, steps)
        _check_size(layout, steps, stored_parts)
        if match and match.steps == len(steps):
            # Depositing a prompt again is how its artifact is repaired, whether or not anyone met the damage.
            upload.recheck(match.resolved.artifact.chunks)
        exporter: Exporter
        if match and isinstance(runner, GraftingRunner):
            runner.follow_purges(connection.home)
            context = runner.open(prompt.token_count)
            exporter = context
            stored = _graft_reusable(runner, context, match, stored_parts, upload)
        else:
            exporter = runner.open(prompt.token_count)
            stored = []

        def send(batch: Sequence[tuple[ChunkPosition, Chunk, Sequence[Bytes]]]) -> None:
            upload.send_named({chunk: (content, layout[at.part].width) for at, chunk, content in batch})

        computation = Computation(exporter, layout, send)
        watched = runner.watching(fingerprint, progress)
        reused_tokens = sum(step.tokens for step in stored)
        reused_microseconds = microseconds_for(match.resolved.artifact, reused_tokens) if match else 0
        with closing(computation.run(steps[len(stored) :], stored_parts[len(stored) :], watched)) as computed:
            stored += computed

        runner.require_unchanged(fingerprint, signing=True)
        # An erasure may have come meanwhile, and the commit cannot decode the text.
        require_not_erased(connection.catalog, upload.namespace, prompt, sources, tokenizer)
        upload.send_content(_token_bytes(prompt), 1)
        version = manifest.format_for(layout, stored)
        data = canonical.encode(StateManifest(version, dict(fingerprint), tokens, layout, tuple(stored)))
        # The claim gives a time and the tokens that took it. Reused steps count only if their time is known.
        timed_tokens = steps[-1].end
        if not reused_microseconds:
            timed_tokens -= reused_tokens
        claim = Deposit(
            model=engine.origin.model,
            revision=engine.origin.revision,
            settings=runner.settings(),
            sources=tuple(sources),
            logits=computation.logits,
            canary=runner.attested_canary,
            computed_tokens=timed_tokens,
            computed_microseconds=reused_microseconds + round(computation.seconds * 1e6),
            chat=chat,
        )
        artifact = Artifact(data, [attestation.sign(key, Digest.of(data), claim).envelope])
        divergent = connection.publisher.commit(upload, artifact, _with_pin(name, prompt)).divergent_steps
    if divergent:
        message = f"another artifact has other bytes for {len(divergent)} of these steps: run `kvgraft audit`"
        warnings.warn(message, KvgraftWarning, stacklevel=3)
    return artifact
