"""Looking at this machine's cache, and emptying it. None of this needs a registry."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kvgraft.config.home import Home
from kvgraft.connection import purging
from kvgraft.formats.attestation import Deposit
from kvgraft.transfer.cache import LocalCache, size_limit


@dataclass(frozen=True, slots=True)
class CachedArtifact:
    """An artifact that was pulled or grafted from a registry on the network."""

    digest: str
    model: str
    sources: tuple[str, ...]
    """The names of the files that it was made from."""
    tokens: int
    size: int
    cached_size: int
    """The part of `size` that is here. Other artifacts may share it."""
    used_at: datetime


@dataclass(frozen=True, slots=True)
class CacheUsage:
    """The local cache as a whole."""

    folder: Path
    size: int
    limit: int


class Cache:
    """`registry.cache`: the chunks on this machine's disk. `kvgraft.Cache()` needs no registry."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self._home = Home(home)
        self._files = LocalCache(self._home, 0)

    def usage(self) -> CacheUsage:
        """Return the cache's size in bytes, and the most that it may take."""
        return CacheUsage(self._files.folder, self._files.size(), size_limit(self._home))

    def clear(self) -> int:
        """Empty the cache, and have running workers empty their memory. Returns the bytes freed."""
        before = self._files.size()
        for scope in self._files.scopes():
            self._files.drop_artifacts(scope, self._files.digests(scope))
        purging.drop_derived(self._home)
        return before - self._files.drop_unlisted()

    def list(self) -> list[CachedArtifact]:
        """List the cached artifacts, last used first."""
        found = {}
        for artifact, read_at in self._files.artifacts():
            deposit = next((found.claim for found in artifact.claims(Deposit)), Deposit())
            here = {chunk: at for chunk in artifact.chunks if (at := self._files.used_at(chunk))}
            found[artifact.digest] = CachedArtifact(
                artifact.digest,
                deposit.model,
                tuple(source.name for source in deposit.sources),
                artifact.tokens,
                artifact.size,
                sum(chunk.size for chunk in here),
                datetime.fromtimestamp(max([read_at, *here.values()]), UTC),
            )
        return sorted(found.values(), key=lambda each: each.used_at, reverse=True)
