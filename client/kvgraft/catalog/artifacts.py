"""Reading, listing, attesting and removing artifacts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias

from google.protobuf.message import DecodeError

from kvgraft.catalog.group import CallGroup, batches, moment
from kvgraft.errors import IntegrityError
from kvgraft.formats.artifact import Artifact
from kvgraft.rpc.service import pages
from kvgraft.v1 import registry_pb2 as pb

Purpose: TypeAlias = Literal["", "pull", "graft"]
"""Why an artifact is read. With no purpose it is only looked at, which does not count as a use."""


@dataclass(frozen=True, slots=True)
class ArtifactSummary:
    """One row of a listing, on the registry's word."""

    digest: str
    kind: str
    fingerprint: str
    model: str
    tokens: int
    size: int
    stored_bytes: int
    reclaimable_bytes: int
    damaged_chunks: int
    tags: tuple[str, ...]
    immutable_tags: tuple[str, ...]
    created_at: datetime
    used_at: datetime
    learned: bool = False
    """Whether it was made for a prefix that a server wanted."""


@dataclass(frozen=True, slots=True)
class Presence:
    """Which of some artifacts a namespace still stores."""

    stored: frozenset[str] = frozenset()
    is_encrypted: bool = False


def to_message(artifact: Artifact) -> pb.Artifact:
    return pb.Artifact(manifest=artifact.data, attestations=[each.envelope for each in artifact.attestations])


def to_bytes(artifact: Artifact) -> bytes:
    """Encode an artifact as it is sent, which is also how the local cache stores it."""
    return to_message(artifact).SerializeToString()


def from_bytes(data: bytes) -> Artifact:
    """Undo `to_bytes`, or raise `IntegrityError`."""
    try:
        message = pb.Artifact.FromString(data)
    except DecodeError as error:
        raise IntegrityError(f"a stored artifact is damaged: {error}") from None
    return Artifact.received(message.manifest, message.attestations)


def _summary(row: pb.ArtifactSummary) -> ArtifactSummary:
    return ArtifactSummary(
        digest=row.digest,
        kind=row.kind,
        fingerprint=row.fingerprint,
        model=row.model,
        tokens=row.tokens,
        size=row.size,
        stored_bytes=row.stored_bytes,
        reclaimable_bytes=row.reclaimable_bytes,
        damaged_chunks=row.damaged_chunks,
        tags=tuple(row.tags),
        immutable_tags=tuple(row.immutable_tags),
        created_at=moment(row.created_at),
        used_at=moment(row.used_at),
        learned=row.learned,
    )


class ArtifactCalls(CallGroup):
    """`catalog.artifacts`."""

    def get(self, namespace: str, digest: str, purpose: Purpose = "", *, fail_fast: bool = False) -> Artifact:
        """Return the artifact whose digest starts with `digest`."""
        request = pb.GetArtifactRequest(namespace=namespace, digest=digest, purpose=purpose)
        sent = self._service.call(request, pb.GetArtifactResponse, fail_fast=fail_fast).artifact
        artifact = Artifact.received(sent.manifest, sent.attestations)
        if not artifact.digest.startswith(digest):
            raise IntegrityError(f"asked for {digest:.19}, the registry sent {artifact.digest.short}")
        return artifact

    def listing(
        self,
        namespace: str,
        *,
        name: str | None = None,
        fingerprint: str | None = None,
        signed_by: str | None = None,
        not_replayed_by: str | None = None,
        page_size: int = 0,
    ) -> Iterator[ArtifactSummary]:
        """Yield a namespace's artifacts, oldest first. Each page is asked for when it is needed."""
        request = pb.ListArtifactsRequest(
            namespace=namespace,
            name=name,
            fingerprint=fingerprint,
            signed_by=signed_by,
            not_replayed_by=not_replayed_by,
            page_size=page_size,
        )
        return self._listed(request)

    def summary(self, namespace: str, digest: str) -> ArtifactSummary | None:
        """Return one artifact's row, if it is stored."""
        return next(self._listed(pb.ListArtifactsRequest(namespace=namespace, digest=digest)), None)

    def _listed(self, request: pb.ListArtifactsRequest) -> Iterator[ArtifactSummary]:
        for page in pages(self._service, request, pb.ListArtifactsResponse):
            yield from map(_summary, page.artifacts)

    def presence(self, namespace: str, digests: Sequence[str]) -> Presence:
        """Ask which of these artifacts are stored. It fails fast."""
        stored: set[str] = set()
        is_encrypted = False
        for batch in list(batches(digests)) or [()]:
            request = pb.CheckArtifactsRequest(namespace=namespace, digests=batch)
            reply = self._service.call(request, pb.CheckArtifactsResponse, fail_fast=True)
            stored.update(reply.stored)
            is_encrypted = is_encrypted or reply.encrypted
        return Presence(frozenset(stored), is_encrypted)

    def attest(self, namespace: str, digest: str, envelopes: Sequence[bytes]) -> None:
        """Add attestations to a stored artifact."""
        request = pb.AttestRequest(namespace=namespace, digest=digest, attestations=envelopes)
        self._service.call(request, pb.AttestResponse)

    def require_may_attest(self, namespace: str, digest: str, signer: str) -> None:
        """Raise unless this token and key could attest an artifact. It adds nothing."""
        request = pb.AttestRequest(namespace=namespace, digest=digest, signer=signer)
        self._service.call(request, pb.AttestResponse)

    def delete(self, namespace: str, digest: str) -> str:
        """Remove an artifact and its tags. Returns its whole digest."""
        request = pb.DeleteArtifactRequest(namespace=namespace, digest=digest)
        return self._service.call(request, pb.DeleteArtifactResponse).digest

    def namespaces(self, *, with_stats: bool = False) -> list[str]:
        """List those that the caller can read and that have held anything or, `with_stats`, had a miss."""
        request = pb.ListNamespacesRequest(with_stats=with_stats)
        listed = pages(self._service, request, pb.ListNamespacesResponse)
        return [name for page in listed for name in page.namespaces]
