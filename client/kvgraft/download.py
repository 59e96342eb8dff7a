"""Reading chunks from a registry."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from kvgraft import codec, files, limits
from kvgraft.digest import Bytes
from kvgraft.errors import IntegrityError, KvgraftError
from kvgraft.manifest import Chunk
from kvgraft.service import Service
from kvgraft.source import ChunkSource
from kvgraft.v1 import registry_pb2 as pb


class Download(ChunkSource):
    def __init__(self, service: Service, namespace: str) -> None:
        self._service = service
        self._namespace = namespace
        self._lock = threading.Lock()
        self._expected: dict[str, None] = {}
        self._urls: dict[str, str] = {}

    def expect(self, chunks: Sequence[Chunk]) -> None:
        with self._lock:
            self._expected.update((chunk.digest, None) for chunk in chunks)

    def _locate(self, chunk: Chunk) -> str:
        """Locate this chunk and, in the same call, the next ones expected."""
        with self._lock:
            if chunk.digest not in self._urls:
                self._expected.pop(chunk.digest, None)
                digests = [chunk.digest, *list(self._expected)[: limits.BATCH - 1]]
                request = pb.LocateChunksRequest(namespace=self._namespace, digests=digests)
                self._urls.update(self._service.call(request, pb.LocateChunksResponse).urls)
                for digest in digests:
                    self._expected.pop(digest, None)
            url = self._urls.pop(chunk.digest, None)
        if url is None:
            raise codec.damaged(chunk, "the registry has no sound copy; deposit it again to repair it")
        return url

    def fetch(self, chunk: Chunk, targets: Sequence[Bytes]) -> Bytes:
        url = self._locate(chunk)
        try:
            stored = self._read_file(Path(url), chunk)
            codec.decode_into(stored, chunk, targets)
        except IntegrityError as error:
            with suppress(KvgraftError):
                request = pb.ReportDamageRequest(namespace=self._namespace, digest=chunk.digest)
                self._service.call(request, pb.ReportDamageResponse)
            raise IntegrityError(f"{error}; deposit it again to repair it") from None
        return stored

    def _read_file(self, path: Path, chunk: Chunk) -> Bytes:
        with files.explained(f"read {path}"):
            try:
                return np.fromfile(path, np.uint8, min(path.stat().st_size, codec.MAX_STORED_BYTES + 1))
            except FileNotFoundError:
                raise codec.damaged(chunk, "its file is gone") from None
