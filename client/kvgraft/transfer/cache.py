"""The local cache of chunks and manifests. Processes share it, and nothing in it is taken on trust."""

import os
import shutil
import time
import warnings
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BufferedRandom
from pathlib import Path
from typing import Self

from filelock import FileLock
from google.protobuf.message import DecodeError

from kvgraft.base import files, moves
from kvgraft.base.digest import Bytes
from kvgraft.base.moves import Content, Move, Span
from kvgraft.config import environment
from kvgraft.config.home import Home
from kvgraft.errors import IntegrityError, KvgraftError, KvgraftWarning, LimitExceeded, StorageError
from kvgraft.formats import codec
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.manifest import Chunk
from kvgraft.transfer import fetching
from kvgraft.transfer.download import Download
from kvgraft.transfer.fetching import Attempts
from kvgraft.transfer.source import ChunkSource
from kvgraft.v1 import registry_pb2 as pb

_LEAST_DEFAULT_SIZE = 20 * 10**9
_EVICT_TO = 0.9
_ABANDONED_SECONDS = 3600
# For the lock, which another process holds while it evicts. A graft goes on without the cache instead.
_BRIEF_WAIT, _LONG_WAIT = 0.5, 120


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

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder / "v1"
        self._limit = limit
        self.room = int(limit * _EVICT_TO)
        """The most bytes that are sure to stay."""
        self._lock = FileLock(self._folder / "lock", mode=0o600)
        self.writer = ThreadPoolExecutor(1, "kvgraft-cache")
        """Writes what a graft has fetched, after its first token."""

    @classmethod
    def of(cls, home: Home) -> Self | None:
        limit = size_limit(home)
        return cls(home.path / "cache", limit) if limit else None

    def require_room(self, size: int) -> None:
        if size > self.room:
            raise LimitExceeded(
                f"{size:,} bytes would not stay in a local cache of {self._limit:,}: "
                "raise KVGRAFT_CACHE_SIZE, or pull it to an archive with -o"
            )

    def path(self, chunk: Chunk) -> Path:
        return self._folder / chunk.digest.hex[:2] / chunk.digest.hex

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
    def writing(self, path: Path, size: int, wait: float = _BRIEF_WAIT) -> Iterator[BufferedRandom]:
        files.make_folder(self._folder)
        files.make_folder(path.parent)
        # Counted before it is written: a kill in between only brings the next walk forward.
        with (
            files.holding(self._lock, wait),
            files.as_storage_error(f"write to the local cache {self._folder}"),
        ):
            counter = self._folder / "size"
            known = files.read(counter) or b""
            total = int(known) + size if known.isdigit() else self._limit + 1
            if total > self._limit:
                total = self._evict(self.room - size) + size
            files.write(counter, b"%d" % total, durable=False)
        # Not synced: what a power cut damages fails its check, and is fetched again.
        with files.replacing(path, durable=False) as file:
            yield file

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

    def artifact(self, scope: str, prefix: str) -> Artifact | None:
        """`scope` names a registry and a namespace."""
        with suppress(KvgraftError, DecodeError, OSError):
            paths = list((self._folder / scope).glob(prefix.removeprefix("sha256:") + "*"))
            if len(paths) == 1:
                artifact = Artifact.received(pb.Artifact.FromString(files.read(paths[0]) or b""))
                _touch(paths[0])
                return artifact if artifact.digest.startswith(prefix) else None
        return None

    def keep_artifact(self, scope: str, artifact: Artifact) -> None:
        path, data = self._folder / scope / artifact.digest.hex, artifact.message().SerializeToString()
        with suppress(StorageError):  # If the disk is full, its chunks will say so.
            if files.read(path) == data:
                _touch(path)
            elif len(data) <= self.room:
                with self.writing(path, len(data)) as file:
                    file.write(data)


def _touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


class CachedSource(ChunkSource):
    def __init__(self, cache: LocalCache, remote: Download, *, must_keep: bool) -> None:
        """Unless it `must_keep` what it fetches, a full disk is only a warning."""
        self._cache = cache
        self._remote = remote
        self._must_keep = must_keep
        self._wait = _LONG_WAIT if must_keep else _BRIEF_WAIT
        self._keeping = True
        self._room = cache.room
        self._expected: set[Chunk] = set()
        self._past_room: set[Chunk] = set()
        self._deferred: list[tuple[Chunk, Sequence[Bytes], int]] = []

    def expect(self, chunks: Sequence[Chunk]) -> None:
        # Of an artifact that is larger than the cache, the later chunks would only push the first ones out.
        for chunk in chunks:
            if chunk not in self._expected:
                self._expected.add(chunk)
                self._room -= codec.HEADER_BYTES + chunk.size
                if self._room < 0:
                    self._past_room.add(chunk)
        absent = [chunk for chunk in chunks if not self.is_near(chunk)]
        self._remote.expect(absent)
        if absent:
            self.threads = self._remote.threads

    def is_near(self, chunk: Chunk) -> bool:
        return os.path.exists(self._cache.path(chunk))  # noqa: PTH110 (Path's raises if it cannot look)

    def holder(self, chunks: Sequence[Chunk]) -> str:
        return super().holder(chunks) if all(map(self.is_near, chunks)) else self._remote.holder(chunks)

    def abandon(self) -> None:
        self._remote.abandon()

    def stored(self, chunk: Chunk) -> Bytes:
        target = [codec.empty(chunk.size)]
        content = fetching.run_alone(chunk, self.attempts(chunk, target)).content
        return (
            codec.as_bytes(codec.encode(target, content.width)) if content.stored is None else content.stored
        )

    def attempts(self, chunk: Chunk, target: Span | None, *, long_lived: bool = False) -> Attempts:
        if (yield from self._cache.attempt(chunk, target)):
            return
        if not self._keeping or chunk in self._past_room or chunk.size > self._cache.room:
            yield from self._remote.attempts(chunk, target)
        elif isinstance(target, Sequence):
            width = yield from self._remote.attempts(chunk, target)
            if long_lived:
                self._deferred.append((chunk, target, width))
            else:
                self._keep(chunk, target, width)
        else:
            try:
                yield from self._straight_to_disk(chunk)
            except StorageError as error:
                self._stop_keeping(error)
                yield from self._remote.attempts(chunk, target)

    def _straight_to_disk(self, chunk: Chunk) -> Attempts:
        # The file takes its name only if the digest is right.
        with self._cache.writing(
            self._cache.path(chunk), codec.HEADER_BYTES + chunk.size, self._wait
        ) as file:
            file.raw.seek(codec.HEADER_BYTES)
            width = yield from self._remote.attempts(chunk, file.raw)
            os.pwrite(file.fileno(), codec.raw_header(chunk.size, width), 0)

    def start_deferred_writes(self) -> None:
        deferred, self._deferred = self._deferred, []

        def write() -> None:
            for at in range(0, len(deferred), moves.mover.lanes):
                batch = deferred[at : at + moves.mover.lanes]
                digests = moves.mover.hash([Move(Content.of(target)) for _, target, _ in batch])
                for (chunk, target, width), digest in zip(batch, digests, strict=True):
                    if digest == chunk.digest.raw:  # Otherwise the caller has altered it since.
                        self._keep(chunk, target, width)

        if deferred:
            with suppress(RuntimeError):  # The registry was closed meanwhile, or Python is exiting.
                self._cache.writer.submit(write)

    def _keep(self, chunk: Chunk, content: Sequence[Bytes], width: int) -> None:
        try:
            if self._keeping:
                self._cache.keep_chunk(chunk, content, width, self._wait)
        except StorageError as error:
            self._stop_keeping(error)

    def _stop_keeping(self, error: StorageError) -> None:
        if self._must_keep:
            raise error
        self._keeping = False
        warnings.warn(f"not caching: {error}", KvgraftWarning, stacklevel=1)
