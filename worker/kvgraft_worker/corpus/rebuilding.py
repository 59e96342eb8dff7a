"""Making stored prompts again for another fingerprint."""

from contextlib import suppress

from kvgraft.errors import (
    Erased,
    FingerprintMismatch,
    ImmutableTag,
    IntegrityError,
    InvalidInput,
    NotFound,
    TrustError,
)
from kvgraft.formats import library_tags
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.reference import TagPattern
from kvgraft.transfer.source import ArtifactWithSource, Progress, latest
from kvgraft_worker.chat import dates
from kvgraft_worker.core.worker_core import WorkerCore
from kvgraft_worker.corpus import shares
from kvgraft_worker.corpus.shares import CorpusOutcome, OnOutcome, Share
from kvgraft_worker.depositor import Depositor


def rebuild_tags(
    worker: Depositor,
    pattern: str,
    /,
    *,
    shard: tuple[int, int] = (0, 1),
    on_outcome: OnOutcome | None = None,
    progress: Progress | None = None,
) -> list[CorpusOutcome]:
    """`worker.rebuild` each tag that matches, such as `docs:*`, unless it has that prompt for this machine.

    `shard=(i, n)` takes share `i`, from 0, of `n`. A tag that fails is reported, and the rest go on.
    """
    wanted = TagPattern.parse(pattern, worker.registry.namespace)
    share = Share.of(shard)
    rows = [row for row in worker.registry.artifacts(pattern) if row.kind == "state"]
    matching = {tag for row in rows for tag in row.tags if wanted.matches(tag)}
    tags = {tag for tag in matching if not library_tags.is_in_library(tag)}
    if not tags:
        raise NotFound(f"no tag outside a library matches {pattern}: see `kvgraft ls`")
    damaged = {row.digest for row in rows if row.damaged_chunks}

    def rebuild(tag: str) -> CorpusOutcome:
        target = f"{wanted.namespace}/{tag}"
        try:
            if (held := _up_to_date(worker.core, target)) and held.digest not in damaged:
                return shares.stored(held, target, computed=False)
            return shares.stored(worker.rebuild(target), target, computed=True)
        except (InvalidInput, NotFound, ImmutableTag, Erased, FingerprintMismatch, IntegrityError) as error:
            return CorpusOutcome("failed", tag=target, reason=str(error))

    return shares.each(sorted(filter(share.holds, tags)), rebuild, on_outcome, progress)


def rebuild_learned(
    worker: Depositor,
    /,
    *,
    shard: tuple[int, int] = (0, 1),
    on_outcome: OnOutcome | None = None,
    progress: Progress | None = None,
) -> list[CorpusOutcome]:
    """Deposit for this machine each trusted prefix that the namespace has learned for another fingerprint.

    The new artifacts count as learned too. `shard=(i, n)` takes share `i`, from 0, of `n`.
    """
    share = Share.of(shard)
    core = worker.core
    connection = core.connection
    namespace = connection.namespace
    here = core.fingerprint.digest
    rows = worker.registry.artifacts()
    digests = [
        row.digest for row in rows if row.learned and row.fingerprint != here and share.holds(row.digest)
    ]

    def rebuild(digest: str) -> CorpusOutcome:
        try:
            [resolved] = connection.resolver.resolve(digest)
            prompt = core.renewed_prompt(resolved)
            if held := core.find_deposit(prompt, None):
                return shares.stored(held, digest, computed=False)
            started = connection.catalog.log.checkpoint(namespace).registry_time
            made = core.deposit(prompt, None)
            connection.catalog.learning.mark_learned(
                namespace, made.state.steps[-1].key, made.digest, started
            )
        except (InvalidInput, NotFound, Erased, FingerprintMismatch, IntegrityError) as error:
            # Nobody asked for this one, and servers learn it again if it is still in use.
            return CorpusOutcome("skipped", tag=digest, reason=str(error))
        return shares.stored(made, digest, computed=True)

    return shares.each(digests, rebuild, on_outcome, progress)


def _up_to_date(core: WorkerCore, target: str) -> Artifact | None:
    """The tag's trusted artifact for this machine, if it has the latest prompt with today's date."""
    found = core.connection.resolver.resolve(target)
    fingerprint_here = core.fingerprint.digest
    source = latest(found)
    for resolved in found:
        artifact = resolved.artifact
        if artifact.fingerprint.digest == fingerprint_here and _has_prompt_of(core, resolved, source):
            # One that only awaits its replays would gain nothing from a second deposit.
            trust = core.connection.verifier.trust(resolved.namespace)
            with suppress(TrustError):
                trust.check_undisputed(artifact)
                if any(map(trust.accepts, artifact.claims(Deposit))):
                    return artifact
    return None


def _has_prompt_of(core: WorkerCore, held: ArtifactWithSource, source: ArtifactWithSource) -> bool:
    if dates.is_asked_for(core.tokenizer):
        with suppress(TrustError):
            return list(map(list, held.segments())) == list(map(list, core.renewed_prompt(source)))
    return held.artifact.prompt_digest == source.artifact.prompt_digest
