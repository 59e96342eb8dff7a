"""Computing a prompt's state and storing it as it comes."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import compress, takewhile

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Bytes, Digest
from kvgraft.connection.connection import Connection
from kvgraft.connection.lookup import Match, PrefixSearch
from kvgraft.connection.usage import microseconds_for
from kvgraft.errors import KvgraftWarning
from kvgraft.formats import attestation, codec, manifest, schedule
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit, Source, Tag
from kvgraft.formats.manifest import Part, StateManifest, StoredStep, Tokens
from kvgraft.formats.reference import Reference
from kvgraft.formats.schedule import Step
from kvgraft.transfer.source import Progress
from kvgraft.transfer.upload import Upload
from kvgraft_worker.base.engine import Context, Exporter
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.core import graft, restore_points
from kvgraft_worker.core.computation import Computation
from kvgraft_worker.core.model_runner import GraftingRunner, ModelRunner


def _reusable(match: Match, stored_parts: Sequence[Sequence[bool]], upload: Upload) -> list[StoredStep]:
    """The leading steps of an artifact, as a fresh deposit of this prompt would list them."""
    reusable = []
    # The last step always runs: state holds no logits.
    for wanted, theirs in zip(
        stored_parts[:-1], match.resolved.artifact.state.steps[: match.steps], strict=False
    ):
        if any(want and not chunks for want, chunks in zip(wanted, theirs.parts, strict=True)):
            break
        parts = tuple(chunks if want else () for want, chunks in zip(wanted, theirs.parts, strict=True))
        reusable.append(StoredStep(theirs.key, theirs.tokens, parts))
    missing = upload.lease([chunk for step in reusable for part in step.parts for chunk in part])
    lost = (i for i, step in enumerate(reusable) if any(c.digest in missing for p in step.parts for c in p))
    return reusable[: next(lost, None)]


def _own_matches(
    connection: Connection, namespace: str, runner: ModelRunner, prompt: Prompt, steps: Sequence[Step]
) -> Iterator[Match]:
    """A key signs only what it computed, so only its own artifacts are reused."""
    key, opening = connection.home.signing_key().id, schedule.opening(prompt.segments)
    return iter(
        PrefixSearch(connection.resolver, namespace, runner.fingerprint, steps, opening, vouched_by=key)
    )


def _token_bytes(prompt: Prompt) -> list[Bytes]:
    return [codec.as_bytes(b"".join(map(schedule.pack_tokens, prompt)))]


def _tokens(prompt: Prompt) -> Tokens:
    chunks = tuple(map(codec.name, codec.split(_token_bytes(prompt))))
    return Tokens(chunks, tuple(map(len, prompt)), prompt.framing, prompt.tokenizer)


def _of_the_same_prompt(matches: Iterable[Match], tokens: Tokens, steps: Sequence[Step]) -> Iterator[Match]:
    whole = takewhile(lambda match: match.steps == len(steps), matches)
    return (match for match in whole if match.resolved.artifact.state.tokens == tokens)


def _with_pin(name: Reference | None, prompt: Prompt) -> Reference | None:
    """A tag is signed with whether its prompt's date is pinned."""
    return replace(name, date_is_pinned=prompt.facts.date_is_pinned) if name and prompt.date else name


def _says_all(claim: Tag, name: Reference) -> bool:
    return (claim.file or not name.is_file) and name.date_is_pinned in (None, claim.date_is_pinned)


def earlier(
    connection: Connection, runner: ModelRunner, prompt: Prompt, name: Reference | None
) -> Artifact | None:
    name = _with_pin(name, prompt)
    namespace, steps = name.namespace if name else connection.namespace, runner.plan(prompt)
    key, matches = (
        connection.home.signing_key().id,
        _own_matches(connection, namespace, runner, prompt, steps),
    )
    for match in _of_the_same_prompt(matches, _tokens(prompt), steps):
        artifact = match.resolved.artifact
        if key not in [found.signer for found in artifact.claims(Deposit)]:
            continue
        row = connection.catalog.artifacts.summary(namespace, artifact.digest)
        if row and not row.damaged_chunks:
            entries = (
                connection.verifier.tags.entries(name)
                if name and f"{name.name}:{name.tag}" in row.tags
                else []
            )
            ours = [entry for entry in entries if (entry.signer, entry.subject) == (key, artifact.digest)]
            if name and not any(_says_all(entry.claim, name) for entry in ours):
                connection.publisher.set_tag(name, artifact)
            return artifact
    return None


def _graft_own(
    runner: GraftingRunner,
    context: Context,
    match: Match,
    stored_parts: Sequence[Sequence[bool]],
    upload: Upload,
) -> list[StoredStep]:
    reusable = _reusable(match, stored_parts, upload)
    grafted = graft.restore(runner, context, match, len(reusable), signing=True)
    match.resolved.source.start_deferred_writes()
    return reusable[: grafted.steps]


def _check_size(
    layout: Sequence[Part], steps: Sequence[Step], stored_parts: Sequence[Sequence[bool]]
) -> None:
    """Refuse before computing what could not be stored afterwards."""
    whole = {rows: [part.size(rows) for part in layout] for rows in {len(step.tokens) for step in steps}}
    count = sum(
        len(manifest.split_sizes(size))
        for step, wanted in zip(steps, stored_parts, strict=True)
        for size in compress(whole[len(step.tokens)], wanted)
    )
    limits.require_at_most(limits.CHUNKS, count, "chunks in the artifact (a larger --step makes fewer)")
    listed = 110 * (count + len(steps))
    limits.require_at_most(
        limits.MANIFEST_BYTES, listed, "bytes in the manifest (a larger --step makes fewer)"
    )


def _require_not_erased(
    connection: Connection,
    namespace: str,
    prompt: Prompt,
    sources: Sequence[Source],
    tokenizer: Tokenizer | None,
) -> None:
    tokens = prompt.token_ids
    can_decode = tokenizer is not None and max(tokens) < tokenizer.size
    connection.catalog.tombstones.check_prompt(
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
    engine, steps, key = runner.engine, runner.plan(prompt), connection.home.signing_key()
    layout, tokens, fingerprint = engine.layout, _tokens(prompt), runner.fingerprint
    chat = prompt.all_facts()
    with connection.publisher.upload(name.namespace if name else connection.namespace, key.id) as upload:
        _require_not_erased(connection, upload.namespace, prompt, sources, tokenizer)
        match = next(_own_matches(connection, upload.namespace, runner, prompt, steps), None)
        stored_parts = restore_points.to_store(layout, steps)
        _check_size(layout, steps, stored_parts)
        if match and match.steps == len(steps):
            # Depositing a prompt again is how its artifact is repaired, whether or not anyone met the damage.
            upload.recheck(match.resolved.artifact.chunks)
        exporter: Exporter
        if match and isinstance(runner, GraftingRunner):
            runner.follow_purges(connection.home)
            exporter = context = runner.open(prompt.token_count)
            stored = _graft_own(runner, context, match, stored_parts, upload)
        else:
            exporter, stored = runner.open(prompt.token_count), []
        computation = Computation(
            exporter,
            layout,
            lambda batch: upload.send_named(
                {c: (content, layout[at.part].width) for at, c, content in batch}
            ),
        )
        watched, reused = runner.watching(fingerprint, progress), sum(step.tokens for step in stored)
        before = microseconds_for(match.resolved.artifact, reused) if match else 0
        with closing(computation.run(steps[len(stored) :], stored_parts[len(stored) :], watched)) as computed:
            stored += computed
        runner.require_unchanged(fingerprint, signing=True)
        # An erasure may have come meanwhile, and the commit cannot decode the text.
        _require_not_erased(connection, upload.namespace, prompt, sources, tokenizer)
        upload.send_content(_token_bytes(prompt), 1)
        version = manifest.format_for(layout, stored)
        data = canonical.encode(StateManifest(version, dict(fingerprint), tokens, layout, tuple(stored)))
        claim = Deposit(
            model=engine.origin.model,
            revision=engine.origin.revision,
            settings=runner.settings(),
            sources=tuple(sources),
            logits=computation.logits,
            canary=runner.attested_canary,
            computed_tokens=steps[-1].end - (0 if before else reused),
            computed_microseconds=before + round(computation.seconds * 1e6),
            chat=chat,
        )
        artifact = Artifact(data, [attestation.sign(key, Digest.of(data), claim).envelope])
        divergent = connection.publisher.commit(upload, artifact, _with_pin(name, prompt)).divergent_steps
    if divergent:
        message = f"another artifact has other bytes for {len(divergent)} of these steps: run `kvgraft audit`"
        warnings.warn(message, KvgraftWarning, stacklevel=3)
    return artifact
