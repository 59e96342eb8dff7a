"""Adding the source's artifacts to a mirror, and removing those that the source no longer has."""

from collections.abc import Container

from kvgraft.base.digest import Bytes
from kvgraft.errors import IntegrityError
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.manifest import Chunk
from kvgraft.operations.erasing import mirrored
from kvgraft.operations.erasing.prompts import Reader
from kvgraft.operations.holdings import Holdings
from kvgraft.operations.mirroring import erasures
from kvgraft.operations.mirroring.run import MirrorRun
from kvgraft.transfer.source import Progress


def find_damaged(run: MirrorRun) -> set[str]:
    """Find the destination's damaged artifacts. That needs a slow listing, so a connection does it once."""
    reading = run.read_destination()
    if reading.is_searched_for_damage:
        return set()
    rows = run.destination.catalog.artifacts.listing(run.namespace)
    damaged = {row.digest for row in rows if row.damaged_chunks}
    reading.is_searched_for_damage = True
    return damaged


def add(run: MirrorRun, among: Container[str], damaged: Container[str], progress: Progress | None) -> None:
    """Send each artifact `among` these that the destination lacks, has damaged, or lacks attestations of."""
    erased_there = erasures.erased_by_destination(run)
    theirs = run.read_destination().holdings
    due = [
        digest
        for digest, attestations in run.ours.artifacts.items()
        if digest in among and digest not in erased_there
        if digest in damaged or not attestations <= theirs.artifacts.get(digest, set())
    ]
    reader = Reader(run.destination)
    for done, digest in enumerate(due, 1):
        with run.carrying(run.label(digest), digest):
            is_refused = erased_there and mirrored.is_refused(run.source, reader, run.namespace, digest)
            if not is_refused:
                _add_one(run, digest, theirs, is_damaged=digest in damaged)
        if progress:
            progress(done, len(due))


def _add_one(run: MirrorRun, digest: str, theirs: Holdings, *, is_damaged: bool) -> None:
    """Send an artifact with those of its attestations that the source's log has, and that are still valid."""
    whole = run.source.catalog.artifacts.get(run.namespace, digest)
    logged = run.ours.artifacts[digest]
    if not logged <= {found.digest for found in whole.attestations}:
        raise IntegrityError("the source withholds an attestation that its log has: run `kvgraft audit`")
    valid = [
        found for found in whole.attestations if found.digest in logged and run.is_still_valid(found, theirs)
    ]
    artifact = Artifact(whole.data, [found.envelope for found in valid])
    if not artifact.claims(Deposit):
        return
    if digest in theirs.artifacts and not is_damaged:
        # A registry keeps only a key's first attestation of each kind.
        held = run.destination.catalog.artifacts.get(run.namespace, digest).attestations
        kinds_held = {(found.signer, found.claim.kind) for found in held}
        if kinds_held >= {(found.signer, found.claim.kind) for found in valid}:
            return
    _upload(run, artifact)


def _upload(run: MirrorRun, artifact: Artifact) -> None:
    source = run.source.resolver.source(run.namespace)
    sizes = []

    def load(chunk: Chunk) -> Bytes:
        stored = source.stored(chunk)
        sizes.append(len(stored))
        return stored

    with run.destination.publisher.upload(run.namespace) as upload:
        missing = upload.lease(artifact.chunks)
        chunks = [chunk for chunk in artifact.chunks if chunk.digest in missing]
        source.expect(chunks)
        upload.send(chunks, load)
        upload.commit(artifact, mirrored=True)
    run.counts.update(artifacts=1, chunks=len(sizes), chunk_bytes=sum(sizes))


def remove(run: MirrorRun, theirs: Holdings) -> None:
    """Remove the artifacts that the source lacks, unless one of the destination's own tags holds them."""
    catalog = run.destination.catalog
    expired = run.source_log.expired
    tagged = set()
    for tag, values in theirs.tags.items():
        for fingerprint, value in values.items():
            artifact = theirs.artifact_of(value)
            if artifact != expired.tags.get(tag, {}).get(fingerprint):
                tagged.add(artifact)
    going = sorted(filter(run.source_decides, theirs.artifacts.keys() - run.ours.artifacts.keys() - tagged))
    for digest in going:
        if digest not in expired.artifacts:
            with run.counting("removed", run.label(digest)):
                catalog.artifacts.delete(run.namespace, digest)
    with run.carrying(f"the removal of what is unused in {run.namespace}"):
        unused = [digest for digest in going if digest in expired.artifacts]
        run.counts["removed"] += expired.remove_from(catalog.retention, run.namespace, unused)
