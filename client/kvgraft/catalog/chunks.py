"""Finding and reading stored chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvgraft.base.background import Cancellation
from kvgraft.catalog.group import CallGroup, batches
from kvgraft.formats.encryption import DataKey
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Locations:
    """Where some chunks can be read."""

    urls: Mapping[str, str]
    """By digest. A chunk that is missing has none, and one that the registry must carry has an empty one."""
    keys: Mapping[int, DataKey]
    """The data keys that decrypt them, by version."""


class ChunkCalls(CallGroup):
    """`catalog.chunks`."""

    def locate(self, namespace: str, digests: Sequence[str]) -> Locations:
        """Locate at most one batch of chunks."""
        request = pb.LocateChunksRequest(namespace=namespace, digests=digests)
        reply = self._service.call(request, pb.LocateChunksResponse)
        keys = {version: DataKey(namespace, version, key) for version, key in reply.keys.items()}
        return Locations(dict(reply.urls), keys)

    def in_store(self, namespace: str, digests: Sequence[str]) -> set[str]:
        """Have the registry ask its store for these chunks, and return the digests of those that it has.

        From then on the registry counts the others as missing.
        """
        found: set[str] = set()
        for batch in batches(digests):
            request = pb.LocateChunksRequest(namespace=namespace, digests=batch, check=True)
            found.update(self._service.call(request, pb.LocateChunksResponse).urls)
        return found

    def read(self, namespace: str, digest: str, cancellation: Cancellation | None = None) -> bytes:
        """Read a chunk as it is stored, through the registry."""
        return self._service.read_chunk(pb.ReadChunkRequest(namespace=namespace, digest=digest), cancellation)

    def report_damage(self, namespace: str, digest: str) -> bool:
        """Have the registry hash its copy of a chunk. Returns whether that is damaged, and quarantined."""
        request = pb.ReportDamageRequest(namespace=namespace, digest=digest)
        return self._service.call(request, pb.ReportDamageResponse).quarantined
