"""The local cache of chunks and manifests. Processes share it, and nothing in it is taken on trust."""

import os
import shutil
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BufferedRandom
from pathlib import Path
from typing import Self

from filelock import FileLock

from kvgraft.base import files, moves
from kvgraft.base.digest import Bytes, Digest
from kvgraft.base.moves import Content, Move, Span
from kvgraft.catalog import artifacts
from kvgraft.config import clock, environment
from kvgraft.config.home import Home
from kvgraft.errors import IntegrityError, KvgraftError, LimitExceeded, StorageError
from kvgraft.formats import codec
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.manifest import Chunk

_LEAST_DEFAULT_SIZE = 20 * 10**9
_EVICT_TO = 0.9
# For the lock, which another process holds while it evicts. A graft goes on without the cache instead.
BRIEF_WAIT, LONG_WAIT = 0.5, 120


def size_limit(home: Home) -> int:
    """By default a tenth of the disk, and at least 20 GB."""
    given = environment.cache_size()
    if given is not None:
        return given
    with suppress(OSError):
        return max(shutil.disk_usage(home.path).total // 10, _LEAST_DEFAULT_SIZE)
    return _LEAST_DEFAULT_SIZE


class LocalCache:
    """Files, evicted by last use. A counter file spares each write a walk over all of them."""

    def __init__(self, home: Home, limit: int) -> None:
        self.folder = home.path / "cache" / "v1"
        self.purges = home.purges
        self._listed: tuple[object, set[str]] = None, set()
        self._limit = limit
        self.room = int(limit * _EVICT_TO)
        """The most bytes that are sure to stay."""
        self._lock = FileLock(self.folder / "lock", mode=0o600)
        self.writer = ThreadPoolExecutor(1, "kvgraft-cache")
        """Writes what a graft has fetched, after its first token."""

    @classmethod
    def of(cls, home: Home) -> Self | None:
        limit = size_limit(home)
        return cls(home, limit) if limit else None

    def require_room(self, size: int) -> None:
        if size > self.room:
            raise LimitExceeded(
                f"{size:,} bytes would not stay in a local cache of {self._limit:,}: "
                "raise KVGRAFT_CACHE_SIZE, or pull it to an archive with -o"
            )

    def path(self, chunk: Chunk) -> Path:
        return self.folder / chunk.digest.hex[:2] / chunk.digest.hex

    def attempt(self, chunk: Chunk, target: Span | None) -> Generator[Move, None, bool]:
        """Chunks are kept raw, and read straight into place. Returns whether there was a sound copy."""
        path = self.path(chunk)
        with suppress(OSError):
            with path.open("rb", buffering=0) as file, suppress(IntegrityError):
                if width := codec.raw_width(file.read(codec.HEADER_BYTES), chunk):
                    yield Move(Content(chunk.size, file, width), target)
                    _touch(path)
                    return True
            path.unlink()
        return False

    def keep_chunk(self, chunk: Chunk, content: Sequence[Bytes], width: int, wait: float) -> None:
        with self.writing(self.path(chunk), codec.HEADER_BYTES + chunk.size, wait) as file:
            file.write(codec.raw_header(chunk.size, width))
            file.flush()
            moves.mover.copy(Move(Content.of(content), file.raw))

    @contextmanager
    def writing(self, path: Path, size: int, wait: float = BRIEF_WAIT) -> Iterator[BufferedRandom]:
        files.make_folder(self.folder)
        files.make_folder(path.parent)
        # Counted before it is written: a kill in between only brings the next walk forward.
        with (
            files.holding(self._lock, wait),
            files.as_storage_error(f"write to the local cache {self.folder}"),
        ):
            counter = self.folder / "size"
            known = files.read(counter) or b""
            total = int(known) + size if known.isdigit() else self._limit + 1
            if total > self._limit:
                total = self._evict(self.room - size) + size
            files.write(counter, b"%d" % total, durable=False)
        # Not synced: what a power cut damages fails its check, and is fetched again.
        with files.replacing(path, durable=False) as file:
            yield file

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        for path in self.folder.glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                yield status.st_mtime, status.st_size, path

    def _evict(self, target: int) -> int:
        """Remove the least recently used files, down to `target` bytes, and return what is left."""
        entries = list(self._entries())
        # A time in the future is unknown. Were it believed, that file would outlast all that are in use.
        latest = time.time() + clock.SLACK_SECONDS
        entries.sort(key=lambda entry: (entry[0] <= latest, entry))
        total = sum(size for _, size, _ in entries)
        for _, size, path in entries:
            if path.name.startswith("."):
                files.remove_if_abandoned(path)
            elif total > target:
                path.unlink(missing_ok=True)
            else:
                continue
            if not path.exists():
                total -= size
        return total

    def size(self) -> int:
        with files.as_storage_error(f"read the local cache {self.folder}"):
            return sum(size for _, size, _ in self._entries())

    def used_at(self, chunk: Chunk) -> float | None:
        with suppress(OSError):
            return self.path(chunk).stat().st_mtime
        return None

    def scopes(self) -> list[str]:
        """Each names a registry and a namespace, and is a folder of manifests."""
        return [path.name for path in self.folder.glob("*-*")]

    def digests(self, scope: str) -> list[Digest]:
        names = (path.name for path in (self.folder / scope).glob("[0-9a-f]" * 64))
        return [Digest(f"sha256:{name}") for name in names]

    def artifacts(self) -> Iterator[tuple[Artifact, float]]:
        """Each with the time of its last use."""
        for path in self.folder.glob("*-*/[!.]*"):
            with suppress(OSError):
                if artifact := _read_artifact(path):
                    yield artifact, path.stat().st_mtime

    def drop_artifacts(self, scope: str, digests: Iterable[Digest]) -> None:
        with files.as_storage_error(f"remove from the local cache {self.folder}"):
            for digest in digests:
                (self.folder / scope / digest.hex).unlink(missing_ok=True)

    def _listed_names(self) -> set[str]:
        return {
            d.hex for found, _ in self.artifacts() for d in (found.digest, *(c.digest for c in found.chunks))
        }

    def drop_unlisted(self) -> int:
        """Remove all but the sound manifests and their chunks. Returns the bytes that are left."""
        # In this order, a chunk that arrives meanwhile is not taken for one that has no manifest.
        with files.as_storage_error(f"remove from the local cache {self.folder}"):
            entries, listed = list(self._entries()), self._listed_names()
            for _, _, path in entries:
                if path.name.startswith("."):
                    files.remove_if_abandoned(path)
                elif path.name not in listed:
                    path.unlink(missing_ok=True)
            with suppress(OSError):  # The next write counts again.
                (self.folder / "size").unlink()
        return self.size()

    def drop_if_purged(self, chunk: Chunk, purges: object) -> None:
        """For a chunk that has just been written, and was asked for when the home had had `purges`."""
        if (now := self.purges()) != purges:
            if self._listed[0] != now or chunk.digest.hex not in self._listed[1]:
                self._listed = now, self._listed_names()
            if chunk.digest.hex not in self._listed[1]:
                with files.as_storage_error(f"remove from the local cache {self.folder}"):
                    self.path(chunk).unlink(missing_ok=True)

    def artifact(self, scope: str, prefix: str) -> Artifact | None:
        with suppress(OSError):
            paths = list((self.folder / scope).glob(prefix.removeprefix("sha256:") + "*"))
            if len(paths) == 1 and (artifact := _read_artifact(paths[0])):
                _touch(paths[0])
                return artifact if artifact.digest.startswith(prefix) else None
        return None

    def keep_artifact(self, scope: str, artifact: Artifact) -> None:
        path, data = self.folder / scope / artifact.digest.hex, artifacts.to_bytes(artifact)
        with suppress(StorageError):  # If the disk is full, its chunks will say so.
            if files.read(path) == data:
                _touch(path)
            elif len(data) <= self.room:
                with self.writing(path, len(data)) as file:
                    file.write(data)

    def keep_artifact_later(self, scope: str, artifact: Artifact) -> None:
        """For a graft by prefix, whose chunks a purge would otherwise drop."""

        def keep(purges: object) -> None:
            self.keep_artifact(scope, artifact)
            if self.purges() != purges:
                self.drop_artifacts(scope, [artifact.digest])

        if not os.path.exists(self.folder / scope / artifact.digest.hex):  # noqa: PTH110
            with suppress(RuntimeError):  # The registry was closed meanwhile, or Python is exiting.
                self.writer.submit(keep, self.purges())


def _read_artifact(path: Path) -> Artifact | None:
    with suppress(KvgraftError):
        return artifacts.from_bytes(files.read(path) or b"")
    return None


def _touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)
