"""Live chunks: finding, reading, checking and quarantining them."""

import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from kvgraft.base import limits, parallel
from kvgraft.base.digest import Bytes, Digest
from kvgraft.base.moves import Move
from kvgraft.errors import Conflict, IntegrityError, NotFound
from kvgraft.formats import codec
from kvgraft.formats.manifest import Chunk
from kvgraft.rpc.service import PIECE_BYTES
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.chunks import doom, live, require_live
from kvgraft_registry.handlers import ownership
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.stores import Store

_log = logging.getLogger(__name__)

# Over all calls. Each chunk that is being checked takes up to twice its size.
_in_memory = threading.BoundedSemaphore(parallel.CALL_THREADS)


def verified(store: Store, row: Any, content: Sequence[Bytes] | None = None) -> int:
    """An object's stored size, or an IntegrityError. It is decoded into `content`, if that is wanted."""
    chunk = Chunk(row.digest, row.size)
    with _in_memory:
        stored = store.get(row.key, codec.HEADER_BYTES + chunk.size + 1)
        if stored is None:
            raise codec.damaged(chunk, "the store does not have it")
        codec.verify(Move(codec.unpack(codec.as_bytes(stored), chunk), content), chunk)
        return len(stored)


def quarantine(call: Call, row: Any, error: IntegrityError) -> None:
    """No client is sent to the object again, and the next deposit finds the chunk missing."""
    ownership.update(call.database, call.store)  # Raises if it is the whole store that is wrong.
    with call.database.write() as db:
        doom(db, row)
    call.events.damaged("store")
    _log.warning("quarantined in %s: %s", row.namespace, error)


def _is_sound(call: Call, row: Any) -> bool:
    """If it is not, it is quarantined."""
    try:
        verified(call.store, row)
    except IntegrityError as error:
        quarantine(call, row, error)
        return False
    return True


def content(call: Call, namespace: str, chunks: Sequence[Chunk]) -> bytes:
    with call.database.read() as db:
        rows = live(db, namespace, (chunk.digest for chunk in chunks))
    require_live(rows, chunks)
    pieces = []
    for chunk in chunks:
        try:
            pieces.append(codec.as_bytes(bytearray(chunk.size)))
            verified(call.store, rows[chunk.digest], pieces[-1:])
        except IntegrityError as error:
            quarantine(call, rows[chunk.digest], error)
            raise Conflict(f"{error}; deposit or publish it again") from None
    return b"".join(piece.data for piece in pieces)


def locate(call: Call, request: pb.LocateChunksRequest) -> pb.LocateChunksResponse:
    limits.require_at_most(limits.BATCH, len(request.digests), "chunks in one call")
    with call.database.read() as db:
        rows = live(db, request.namespace, request.digests)
    if request.check:
        sizes = list(
            parallel.ordered(call.store.size, [row.key for row in rows.values()], parallel.CALL_THREADS)
        )
        for row, size in zip(list(rows.values()), sizes, strict=True):
            if size != row.stored_size and not _is_sound(call, row):
                del rows[row.digest]
    urls = {str(digest): call.store.read_url(row.key, local=call.local) for digest, row in rows.items()}
    return pb.LocateChunksResponse(urls=urls)


def _one(call: Call, namespace: str, digest: str) -> Any:
    with call.database.read() as db:
        return live(db, namespace, [digest]).get(Digest(digest))


def read(call: Call, request: pb.ReadChunkRequest) -> Iterator[pb.ReadChunkResponse]:
    row = _one(call, request.namespace, request.digest)
    stored = row and call.store.get(row.key, codec.MAX_STORED_BYTES + 1)
    if stored is None:
        raise NotFound(f"there is no chunk {request.digest:.19} in {request.namespace}")
    return (
        pb.ReadChunkResponse(data=stored[at : at + PIECE_BYTES]) for at in range(0, len(stored), PIECE_BYTES)
    )


def report_damage(call: Call, request: pb.ReportDamageRequest) -> pb.ReportDamageResponse:
    row = _one(call, request.namespace, request.digest)
    return pb.ReportDamageResponse(quarantined=row is None or not _is_sound(call, row))
