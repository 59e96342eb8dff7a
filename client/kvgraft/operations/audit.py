"""Checking a whole namespace against its log, from the client's side."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvgraft.base import canonical, parallel
from kvgraft.base.digest import Digest
from kvgraft.catalog.artifacts import ArtifactSummary
from kvgraft.connection.connection import Connection
from kvgraft.errors import IntegrityError, InvalidInput, NotFound
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.log_format import hidden, is_hidden
from kvgraft.formats.manifest import Chunk
from kvgraft.formats.reference import DEFAULT_NAMESPACE, Reference
from kvgraft.operations.holdings import Holdings
from kvgraft.transfer.source import Progress
from kvgraft.trust.decision import Trust

_EDITED = "Someone has changed the database directly. Find out who, and restore it from a backup."
_REMEDIES = {
    "log": "Ask the operator. After a restore from backup, run `kvgraft audit --reset` on each machine.",
    "catalog": _EDITED,
    "signature": _EDITED,
    "tag": "Set the tag again with `kvgraft tag`, and find out who can write to the database.",
    "chunk": "Deposit or publish the artifact again, which repairs it.",
    "divergence": "Run `kvgraft replay` on both, and remove the one that differs.",
    "disputed": "Replay it elsewhere. If it is wrong, remove it; if not, distrust the disputing key.",
    "revoked": "Run `kvgraft replay --signed-by KEY --adopt`, or remove it.",
    "lost revocation": "Run `kvgraft key revoke` again, so that other machines hear of it.",
}


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that an audit found wrong."""

    kind: str
    subject: str
    """A reference, or the namespace."""
    problem: str

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.kind]


@dataclass(slots=True)
class AuditReport:
    """What an audit found wrong, and how much it checked."""

    findings: list[Finding] = field(default_factory=list)
    log_entries: int = 0
    artifacts: int = 0
    chunks: int = 0
    chunks_read: int = 0


class _ProvenLog(NamedTuple):
    """A namespace's log as it was when the audit began."""

    holdings: Holdings
    size: int
    edge: list[bytes]
    """The right edge of its Merkle tree, from which a later walk goes on."""


class _Audit:
    """The audit of one namespace, which adds what it finds to a report.

    `expected` is what the log says that the namespace holds. It is None if the log itself is not sound.
    """

    def __init__(
        self, connection: Connection, namespace: str, share: float, report: AuditReport, must_exist: bool
    ) -> None:
        self._catalog = connection.catalog
        self._verifier = connection.verifier
        self._log = connection.verifier.log
        self._resolver = connection.resolver
        self._namespace = namespace
        self._may_be_empty = namespace == DEFAULT_NAMESPACE or not must_exist
        self._share = share
        self._report = report
        self._chunk_problems: dict[Digest, str | None] = {}
        """What is wrong with each chunk that has been checked, or None if it is sound."""
        self._first_results: dict[tuple[bytes, int], tuple[bytes, Digest]] = {}
        """For each step key and part, a hash of the first chunks seen for it, and their artifact."""

    def run(self, progress: Progress | None) -> None:
        namespace = self._namespace
        log = self._read_log()
        expected = log.holdings if log else None
        self._verifier.refresh_delegations(namespace)
        trust = self._verifier.trust(namespace, offline=True)
        rows = list(self._catalog.artifacts.listing(namespace))
        if expected and not (rows or expected.is_used or self._may_be_empty):
            raise NotFound(f"there is no namespace {namespace}: nothing was ever stored or logged in it")

        findings: list[Finding] = []
        for done, row in enumerate(rows, 1):
            findings += self._check_artifact(row, expected, trust)
            if progress:
                progress(done, len(rows))

        spellings = {hidden(tag): tag for row in rows for tag in row.tags}
        tags = set(spellings)
        if expected:
            spellings = expected.spellings | spellings
            tags = {*spellings, *expected.tags}
        for tag in sorted(spellings.get(tag, tag) for tag in tags):
            findings += self._check_tag(tag, expected, trust)

        if log:
            findings += self._check_catalog(rows, log.holdings, spellings)
            findings = self._without_later_changes(findings, log)
        for finding in findings:
            self._report.findings.append(replace(finding, subject=f"{namespace}/{finding.subject}"))
        self._report.artifacts += len(rows)
        self._report.chunks += len(self._chunk_problems)

    def _read_log(self) -> _ProvenLog | None:
        """Read and prove the whole log. If it is not sound, report that and return None."""
        edge: list[bytes] = []
        try:
            _, head = self._log.sync(self._namespace)
            holdings = Holdings(self._log.reader.walk(self._namespace, head, 0, edge), self._namespace)
        except IntegrityError as error:
            self._report.findings.append(Finding("log", self._namespace, str(error)))
            return None
        self._report.log_entries = head.size
        return _ProvenLog(holdings, head.size, edge)

    def _without_later_changes(self, findings: list[Finding], log: _ProvenLog) -> list[Finding]:
        """Drop the findings about what changed during the audit, which may rightly differ from the log."""
        _, head = self._log.sync(self._namespace)
        later = Holdings(self._log.reader.walk(self._namespace, head, log.size, log.edge), self._namespace)
        kept = []
        for finding in findings:
            changed = later.touched if finding.kind in ("catalog", "tag") else later.deleted
            if {finding.subject, hidden(finding.subject)}.isdisjoint(changed):
                kept.append(finding)
        return kept

    def _check_catalog(
        self, rows: list[ArtifactSummary], expected: Holdings, spellings: dict[str, str]
    ) -> Iterator[Finding]:
        """Compare the catalog's artifacts, immutable tags and signers with the log's."""
        listed = {row.digest for row in rows}
        for digest in sorted(listed ^ expected.artifacts.keys()):
            problem = (
                "the log never published it"
                if digest in listed
                else "it is gone, and the log never deleted it"
            )
            yield Finding("catalog", digest, problem)
        for tag in sorted(expected.immutable ^ {hidden(tag) for row in rows for tag in row.immutable_tags}):
            yield Finding(
                "catalog",
                spellings.get(tag, tag),
                "the catalog and the log disagree on whether it is immutable",
            )
        signers = self._catalog.signers.roster(self._namespace).signers
        for key in sorted(expected.signers.keys() ^ {signer.key for signer in signers}):
            yield Finding("catalog", key, "the catalog and the log disagree on whether this key is a signer")

    def _check_artifact(
        self, row: ArtifactSummary, expected: Holdings | None, trust: Trust
    ) -> Iterator[Finding]:
        """Check an artifact's signatures, its attestations against the log, its chunks and its trust."""
        try:
            artifact = self._catalog.artifacts.get(self._namespace, row.digest)
        except NotFound:
            return
        except IntegrityError as error:
            yield Finding("signature", row.digest, str(error))
            return
        held = {found.digest for found in artifact.attestations}
        if expected and (logged := expected.artifacts.get(row.digest, held)) != held:
            problem = (
                f"it has {len(held - logged)} attestations that the log lacks, and lacks {len(logged - held)}"
            )
            yield Finding("catalog", row.digest, problem)
        if damage := list(filter(None, self._check_chunks(artifact))):
            yield Finding(
                "chunk", row.digest, f"{len(damage):,} of its chunks are missing or damaged: {damage[0]}"
            )
        yield from self._check_divergence(artifact)
        yield from self._check_trust(artifact, expected, trust)

    def _check_divergence(self, artifact: Artifact) -> Iterator[Finding]:
        """Find the earlier artifacts that have other bytes than this one under the same step key."""
        if artifact.kind != "state":
            return
        rivals: dict[Digest, int] = {}
        for number, step in enumerate(artifact.state.steps):
            for part, chunks in enumerate(step.parts):
                if not chunks:
                    continue
                result = Digest.of(canonical.encode(chunks)).raw
                first, other = self._first_results.setdefault((step.key.raw, part), (result, artifact.digest))
                if first != result:
                    rivals.setdefault(other, number)
        for other, number in rivals.items():
            yield Finding(
                "divergence", artifact.digest, f"from step {number} it has other bytes than {other}"
            )

    def _check_trust(self, artifact: Artifact, expected: Holdings | None, trust: Trust) -> Iterator[Finding]:
        """Report an artifact that is disputed, or that depends on a revoked key."""
        standing = trust.standing(artifact)
        if standing.status == "disputed":
            yield Finding("disputed", artifact.digest, standing.reason)
            return
        revoked = sorted({found.signer for found in artifact.attestations} & trust.notices.revoked)
        if not revoked:
            return
        names = ", ".join(map(trust.policy.describe, revoked))
        if expected and not expected.revoked >= set(revoked):
            yield Finding("lost revocation", artifact.digest, f"the log does not say that {names} is revoked")
        # Without a replay requirement, only a deposit can be what it rests on.
        depositors = {deposit.signer for deposit in artifact.claims(Deposit)}
        rests_on_them = trust.replays or depositors <= set(revoked)
        if standing.status == "refused" and rests_on_them:
            yield Finding("revoked", artifact.digest, f"it rests on the revoked key {names}")

    def _check_chunks(self, artifact: Artifact) -> list[str | None]:
        """Return what is wrong with each of an artifact's chunks. A shared chunk is checked only once."""
        new = [chunk for chunk in artifact.chunks if chunk.digest not in self._chunk_problems]
        present = self._catalog.chunks.in_store(self._namespace, [chunk.digest for chunk in new])
        for chunk in new:
            if chunk.digest in present:
                self._chunk_problems[chunk.digest] = None
            else:
                self._chunk_problems[chunk.digest] = f"chunk {chunk.digest.short} is not in the store"
        chance = random.SystemRandom()
        source = self._resolver.source(self._namespace)
        sample = [chunk for chunk in new if chunk.digest in present and chance.random() < self._share]

        def read(chunk: Chunk) -> None:
            try:
                source.stored(chunk)
            except IntegrityError as error:
                self._chunk_problems[chunk.digest] = str(error).partition(";")[0]

        source.expect(sample)
        self._report.chunks_read += len(list(parallel.ordered(read, sample, source.threads)))
        return [self._chunk_problems[chunk.digest] for chunk in artifact.chunks]

    def _check_tag(self, tag: str, expected: Holdings | None, trust: Trust) -> Iterator[Finding]:
        """Check that a tag has not gone back, has the values that the log set, and has no revoked signer."""
        try:
            reference = Reference.parse_tag(tag, self._namespace)
            known = self._verifier.tags.seen(reference)
            entries = [] if is_hidden(tag) else self._verifier.tags.entries(reference)
            for entry in filter(trust.accepts, entries):
                self._verifier.tags.advance(entry, known)
        except NotFound:
            entries = []
        except (IntegrityError, InvalidInput) as error:
            yield Finding("tag", tag, str(error))
            return
        values = {entry.claim.fingerprint: entry.digest for entry in entries}
        if expected and expected.tags.get(hidden(tag), {}) != values:
            yield Finding(
                "tag", tag, "it was repointed, rolled back or removed: the log last set it to another value"
            )
        for signer in sorted({entry.signer for entry in entries} & trust.notices.revoked):
            yield Finding("revoked", tag, f"it is signed by the revoked key {trust.policy.describe(signer)}")


def audit(
    connection: Connection, all_namespaces: bool, must_exist: bool, share: float, progress: Progress | None
) -> AuditReport:
    """Audit the connection's namespace, or all. `share` is the fraction of chunks to download and hash."""
    if not 0 <= share <= 1:
        raise InvalidInput("the share of data to read must be from 0 to 100%")
    report = AuditReport()
    namespaces = connection.readable_namespaces() if all_namespaces else [connection.namespace]
    for namespace in namespaces:  # A dispute in one reaches into the others.
        with suppress(IntegrityError):
            connection.verifier.log.sync(namespace)
    for namespace in namespaces:
        _Audit(connection, namespace, share, report, must_exist and not all_namespaces).run(progress)
    return report
