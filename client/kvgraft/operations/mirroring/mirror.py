"""Mirroring namespaces. Each registry's verified log says what it holds, and the difference is carried over.

Nothing is signed, and the order makes sure that a run that is cut short has added no trust. Revocations,
disputes and tombstones go first, so what they take away is never offered. Retirements go last, since a
retired key's signatures are good only if the log has them before its retirement.
"""

import base64
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kvgraft.catalog.tokens import rights_in
from kvgraft.connection.connection import Connection
from kvgraft.errors import Denied, InvalidInput
from kvgraft.formats.reference import check_name, one_or_more
from kvgraft.operations import encryption
from kvgraft.operations.mirroring import artifacts, erasures, keys, tags
from kvgraft.operations.mirroring.run import MirrorProblem, MirrorRun
from kvgraft.transfer.source import Progress

# Runs share their connections' readings of the logs, and update them in place.
_one_at_a_time = threading.Lock()


@dataclass(frozen=True, slots=True)
class Mirrored:
    """What one run changed at the destination."""

    artifacts: int = 0
    """Those that were added, were repaired, or gained attestations."""
    chunks: int = 0
    chunk_bytes: int = 0
    tags: int = 0
    """Values that were set, and changes of immutability."""
    removed: int = 0
    """Tags' values and artifacts."""
    signers: int = 0
    notices: int = 0
    """Revocations, retirements, disputes, and tombstones that were left or lifted."""
    problems: tuple[str, ...] = ()
    """What could not be carried over, and why. The rest was."""


def mirror(
    source: Connection,
    destination: Connection,
    namespaces: Iterable[str],
    prune: bool,
    progress: Progress | None,
) -> Mirrored:
    """Bring namespaces of the destination up to date with the source."""
    names = [check_name(name, "namespace") for name in dict.fromkeys(one_or_more(namespaces))]
    if not names:
        names = [source.namespace]
    if source.catalog.address == destination.catalog.address:
        raise InvalidInput("the source and the destination are the same registry")
    token = destination.catalog.tokens.current()
    for name in names:
        if "admin" not in rights_in(token, name):
            raise Denied(f"a mirror needs the admin right in {name} at {destination.catalog.address}")

    with _one_at_a_time:
        all_runs = [MirrorRun(source, destination, name, prune) for name in names]
        runs = [run for run in all_runs if run.is_due()]
        for run in runs:
            _withdraw(run)
        for run in runs:
            _carry(run, progress)
            # After the removals, since what the source had only removed may be an earlier copy.
            erasures.destroy_chunks(run)
        # A namespace that was read before a retirement may lack the key's last signatures.
        retired = set.intersection(*(run.ours.retired for run in all_runs))
        unfinished = {key for run in runs for key in keys.unfinished(run)} if retired else set()
        for run in runs:
            keys.retire(run, retired, unfinished)
        problems = dict.fromkeys(problem for run in runs for problem in run.finish())

    counts = sum((run.counts for run in runs), Counter[str]())
    return Mirrored(**counts, problems=tuple(problems))


def _withdraw(run: MirrorRun) -> None:
    """Carry all that takes trust or access away: revocations, disputes, encryption and tombstones."""
    catalog = run.destination.catalog
    theirs = run.read_destination().holdings
    keys.revoke(run, theirs)

    # A failed revocation stops nothing, since nothing that its key signed is carried.
    earlier_problems = len(run.problems)
    for envelope in sorted(run.ours.disputes - theirs.disputes):
        with run.counting("notices", f"a dispute in {run.namespace}"):
            catalog.log.add_dispute(run.namespace, base64.b64decode(envelope))
    if run.ours.is_encrypted and not theirs.is_encrypted:
        with run.carrying(f"{run.namespace} is encrypted, so its mirror must be"):
            encryption.encrypt(
                run.destination, run.namespace, rotate=False, wait=catalog.is_embedded, progress=None
            )
    run.may_add = len(run.problems) == earlier_problems

    erasures.bury(run, theirs)


def _carry(run: MirrorRun, progress: Progress | None) -> None:
    """Carry what the namespace holds: its artifacts, tags, signers and delegations."""
    if not run.may_add:
        run.problems.append(MirrorProblem(f"nothing is added to {run.namespace} until that is mended"))
        return
    erasures.lift(run)
    artifacts.add(run, run.ours.artifacts, artifacts.find_damaged(run), progress)

    theirs = run.read_destination().holdings
    tags.follow(run, theirs)
    # An artifact goes with its last tag, but the source may have kept it.
    held_before = set(theirs.artifacts)
    theirs = run.read_destination().holdings
    artifacts.add(run, held_before - theirs.artifacts.keys(), damaged=(), progress=None)
    tags.add_untagged_versions(run)

    artifacts.remove(run, theirs)
    keys.follow_signers(run, theirs)
    keys.add_delegations(run, theirs)
