"""Artifacts of plain signed content, which any machine can read."""

from kvgraft.base import canonical
from kvgraft.errors import InvalidInput
from kvgraft.formats import codec, manifest
from kvgraft.formats.manifest import DataManifest
from kvgraft.transfer.source import ArtifactWithSource


def manifest_of(media_type: str, content: bytes) -> bytes:
    """Return the manifest that this content would be stored under."""
    chunks = tuple(map(codec.name, codec.split([codec.as_bytes(content)])))
    return canonical.encode(DataManifest(manifest.FORMAT, media_type, chunks))


def read(resolved: ArtifactWithSource, media_type: str) -> bytes:
    """Return an artifact's verified content, which must have this media type."""
    held = resolved.artifact.manifest
    if not isinstance(held, DataManifest) or held.media_type != media_type:
        raise InvalidInput(f"{resolved.label} does not hold {media_type}")
    return resolved.source.content(held.content)
