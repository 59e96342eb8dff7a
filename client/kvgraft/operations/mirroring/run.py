"""What the steps of a mirror share while they work on one namespace."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeAlias

from kvgraft.connection.connection import Connection
from kvgraft.errors import KvgraftError, NotFound, Unauthenticated, Unreachable
from kvgraft.formats.attestation import Attestation, Claim
from kvgraft.operations.holdings import Holdings
from kvgraft.operations.mirroring.reading import LogContents, read_log

Counted: TypeAlias = Literal["removed", "signers", "notices"]


class MirrorProblem(NamedTuple):
    """Something that could not be carried over."""

    message: str
    subject: str = ""
    """The digest or hidden tag that it is about, if it is about one."""


class MirrorRun:
    """One run of a mirror in one namespace: its two ends, what it has changed, and what has failed.

    Throughout this package, `ours` is what the source held when the run began, and `theirs` is what the
    destination holds.
    """

    def __init__(self, source: Connection, destination: Connection, namespace: str, prune: bool) -> None:
        self.source = source
        self.destination = destination
        self.namespace = namespace
        self._prune = prune
        self.source_log = read_log(source, namespace)
        self.ours = self.source_log.holdings
        if not self.ours.is_used:
            raise NotFound(f"there is no namespace {namespace} in {source.catalog.address}")
        self.counts: Counter[str] = Counter()
        """The changes so far, by the names of `Mirrored`'s fields."""
        self.problems: list[MirrorProblem] = []
        self.may_add = True
        """False once a dispute or the namespace's encryption could not be carried over."""

    def read_destination(self) -> LogContents:
        """Read what is new in the destination's log. That also updates what earlier calls returned."""
        return read_log(self.destination, self.namespace)

    def label(self, digest: str) -> str:
        """Name an artifact in a message."""
        return f"{self.namespace}/{digest:.19}"

    @contextmanager
    def carrying(self, what: str, subject: str = "") -> Iterator[None]:
        """Record a failure as a problem, so that one refused or damaged thing does not hold up the rest."""
        try:
            yield
        except (Unreachable, Unauthenticated):
            raise
        except KvgraftError as error:
            self.problems.append(MirrorProblem(f"{what}: {error}", subject))

    @contextmanager
    def counting(self, counted: Counted, what: str) -> Iterator[None]:
        """Carry one change, and count it if it was made."""
        with self.carrying(what):
            yield
            self.counts[counted] += 1

    def source_decides(self, subject: str) -> bool:
        """Tell whether the destination must follow the source on an artifact, a tag or a key.

        What the source never had is the destination's own, unless the run prunes.
        """
        return self._prune or subject in self.ours.touched

    def is_still_valid(self, signed: Attestation[Claim], theirs: Holdings) -> bool:
        """Tell whether neither end has revoked an attestation's key, and the key had not retired by then."""
        is_revoked = signed.signer in self.ours.revoked or signed.signer in theirs.revoked
        return not is_revoked and signed.digest not in self.ours.too_late

    def is_due(self) -> bool:
        """Tell whether anything has changed since a run last left nothing to do."""
        reading = self.read_destination()
        return reading.settled_at != self._state(reading.holdings)

    def finish(self) -> list[str]:
        """End the run, and return its problems, but for those with what the source has changed meanwhile."""
        if not self.problems:
            reading = self.read_destination()
            reading.settled_at = self._state(reading.holdings)
            return []
        log = self.source.verifier.log
        _, head = log.sync(self.namespace)
        later = log.reader.walk(self.namespace, head, self.source_log.size, list(self.source_log.edge))
        changed = Holdings(later, self.namespace).touched - {""}
        return [problem.message for problem in self.problems if problem.subject not in changed]

    def _state(self, theirs: Holdings) -> tuple[object, ...]:
        return self.source.catalog.address, self._prune, self.ours.entries, theirs.entries
