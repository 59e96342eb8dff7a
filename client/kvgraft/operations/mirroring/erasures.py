"""Carrying the source's tombstones, and their lifting. `erasing/mirrored.py` does the search of each."""

from collections import defaultdict

from kvgraft.operations.erasing import mirrored, naming
from kvgraft.operations.holdings import Holdings
from kvgraft.operations.mirroring.run import MirrorProblem, MirrorRun


def bury(run: MirrorRun, theirs: Holdings) -> None:
    """Leave each of the source's tombstones that the destination has never had."""
    digests_by_erasure = defaultdict(list)
    for erasure, digest in run.ours.erasures:
        if (erasure, digest) not in theirs.erasures:
            digests_by_erasure[erasure].append(digest)
    for erasure, digests in digests_by_erasure.items():
        with run.carrying(f"an erasure in {run.namespace}"):
            versions = _spared_versions(run, digests)
            buried, problems = mirrored.bury(
                run.source, run.destination, run.namespace, erasure, digests, run.ours.artifacts, versions
            )
            run.counts["notices"] += buried
            run.problems += map(MirrorProblem, problems)


def _spared_versions(run: MirrorRun, digests: list[str]) -> dict[tuple[str, str], str]:
    """Find other values of the erased artifacts' tags that only the destination still has, with their tags.

    The source had let these expire, so its own search could not see them.
    """
    theirs = run.read_destination().holdings
    spared = run.source_log.expired.artifacts.keys() & theirs.artifacts.keys()
    if not spared:
        return {}
    tags = naming.fellow_values(digests, naming.history(run.source.verifier.log, run.namespace))
    return {(run.namespace, digest): tags[digest] for digest in spared & tags.keys()}


def erased_by_destination(run: MirrorRun) -> set[str]:
    """Return the artifacts that have a tombstone of the destination's own."""
    source_erasures = {erasure for erasure, _ in run.ours.erasures}
    standing = run.read_destination().tombstones.erasures
    return {digest for digest, erasures in standing.items() if not erasures <= source_erasures}


def lift(run: MirrorRun) -> None:
    """Lift those of the source's tombstones that it has lifted itself."""
    lifted = {digest for _, digest in run.ours.erasures} - run.source_log.tombstones.erasures.keys()
    standing = run.read_destination().tombstones.erasures
    for digest in sorted(lifted & (standing.keys() - erased_by_destination(run))):
        with run.carrying(f"the lifting of {run.label(digest)}"):
            run.counts["notices"] += len(run.destination.catalog.tombstones.lift(run.namespace, digest))


def destroy_chunks(run: MirrorRun) -> None:
    """Destroy the chunks of each erasure that has yet to lose them, whichever run began it."""
    if not run.read_destination().holdings.erasures:
        return
    tombstones = run.destination.catalog.tombstones
    with run.carrying(f"an erasure in {run.namespace}"):
        for erasure in tombstones.unfinished_erasures(run.namespace):
            tombstones.destroy_chunks(run.namespace, erasure)
