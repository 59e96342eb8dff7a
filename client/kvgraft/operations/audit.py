"""Checking a whole namespace against its log, from the client's side."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from kvgraft.base import canonical, parallel
from kvgraft.base.digest import Digest
from kvgraft.catalog.artifacts import ArtifactSummary
from kvgraft.connection.connection import Connection
from kvgraft.errors import IntegrityError, InvalidInput, NotFound
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.checkpoint import Checkpoint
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
    kind: str
    subject: str
    """A reference, or the namespace."""
    problem: str

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.kind]


@dataclass(slots=True)
class AuditReport:
    findings: list[Finding] = field(default_factory=list)
    log_entries: int = 0
    artifacts: int = 0
    chunks: int = 0
    chunks_read: int = 0


class _Audit:
    def __init__(
        self, connection: Connection, namespace: str, share: float, report: AuditReport, must_exist: bool
    ) -> None:
        self._may_be_empty = namespace == DEFAULT_NAMESPACE or not must_exist
        self._connection = connection
        self._namespace = namespace
        self._share = share
        self._report = report
        self._chunks: dict[Digest, str | None] = {}
        self._results: dict[tuple[bytes, int], tuple[bytes, Digest]] = {}

    def run(self, progress: Progress | None) -> None:
        connection, namespace = self._connection, self._namespace
        edge: list[bytes] = []
        head: Checkpoint | None
        try:
            head = connection.verifier.log.sync(namespace)[1]
            expected = Holdings(connection.verifier.log.reader.walk(namespace, head, 0, edge), namespace)
            self._report.log_entries = head.size
        except IntegrityError as error:
            self._report.findings.append(Finding("log", namespace, str(error)))
            head, expected = None, None
        connection.verifier.refresh_delegations(namespace)
        trust = connection.verifier.trust(namespace, offline=True)
        rows = list(connection.catalog.artifacts.listing(namespace))
        if expected and not (rows or expected.is_used or self._may_be_empty):
            raise NotFound(f"there is no namespace {namespace}: nothing was ever stored or logged in it")
        findings: list[Finding] = []
        for done, row in enumerate(rows, 1):
            findings += self._artifact(row, expected, trust)
            if progress:
                progress(done, len(rows))
        spelled = (expected.spellings if expected else {}) | {hidden(t): t for row in rows for t in row.tags}
        for tag in sorted(spelled.get(tag, tag) for tag in {*spelled, *(expected.tags if expected else ())}):
            findings += self._tag(tag, expected, trust)
        if head and expected:
            findings += self._against_log(rows, expected, spelled)
            # What changed while we looked may rightly differ from the log as it was.
            later = connection.verifier.log.reader.walk(
                namespace, connection.verifier.log.sync(namespace)[1], head.size, edge
            )
            moved = Holdings(later, namespace)
            findings = [
                finding
                for finding in findings
                if {finding.subject, hidden(finding.subject)}.isdisjoint(
                    moved.touched if finding.kind in ("catalog", "tag") else moved.deleted
                )
            ]
        self._report.findings += [Finding(f.kind, f"{namespace}/{f.subject}", f.problem) for f in findings]
        self._report.artifacts += len(rows)
        self._report.chunks += len(self._chunks)

    def _against_log(
        self, rows: list[ArtifactSummary], expected: Holdings, spelled: dict[str, str]
    ) -> Iterator[Finding]:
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
                spelled.get(tag, tag),
                "the catalog and the log disagree on whether it is immutable",
            )
        signers = self._connection.catalog.signers.roster(self._namespace).signers
        for key in sorted(expected.signers.keys() ^ {signer.key for signer in signers}):
            yield Finding("catalog", key, "the catalog and the log disagree on whether this key is a signer")

    def _artifact(self, row: ArtifactSummary, expected: Holdings | None, trust: Trust) -> Iterator[Finding]:
        try:
            artifact = self._connection.catalog.artifacts.get(self._namespace, row.digest)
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
        yield from self._divergences(artifact)
        yield from self._standing(artifact, expected, trust)

    def _divergences(self, artifact: Artifact) -> Iterator[Finding]:
        rivals: dict[Digest, int] = {}
        for number, step in enumerate(artifact.state.steps if artifact.kind == "state" else ()):
            for part, chunks in enumerate(step.parts):
                if chunks:
                    result = Digest.of(canonical.encode(chunks)).raw
                    first, other = self._results.setdefault((step.key.raw, part), (result, artifact.digest))
                    if first != result:
                        rivals.setdefault(other, number)
        for other, number in rivals.items():
            yield Finding(
                "divergence", artifact.digest, f"from step {number} it has other bytes than {other}"
            )

    def _standing(self, artifact: Artifact, expected: Holdings | None, trust: Trust) -> Iterator[Finding]:
        standing = trust.standing(artifact)
        if standing.status == "disputed":
            yield Finding("disputed", artifact.digest, standing.reason)
            return
        revoked = sorted({found.signer for found in artifact.attestations} & trust.notices.revoked)
        if not revoked:
            return
        names = ", ".join(map(trust.policy.describe, revoked))
        if expected and not expected.revoked >= {*revoked}:
            yield Finding("lost revocation", artifact.digest, f"the log does not say that {names} is revoked")
        # Without a replay requirement, only a deposit can be what it rests on.
        rests_on_them = trust.replays or {deposit.signer for deposit in artifact.claims(Deposit)} <= {
            *revoked
        }
        if standing.status == "refused" and rests_on_them:
            yield Finding("revoked", artifact.digest, f"it rests on the revoked key {names}")

    def _check_chunks(self, artifact: Artifact) -> list[str | None]:
        """What is wrong with each of its chunks. One that artifacts share is checked once."""
        new = [chunk for chunk in artifact.chunks if chunk.digest not in self._chunks]
        present = self._connection.catalog.chunks.in_store(self._namespace, [chunk.digest for chunk in new])
        for digest in (chunk.digest for chunk in new):
            self._chunks[digest] = None if digest in present else f"chunk {digest.short} is not in the store"
        chance, source = random.SystemRandom(), self._connection.resolver.source(self._namespace)
        sample = [chunk for chunk in new if not self._chunks[chunk.digest] and chance.random() < self._share]

        def read(chunk: Chunk) -> None:
            try:
                source.stored(chunk)
            except IntegrityError as error:
                self._chunks[chunk.digest] = str(error).partition(";")[0]

        source.expect(sample)
        self._report.chunks_read += len(list(parallel.ordered(read, sample, source.threads)))
        return [self._chunks[chunk.digest] for chunk in artifact.chunks]

    def _tag(self, tag: str, expected: Holdings | None, trust: Trust) -> Iterator[Finding]:
        try:
            reference = Reference.parse_tag(tag, self._namespace)
            known = self._connection.verifier.tags.seen(reference)
            entries = [] if is_hidden(tag) else self._connection.verifier.tags.entries(reference)
            for entry in filter(trust.accepts, entries):
                self._connection.verifier.tags.advance(entry, known)
        except NotFound:
            entries = []
        except (IntegrityError, InvalidInput) as error:
            yield Finding("tag", tag, str(error))
            return
        if expected and expected.tags.get(hidden(tag), {}) != {
            entry.claim.fingerprint: entry.digest for entry in entries
        }:
            yield Finding(
                "tag", tag, "it was repointed, rolled back or removed: the log last set it to another value"
            )
        for signer in sorted({entry.signer for entry in entries} & trust.notices.revoked):
            yield Finding("revoked", tag, f"it is signed by the revoked key {trust.policy.describe(signer)}")


def audit(
    connection: Connection, all_namespaces: bool, must_exist: bool, share: float, progress: Progress | None
) -> AuditReport:
    """`share` is the fraction of chunks to download and hash."""
    if not 0 <= share <= 1:
        raise InvalidInput("the share of data to read must be from 0 to 100%")
    report, namespaces = (
        AuditReport(),
        connection.readable_namespaces() if all_namespaces else [connection.namespace],
    )
    for namespace in namespaces:  # A dispute in one reaches into the others.
        with suppress(IntegrityError):
            connection.verifier.log.sync(namespace)
    for namespace in namespaces:
        _Audit(connection, namespace, share, report, must_exist and not all_namespaces).run(progress)
    return report
