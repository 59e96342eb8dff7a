"""Reading chunks from a registry: from its folder, from its bucket, or through the registry itself."""

import itertools
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from kvgraft.base import backoff, files, limits, parallel
from kvgraft.base.background import Cancellation
from kvgraft.base.digest import Bytes
from kvgraft.base.moves import Move, Span
from kvgraft.catalog import Catalog
from kvgraft.errors import IntegrityError, KvgraftError, NotFound, StorageError
from kvgraft.formats import codec, encryption
from kvgraft.formats.encryption import DataKey
from kvgraft.formats.manifest import Chunk
from kvgraft.transfer import bucket
from kvgraft.transfer.source import ChunkSource

_ATTEMPTS = 3


class _NoCopy(IntegrityError):
    def __init__(self, chunk: Chunk) -> None:
        super().__init__(
            f"the registry has no sound copy of chunk {chunk.digest.short}: it was damaged or has just been "
            "removed; deposit it again to repair it"
        )


class Download(ChunkSource):
    def __init__(self, catalog: Catalog, namespace: str) -> None:
        self.threads = parallel.transfers(catalog.is_embedded)
        self._catalog = catalog
        self._namespace = namespace
        self._lock = threading.Lock()
        self._locating = threading.Lock()
        self._cancellation = Cancellation()
        self._bucket = ""
        self._expected: dict[str, None] = {}
        self._urls: dict[str, str] = {}
        self._keys: dict[int, DataKey] = {}

    def expect(self, chunks: Sequence[Chunk]) -> None:
        with self._lock:
            self._expected.update((chunk.digest, None) for chunk in chunks)

    def _locate(self, chunk: Chunk, cancellation: Cancellation, *, using: bool = True) -> str:
        """Locate this chunk and, in the same call, the next ones expected. A URL is used once."""
        with self._locating:
            cancellation.check()
            if chunk.digest not in self._urls:
                with self._lock:
                    self._expected.pop(chunk.digest, None)
                    digests = [chunk.digest, *itertools.islice(self._expected, limits.BATCH - 1)]
                    for digest in digests:
                        self._expected.pop(digest, None)
                located = self._catalog.chunks.locate(self._namespace, digests)
                self._keys = {**self._keys, **located.keys}
                self._urls.update(located.urls)
            url = self._urls.pop(chunk.digest, None) if using else self._urls.get(chunk.digest)
        if url is None:
            raise _NoCopy(chunk)
        return url

    def locate(self, chunk: Chunk) -> None:
        self._locate(chunk, self._cancellation, using=False)

    @property
    def is_encrypted(self) -> bool:
        return bool(self._keys)

    def holder(self, chunks: Sequence[Chunk]) -> str:
        registry = f"the registry {self._catalog.address}"
        if self._catalog.is_embedded:
            return super().holder(chunks)
        if self._locating.locked():
            return f"{registry}, or its database,"
        return f"the bucket at {self._bucket}" if self._bucket else f"{registry}, or its bucket,"

    def abandon(self) -> None:
        cancellation, self._cancellation = self._cancellation, Cancellation()
        cancellation.cancel()

    def is_near(self, chunk: Chunk) -> bool:
        return self._catalog.is_embedded

    def attempts(
        self, chunk: Chunk, target: Span | None, *, long_lived: bool = False
    ) -> Generator[Move, None, int]:
        """Returns the width of its items."""
        for _ in range(_ATTEMPTS):
            try:
                move = Move(codec.unpack(self._opened(chunk, self._read(chunk)), chunk), target)
                yield move
            except _NoCopy:
                raise
            except IntegrityError as error:
                failure = str(error)
                # If the registry finds its own copy sound, the damage came on the way.
                if self._quarantined(chunk):
                    break
            else:
                return move.content.width
        raise IntegrityError(f"{failure}; deposit it again to repair it")

    def _opened(self, chunk: Chunk, stored: Bytes) -> Bytes:
        return encryption.decrypt_if_needed(self._keys, chunk.digest, stored)

    def _quarantined(self, chunk: Chunk) -> bool:
        try:
            return self._catalog.chunks.report_damage(self._namespace, chunk.digest)
        except StorageError:  # The store is away, and the chunk may be sound.
            raise
        except KvgraftError:
            return True

    def _read(self, chunk: Chunk) -> Bytes:
        cancellation = self._cancellation
        if self._catalog.is_embedded:
            return self._read_file(Path(self._locate(chunk, cancellation)), chunk)
        refusals, limit = bucket.Refusals(), codec.HEADER_BYTES + chunk.size + encryption.OVERHEAD + 1
        for _ in backoff.attempts(bucket.ATTEMPTS):
            url = self._locate(chunk, cancellation)
            if not bucket.is_usable(url):
                break
            self._bucket = urlsplit(url).netloc
            if (stored := bucket.get(url, limit, cancellation, refusals)) is not None:
                return stored
        try:
            return codec.as_bytes(self._catalog.chunks.read(self._namespace, chunk.digest, cancellation))
        except NotFound:
            raise codec.damaged(chunk, "the store does not have it") from None

    def _read_file(self, path: Path, chunk: Chunk) -> Bytes:
        import numpy as np

        # One that is too long is cut, and fails its check.
        with files.as_storage_error(f"read {path}"), suppress(FileNotFoundError):
            return np.fromfile(path, np.uint8, min(path.stat().st_size, encryption.MAX_STORED_BYTES + 1))
        raise codec.damaged(chunk, "its file is gone")
