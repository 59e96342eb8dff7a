"""Reading chunks through the local cache, and filling it."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress

from kvgraft.base import moves
from kvgraft.base.digest import Bytes
from kvgraft.base.moves import Content, Move, Span
from kvgraft.errors import KvgraftWarning, StorageError
from kvgraft.formats import codec
from kvgraft.formats.manifest import Chunk
from kvgraft.transfer import fetching
from kvgraft.transfer.cache import BRIEF_WAIT, LONG_WAIT, LocalCache
from kvgraft.transfer.download import Download
from kvgraft.transfer.fetching import Attempts
from kvgraft.transfer.source import ChunkSource


class CachedSource(ChunkSource):
    def __init__(self, cache: LocalCache, remote: Download, *, must_keep: bool) -> None:
        """Unless it `must_keep` what it fetches, a full disk is only a warning."""
        self._cache = cache
        self._remote = remote
        self._must_keep = must_keep
        self._wait = LONG_WAIT if must_keep else BRIEF_WAIT
        self._keeping = True
        self._purges = cache.purges()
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

    @property
    def is_encrypted(self) -> bool:
        return self._remote.is_encrypted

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
        self._remote.locate(chunk)  # That says whether its namespace is encrypted.
        if (
            self.is_encrypted
            or not self._keeping
            or chunk in self._past_room
            or chunk.size > self._cache.room
        ):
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
        self._cache.drop_if_purged(chunk, self._purges)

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
                self._cache.drop_if_purged(chunk, self._purges)
        except StorageError as error:
            self._stop_keeping(error)

    def _stop_keeping(self, error: StorageError) -> None:
        if self._must_keep:
            raise error
        self._keeping = False
        warnings.warn(f"not caching: {error}", KvgraftWarning, stacklevel=1)
