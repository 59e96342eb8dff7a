"""What a home does when it hears that a prompt was erased, or that a namespace was encrypted or destroyed.

It keeps only the chunks of cached artifacts that are still stored. So a tombstone need not list chunks, whose
digests would confirm a guess at the prompt.
"""

import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import product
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


def encryption_mark(registry_folder: Path, namespace: str) -> Path:
    """If it exists, nothing of the namespace is kept on this disk."""
    return registry_folder / f"{Digest.of(namespace.encode()).hex[:16]}.encrypted"


def still_stored(service: Service, namespace: str, digests: list[Digest]) -> pb.CheckArtifactsResponse:
    """None is, if the caller may no longer read the namespace."""
    found = pb.CheckArtifactsResponse()
    with suppress(Denied):
        for at in range(0, max(len(digests), 1), limits.BATCH):
            request = pb.CheckArtifactsRequest(namespace=namespace, digests=digests[at : at + limits.BATCH])
            found.MergeFrom(service.call(request, pb.CheckArtifactsResponse, fail_fast=True))
    return found


def drop_derived(home: Home) -> None:
    """What is built from artifacts: running processes' memory, and libraries' search files."""
    home.note_purge()
    with files.as_storage_error(f"remove the files in {home.routes}"):
        for path in home.routes.glob("*/*.db*"):
            path.unlink(missing_ok=True)


def purge(service: Service, home: Home, folders: Sequence[Path], namespaces: Collection[str]) -> None:
    """`folders` are the registry's, for each address that this home knows it by."""
    cache = LocalCache(home, 0)
    try:
        try:
            for namespace, folder in product(namespaces, folders):
                held = cache.digests(where := scope(folder, namespace))
                found = still_stored(service, namespace, held)
                cache.drop_artifacts(where, held if found.encrypted else {*held} - {*found.stored})
                if found.encrypted:
                    files.write(encryption_mark(folder, namespace), b"")
        finally:
            drop_derived(home)
        cache.drop_unlisted()
    except StorageError as error:
        message = (
            f"an erased or encrypted prompt may still be on this machine: {error}; run `kvgraft cache clear`"
        )
        warnings.warn(message, KvgraftWarning, stacklevel=1)
