"""What a home does when it hears of an erasure.

It keeps only the chunks of cached artifacts that are still stored. So a tombstone need not list chunks, whose
digests would confirm a guess at the prompt.
"""

import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from kvgraft.base import files, limits
from kvgraft.base.digest import Digest
from kvgraft.config.home import Home
from kvgraft.errors import Denied, KvgraftWarning, StorageError
from kvgraft.rpc.service import Service
from kvgraft.transfer.cache import LocalCache
from kvgraft.v1 import registry_pb2 as pb


def scope(registry_folder: Path, namespace: str) -> str:
    """Where the local cache files a namespace's manifests."""
    return f"{registry_folder.name}-{Digest.of(namespace.encode()).hex[:16]}"


def still_stored(service: Service, namespace: str, digests: list[Digest]) -> set[str]:
    """None, if the caller may no longer read the namespace."""
    stored: set[str] = set()
    with suppress(Denied):
        for at in range(0, len(digests), limits.BATCH):
            request = pb.CheckArtifactsRequest(namespace=namespace, digests=digests[at : at + limits.BATCH])
            stored.update(service.call(request, pb.CheckArtifactsResponse, fail_fast=True).stored)
    return stored


def drop_derived(home: Home) -> None:
    """What is built from artifacts: running processes' memory, and libraries' search files."""
    home.note_purge()
    with files.as_storage_error(f"remove the files in {home.routes}"):
        for path in home.routes.glob("*/routes.db*"):
            path.unlink(missing_ok=True)


def purge(service: Service, home: Home, registry_folder: Path, namespaces: Collection[str]) -> None:
    cache = LocalCache(home, 0)
    try:
        try:
            for namespace in namespaces:
                held = cache.digests(where := scope(registry_folder, namespace))
                cache.drop_artifacts(where, {*held} - still_stored(service, namespace, held))
        finally:
            drop_derived(home)
        cache.drop_unlisted()
    except StorageError as error:
        message = f"an erased prompt may still be on this machine: {error}; run `kvgraft cache clear`"
        warnings.warn(message, KvgraftWarning, stacklevel=1)
