"""The calls of an upload: offer chunks, write them, confirm them, and commit the artifact."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvgraft.base.digest import Bytes
from kvgraft.catalog.artifacts import to_message
from kvgraft.catalog.group import CallGroup, new_id
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.encryption import DataKey, version_of
from kvgraft.formats.manifest import Chunk
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class UploadSession:
    """Names an upload. While it is open, a collection spares the chunks that it has offered."""

    namespace: str
    id: str = field(default_factory=new_id)


@dataclass(frozen=True, slots=True)
class MissingChunk:
    """A chunk that the registry lacks, and where to put it."""

    digest: str
    ticket: str
    """Names its place in the store."""
    is_direct: bool
    """Whether it can go straight to the bucket."""
    url: str
    """Only from `offer_stored`."""
    headers: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Offer:
    """The registry's answer to an offer of chunks."""

    missing: Sequence[MissingChunk]
    lease_seconds: float
    """How long the session lasts without another offer."""
    key: DataKey | None
    """What they must be encrypted with. None in a plain namespace."""


@dataclass(frozen=True, slots=True)
class Committed:
    """The registry's answer to a commit."""

    is_new: bool
    divergent_steps: Sequence[str]
    """The keys of the steps for which another artifact has other bytes."""
    dropped: Sequence[str]
    """For each attestation that was left out, the reason."""


class UploadCalls(CallGroup):
    """`catalog.uploads`."""

    def offer(
        self,
        session: UploadSession,
        chunks: Sequence[Chunk] = (),
        *,
        lease_only: bool = False,
        signer: str = "",
    ) -> Offer:
        """Open or renew a session, lease the chunks that the registry has, and learn which it lacks.

        With a `signer`, it raises unless that key may sign in the namespace.
        """
        request = pb.OfferChunksRequest(
            namespace=session.namespace,
            session=session.id,
            chunks=[pb.Chunk(digest=chunk.digest, size=chunk.size) for chunk in chunks],
            lease_only=lease_only,
            signer=signer,
        )
        return self._offer(session, request)

    def offer_stored(self, session: UploadSession, chunk: Chunk, stored: Bytes) -> MissingChunk | None:
        """Get a URL that takes just this stored form of a chunk. Returns None if the chunk is not missing."""
        offered = pb.Chunk(
            digest=chunk.digest, size=chunk.size, stored_size=len(stored), key_version=version_of(stored)
        )
        request = pb.OfferChunksRequest(namespace=session.namespace, session=session.id, chunks=[offered])
        return next(iter(self._offer(session, request).missing), None)

    def _offer(self, session: UploadSession, request: pb.OfferChunksRequest) -> Offer:
        reply = self._service.call(request, pb.OfferChunksResponse)
        missing = [
            MissingChunk(each.digest, each.ticket, each.direct, each.url, dict(each.headers))
            for each in reply.uploads
        ]
        key = DataKey(session.namespace, reply.key_version, reply.key) if reply.key_version else None
        return Offer(missing, reply.lease_seconds, key)

    def write(self, session: UploadSession, ticket: str, stored: Bytes) -> None:
        """Send a chunk through the registry."""
        header = pb.WriteChunkRequest(namespace=session.namespace, session=session.id, ticket=ticket)
        self._service.write_chunk(header, stored)

    def confirm(self, session: UploadSession, tickets: Sequence[str]) -> Mapping[str, str]:
        """Have the registry hash what was written. Returns why it rejects any, by ticket."""
        request = pb.ConfirmChunksRequest(namespace=session.namespace, session=session.id, tickets=tickets)
        return dict(self._service.call(request, pb.ConfirmChunksResponse).rejected)

    def commit(
        self, session: UploadSession, artifact: Artifact, signed_tag: bytes = b"", *, mirrored: bool = False
    ) -> Committed:
        """Make an artifact visible, with its tag, and end the session."""
        request = pb.CommitArtifactRequest(
            namespace=session.namespace,
            session=session.id,
            artifact=to_message(artifact),
            tag=signed_tag,
            mirrored=mirrored,
        )
        reply = self._service.call(request, pb.CommitArtifactResponse)
        return Committed(reply.created, tuple(reply.divergent_steps), tuple(reply.dropped))

    def end(self, session: UploadSession, *, fail_fast: bool = False) -> None:
        """Give up a session's leases."""
        request = pb.EndSessionRequest(namespace=session.namespace, session=session.id)
        self._service.call(request, pb.EndSessionResponse, fail_fast=fail_fast)
