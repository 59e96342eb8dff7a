"""Where an artifact came from, and checking it through and through without a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from kvgraft.base import canonical
from kvgraft.connection.connection import Connection
from kvgraft.connection.receipts import is_pinned
from kvgraft.connection.resolver import Target
from kvgraft.errors import IntegrityError, TrustError
from kvgraft.formats import fingerprint
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Deposit
from kvgraft.formats.log_format import Inclusion
from kvgraft.transfer import archive
from kvgraft.transfer.source import ArtifactWithSource, Progress


@dataclass(frozen=True, slots=True)
class Signature:
    """An attestation whose signature is valid. Its key may not be trusted."""

    kind: str
    """Such as `deposit`, `replay` or `dispute`."""
    key: str
    key_name: str | None
    claim: Mapping[str, Any]
    """What the key says: the attestation's predicate."""


@dataclass(frozen=True, slots=True)
class LogProof:
    """Where a log holds an artifact's attestations."""

    origin: str
    key: str
    size: int
    entries: Sequence[int]
    pinned: bool
    """Whether this machine has pinned that log's key."""
    time: datetime
    """When the registry logged the first of them. A signer's own time is only a claim."""


@dataclass(frozen=True, slots=True)
class Provenance:
    """What an artifact is, who signed it, and whether this machine would graft it."""

    artifact: Artifact
    signatures: Sequence[Signature]
    refusal: str | None
    """Why this machine does not trust it."""
    chunks: int
    segments: Sequence[int]
    """The length of each segment of its prompt."""
    framing: str | None
    """`raw` or `chat`, and None for plain data."""
    to_match: str
    """The flags that load its model as the depositor did. They name a model only on a trusted key's word."""
    log: LogProof | None
    """Only with `verify`, and not for an archive that was made without proofs."""


def _proof(connection: Connection, artifact: Artifact, inclusion: Inclusion) -> LogProof:
    head = inclusion.checkpoint
    pinned = is_pinned(connection.home, inclusion)
    indexes = sorted(inclusion.entries[found.digest].index for found in artifact.attestations)
    first = min(entry.body.time for entry in inclusion.entries.values() if entry.body)
    return LogProof(
        head.origin, inclusion.log_key, head.size, indexes, pinned, datetime.fromtimestamp(first, UTC)
    )


def settings_to_match(artifact: Artifact, claim: Deposit) -> dict[str, str]:
    """Return the command-line options that load an artifact's model as a depositor did.

    People run these, so the `claim` must be from a key that counts.
    """
    named = {name: value for name, value in (("model", claim.model), ("revision", claim.revision)) if value}
    return named | claim.settings | artifact.fingerprint.settings()


def _accepted_deposit(connection: Connection, resolved: ArtifactWithSource) -> Attestation[Deposit] | None:
    """Find a deposit whose key still counts, in an artifact that is refused, as for lack of replays."""
    trust = connection.verifier.trust(resolved.namespace, resolved.inclusion, offline=True)
    return next(filter(trust.accepts, resolved.artifact.claims(Deposit)), None)


def describe(connection: Connection, resolved: ArtifactWithSource, *, verified: bool) -> Provenance:
    """Gather an artifact's provenance. If it is not `verified` already, check its trust here."""
    artifact = resolved.artifact
    policy = connection.home.policy()
    refusal = None
    try:
        deposit = resolved.deposit if verified else connection.verifier.check(resolved)
    except TrustError as error:
        refusal = str(error)
        deposit = _accepted_deposit(connection, resolved)
    tokens = artifact.state.tokens if artifact.kind == "state" else None
    return Provenance(
        artifact=artifact,
        signatures=[
            Signature(
                found.claim.kind, found.signer, policy.name_of(found.signer), canonical.plain(found.claim)
            )
            for found in artifact.attestations
        ],
        refusal=refusal,
        chunks=len(artifact.chunks),
        segments=tokens.segments if tokens else (),
        framing=tokens.framing if tokens else None,
        to_match=fingerprint.flags(settings_to_match(artifact, deposit.claim if deposit else Deposit())),
        log=_proof(connection, artifact, resolved.inclusion) if verified and resolved.inclusion else None,
    )


def verify(
    connection: Connection, target: Target, only: str, progress: Progress | None
) -> list[ArtifactWithSource]:
    """Check the trust, log inclusion and chunks of each artifact that a target names.

    Each comes back with its `inclusion`, unless it is in an archive that was made without one.
    """
    verified = []
    for resolved in connection.resolver.resolve(target, only=only):
        resolved = connection.verifier.checked(resolved)
        if not isinstance(resolved.source, archive.Archive):
            resolved = replace(resolved, inclusion=connection.verifier.receipt(resolved).open())
        signed = {found.digest for found in resolved.artifact.attestations}
        if resolved.inclusion and not signed <= resolved.inclusion.entries.keys():
            raise IntegrityError(f"an attestation in {resolved.label} is not in the log that it came with")
        resolved.verify_chunks(progress)
        verified.append(resolved)
    return verified
