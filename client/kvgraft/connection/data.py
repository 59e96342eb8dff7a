"""Artifacts of plain signed content."""

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput
from kvgraft.formats import attestation, codec, manifest
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.manifest import DataManifest
from kvgraft.formats.reference import Reference
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft.transfer.upload import Upload


def manifest_of(media_type: str, content: bytes) -> bytes:
    chunks = tuple(map(codec.name, codec.split([codec.as_bytes(content)])))
    return canonical.encode(DataManifest(manifest.FORMAT, media_type, chunks))


def store(
    connection: Connection, name: Reference, media_type: str, content: bytes, *, after: int | None = None
) -> Digest:
    """With `after`, it is a `Conflict` if the tag's counter has moved past that."""
    key, listed = connection.home.signing_key(), manifest_of(media_type, content)
    artifact = Artifact(listed, [attestation.sign(key, Digest.of(listed), Deposit()).envelope])
    with Upload(connection.service, name.namespace, key.id) as upload:
        upload.send_content([codec.as_bytes(content)], 1)
        if after is None:
            connection.commit(upload, artifact, name)
        else:
            entry = connection.tags.sign(name, artifact, after)
            upload.commit(artifact, entry.envelope)
            connection.tags.advance(entry, {})
    return artifact.digest


def read(resolved: ArtifactWithSource, media_type: str) -> bytes:
    held = resolved.artifact.manifest
    if not isinstance(held, DataManifest) or held.media_type != media_type:
        raise InvalidInput(f"{resolved.label} does not hold {media_type}")
    return resolved.source.content(held.content)
