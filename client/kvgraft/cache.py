"""The local cache of chunks and manifests. Processes share it, and nothing in it is taken on trust."""

import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Self

from filelock import FileLock
from google.protobuf.message import DecodeError

from kvgraft import codec, files, units
from kvgraft.artifact import Artifact
from kvgraft.digest import Bytes
from kvgraft.download import Download
from kvgraft.errors import IntegrityError, KvgraftError, KvgraftWarning, LimitExceeded, StorageError
from kvgraft.home import Home
from kvgraft.manifest import Chunk
from kvgraft.source import ChunkSource
from kvgraft.v1 import registry_pb2 as pb

_WRITER = "kvgraft-cache"

_DEFAULT_SIZE = "20GB"
_EVICT_TO = 0.9
_ABANDONED_SECONDS = 3600


def size_limit() -> int:
    return units.size(os.environ.get("KVGRAFT_CACHE_SIZE") or _DEFAULT_SIZE, "KVGRAFT_CACHE_SIZE")


class LocalCache:
    """Files, evicted by last use. A counter file spares each write a walk over all of them."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder / "v1"
        self._limit = limit
        self._lock = FileLock(self._folder / "lock", mode=0o600)

    @classmethod
    def of(cls, home: Home) -> Self | None:
        limit = size_limit()
        return cls(home.path / "cache", limit) if limit else None

    def require_room(self, size: int) -> None:
        if size > self._limit * _EVICT_TO:
            raise LimitExceeded(
                f"{size:,} bytes would not stay in a local cache of {self._limit:,}: "
                "raise KVGRAFT_CACHE_SIZE, or pull it to an archive with -o"
            )

    def path(self, chunk: Chunk) -> Path:
        return self._folder / chunk.digest.hex[:2] / chunk.digest.hex

    def read_into(self, chunk: Chunk, targets: Sequence[Bytes]) -> int:
        """Chunks are kept raw, and read straight into place. Returns the item width, or 0 for a miss."""
        path = self.path(chunk)
        with suppress(OSError):
            with path.open("rb", buffering=0) as file:
                header = file.read(codec.HEADER_BYTES)
                with suppress(IntegrityError):
                    if codec.is_raw(header, chunk) and sum(map(len, targets)) == chunk.size:
                        codec.verify((t for t in targets if file.readinto(t.data) == len(t)), chunk)
                        _touch(path)
                        return codec.width_of(codec.as_bytes(header))
            path.unlink()
        return 0

    def keep_chunk(self, chunk: Chunk, content: Iterable[Bytes], width: int) -> None:
        """`content` is read to its end even if it is too large to keep."""
        pieces = chain([memoryview(codec.raw_header(chunk.size, width))], (piece.data for piece in content))
        self._keep(self.path(chunk), pieces, codec.HEADER_BYTES + chunk.size)

    def _keep(self, path: Path, pieces: Iterable[bytes | memoryview], size: int) -> None:
        if size > self._limit * _EVICT_TO:
            deque(pieces, maxlen=0)
            return
        files.make_folder(self._folder)
        files.make_folder(path.parent)
        # Counted before it is written: a kill in between only brings the next walk forward.
        with files.explained(f"write to the local cache {self._folder}"), self._lock:
            counter = self._folder / "size"
            known = files.read(counter) or b""
            total = int(known) + size if known.isdigit() else self._limit + 1
            if total > self._limit:
                total = self._evict(int(self._limit * _EVICT_TO) - size) + size
            files.write(counter, b"%d" % total, durable=False)
        # Not synced: what a power cut damages fails its check, and is fetched again.
        with files.replacing(path, durable=False) as file:
            file.writelines(pieces)

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        for path in self._folder.glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                yield status.st_mtime, status.st_size, path

    def _evict(self, target: int) -> int:
        """Remove the least recently used files, down to `target` bytes, and return what is left."""
        entries = sorted(self._entries())
        total = sum(size for _, size, _ in entries)
        for used, size, path in entries:
            unfinished = path.name.startswith(".")
            if used < time.time() - _ABANDONED_SECONDS if unfinished else total > target:
                path.unlink(missing_ok=True)
                total -= size
        return total

    def artifact(self, shelf: str, prefix: str) -> Artifact | None:
        """`shelf` names a registry and a namespace."""
        paths = list((self._folder / shelf).glob(prefix.removeprefix("sha256:") + "*"))
        with suppress(KvgraftError, DecodeError):
            if len(paths) == 1:
                artifact = Artifact.received(pb.Artifact.FromString(files.read(paths[0]) or b""))
                _touch(paths[0])
                return artifact if artifact.digest.startswith(prefix) else None
        return None

    def keep_artifact(self, shelf: str, artifact: Artifact) -> None:
        path, data = self._folder / shelf / artifact.digest.hex, artifact.message().SerializeToString()
        with suppress(StorageError):  # If the disk is full, its chunks will say so.
            if files.read(path) == data:
                _touch(path)
            else:
                self._keep(path, [data], len(data))


def _touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


class CachedSource(ChunkSource):
    def __init__(self, cache: LocalCache, remote: Download, *, must_keep: bool) -> None:
        """Unless it `must_keep` what it fetches, a full disk is only a warning."""
        self._cache = cache
        self._remote = remote
        self._must_keep = must_keep
        self._keeping = True
        self._put_off: list[tuple[Chunk, Sequence[Bytes], int]] = []

    def expect(self, chunks: Sequence[Chunk]) -> None:
        absent = [chunk for chunk in chunks if not self._cache.path(chunk).exists()]
        self._remote.expect(absent)
        if absent:
            self.threads = self._remote.threads

    def fetch(self, chunk: Chunk, targets: Sequence[Bytes]) -> Bytes:
        if width := self._cache.read_into(chunk, targets):
            return codec.as_bytes(codec.encode(targets, width))
        stored = self._remote.fetch(chunk, targets)
        self._keep(chunk, targets, codec.width_of(stored))
        return stored

    def stored(self, chunk: Chunk) -> Bytes:
        return self.fetch(chunk, codec.room(chunk))

    def check(self, chunk: Chunk) -> None:
        def keep(stored: Bytes) -> None:
            # The file takes its name only after the last block, and so only if the digest is right.
            self._cache.keep_chunk(chunk, codec.stream(stored, chunk), codec.width_of(stored))

        if not self._must_keep:
            self.read_into(chunk, codec.room(chunk))
        elif not self._cache.read_into(chunk, codec.scratch(chunk)):
            self._remote.take(chunk, keep)

    def read_into(self, chunk: Chunk, targets: Sequence[Bytes], lasting: bool = False) -> None:
        if not self._cache.read_into(chunk, targets):
            width = codec.width_of(self._remote.fetch(chunk, targets))
            if lasting:
                self._put_off.append((chunk, targets, width))
            else:
                self._keep(chunk, targets, width)

    def settle(self) -> None:
        put_off, self._put_off = self._put_off, []

        def write() -> None:
            for chunk, targets, width in put_off:
                with suppress(IntegrityError):  # The caller has altered them, so they are not kept.
                    self._keep(chunk, codec.checked(targets, chunk), width)

        if put_off:
            threading.Thread(target=write, name=_WRITER).start()

    def _keep(self, chunk: Chunk, content: Iterable[Bytes], width: int) -> None:
        try:
            if self._keeping:
                self._cache.keep_chunk(chunk, content, width)
        except StorageError as error:
            if self._must_keep:
                raise
            self._keeping = False
            warnings.warn(f"not caching: {error}", KvgraftWarning, stacklevel=1)


def wait_for_writes() -> None:
    for thread in threading.enumerate():
        if thread.name == _WRITER:
            thread.join()
