"""Moving chunks into a registry, and committing them as an artifact."""

import secrets
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from kvgraft.base import backoff, limits, parallel
from kvgraft.base.digest import Bytes
from kvgraft.errors import Conflict, IntegrityError, KvgraftError, KvgraftWarning
from kvgraft.formats import codec, manifest
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.manifest import Chunk
from kvgraft.formats.sealing import DataKey, version_of
from kvgraft.rpc.service import Service
from kvgraft.transfer import bucket
from kvgraft.transfer.source import Progress
from kvgraft.v1 import registry_pb2 as pb

_BATCH_BYTES = 128 * limits.MIB
_ATTEMPTS = 3


def _batches(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Runs that are short enough to confirm in one call, and to lose little to a kill."""
    batch: list[Chunk] = []
    size = 0
    for chunk in dict.fromkeys(chunks):
        batch.append(chunk)
        size += chunk.size
        if len(batch) == limits.BATCH or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def as_asked(offered: pb.OfferChunksResponse, namespace: str, chunk: Chunk, stored: Bytes) -> Bytes:
    """Sealed, if the namespace is encrypted."""
    key = DataKey(namespace, offered.key_version, offered.key)
    return key.seal(chunk.digest, stored) if key.version else stored


class Upload:
    """A session with the registry. While it is open, a collection spares the chunks that it offered."""

    def __init__(self, service: Service, namespace: str, signer: str = "") -> None:
        self._service = service
        self._signer = signer
        self.namespace = namespace
        self._session = secrets.token_hex(16)
        self._ended = threading.Event()
        self._committed = False

    def __enter__(self) -> Self:
        # The first call also finds a missing right, signer or registry before any work is done.
        reply = self._offer([])
        self.formats: Sequence[int] = tuple(reply.formats) or (manifest.FORMAT,)
        """The manifest formats that the registry takes."""
        self._renewer = threading.Thread(target=self._renew, args=(reply.lease_seconds / 3,), daemon=True)
        self._renewer.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._stop_renewing()
        if not self._committed:
            with suppress(KvgraftError):  # The session expires by itself.
                request = pb.EndSessionRequest(namespace=self.namespace, session=self._session)
                self._service.call(request, pb.EndSessionResponse, fail_fast=True)

    def _renew(self, interval: float) -> None:
        while not self._ended.wait(max(interval, 0.05)):
            with suppress(KvgraftError):  # The commit checks every chunk again.
                self._offer([])

    def _stop_renewing(self) -> None:
        self._ended.set()
        self._renewer.join()

    def _offer(
        self, chunks: Sequence[Chunk], *, lease_only: bool = False, stored_size: int = 0, key_version: int = 0
    ) -> pb.OfferChunksResponse:
        request = pb.OfferChunksRequest(
            namespace=self.namespace,
            session=self._session,
            chunks=[
                pb.Chunk(
                    digest=chunk.digest, size=chunk.size, stored_size=stored_size, key_version=key_version
                )
                for chunk in chunks
            ],
            lease_only=lease_only,
            can_encrypt=True,
            signer="" if chunks else self._signer,
        )
        return self._service.call(request, pb.OfferChunksResponse)

    def lease(self, chunks: Sequence[Chunk]) -> set[str]:
        """Keep the chunks that the registry has, and return the digests of those that it lacks."""
        return {u.digest for batch in _batches(chunks) for u in self._offer(batch, lease_only=True).uploads}

    def check_presence(self, chunks: Sequence[Chunk]) -> None:
        """Have the registry ask its store, so that it counts the chunks that are gone as missing."""
        for batch in _batches(chunks):
            request = pb.LocateChunksRequest(
                namespace=self.namespace, digests=[c.digest for c in batch], check=True, can_encrypt=True
            )
            self._service.call(request, pb.LocateChunksResponse)

    def recheck(self, chunks: Sequence[Chunk]) -> None:
        """Have the registry hash its copies, so that it counts the damaged ones as missing."""

        def report(chunk: Chunk) -> None:
            request = pb.ReportDamageRequest(namespace=self.namespace, digest=chunk.digest)
            self._service.call(request, pb.ReportDamageResponse)

        list(parallel.ordered(report, chunks, min(parallel.cores(), parallel.CALL_THREADS)))

    def send(
        self, chunks: Sequence[Chunk], load: Callable[[Chunk], Bytes], progress: Progress | None = None
    ) -> None:
        """Upload the chunks that the registry lacks. `load` gives a chunk as it is stored."""
        done, total = 0, sum(chunk.size for chunk in chunks)
        for batch in _batches(chunks):
            self._send_batch(batch, load)
            done += sum(chunk.size for chunk in batch)
            if progress:
                progress(done, total)

    def send_content(self, pieces: Sequence[Bytes], width: int) -> tuple[Chunk, ...]:
        """Split content into chunks, and upload those that the registry lacks."""
        groups = list(codec.split(pieces))
        chunks = tuple(codec.names(groups))
        self.send_named({chunk: (group, width) for chunk, group in zip(chunks, groups, strict=True)})
        return chunks

    def send_named(self, contents: Mapping[Chunk, tuple[Sequence[Bytes], int]]) -> None:
        """The same for chunks that have their names, each with its pieces and item width."""
        self.send(list(contents), lambda chunk: codec.as_bytes(codec.encode(*contents[chunk])))

    def _send_batch(self, batch: Sequence[Chunk], load: Callable[[Chunk], Bytes]) -> None:
        wanted: dict[str, Chunk] = {chunk.digest: chunk for chunk in batch}

        def put(reply: pb.OfferChunksResponse, upload: pb.Upload) -> None:
            chunk = wanted[upload.digest]
            self._put(upload, chunk, as_asked(reply, self.namespace, chunk, load(chunk)))

        for _ in range(_ATTEMPTS):
            reply = self._offer(batch)
            if not (uploads := reply.uploads):
                return
            list(parallel.ordered(partial(put, reply), uploads, parallel.transfers(self._service.local)))
            request = pb.ConfirmChunksRequest(
                namespace=self.namespace, session=self._session, tickets=[u.ticket for u in uploads]
            )
            rejected = self._service.call(request, pb.ConfirmChunksResponse).rejected
            if not rejected:
                return
            batch = [wanted[upload.digest] for upload in uploads if upload.ticket in rejected]
        reason = next(iter(rejected.values()))
        kind = IntegrityError if "damaged" in reason else Conflict
        raise kind(f"the registry keeps rejecting an upload: {reason}")

    def _put(self, upload: pb.Upload, chunk: Chunk, stored: Bytes) -> None:
        """Straight to the bucket if possible. Whether it arrived is for the confirmation to say."""
        refusals = bucket.Refusals()
        for _ in backoff.attempts(bucket.ATTEMPTS if upload.direct else 0):
            # Asked for now, since a URL soon expires and is signed for one length.
            signed = self._offer([chunk], stored_size=len(stored), key_version=version_of(stored)).uploads
            if not signed or signed[0].ticket != upload.ticket:
                return
            if not bucket.is_usable(signed[0].url):
                break
            if bucket.put(signed[0].url, signed[0].headers, stored, refusals):
                return
        header = pb.WriteChunkRequest(namespace=self.namespace, session=self._session, ticket=upload.ticket)
        with suppress(Conflict):
            self._service.write_chunk(header, stored)

    def commit(
        self, artifact: Artifact, tag: bytes = b"", *, mirrored: bool = False
    ) -> pb.CommitArtifactResponse:
        # A renewal that arrived after the commit would open the session again.
        self._stop_renewing()
        request = pb.CommitArtifactRequest(
            namespace=self.namespace,
            session=self._session,
            artifact=artifact.message(),
            tag=tag,
            mirrored=mirrored,
        )
        reply = self._service.call(request, pb.CommitArtifactResponse)
        self._committed = True
        for reason in reply.dropped:
            warnings.warn(f"an attestation was left out: {reason}", KvgraftWarning, stacklevel=1)
        return reply
