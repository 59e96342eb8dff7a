"""Live chunks: finding, reading, checking and quarantining them."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from kvgraft.base import limits, parallel
from kvgraft.base.digest import Bytes, Digest
from kvgraft.base.moves import Move
from kvgraft.errors import Conflict, IntegrityError, NotFound
from kvgraft.formats import codec, encryption
from kvgraft.formats.manifest import Chunk
from kvgraft.rpc.service import PIECE_BYTES
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.master_keys import KeyUnavailable
from kvgraft_registry.catalog import key_versions
from kvgraft_registry.catalog.chunks import doom, is_in_use, live, require_live, revive
from kvgraft_registry.catalog.database import Transaction
from kvgraft_registry.catalog.schema import State
from kvgraft_registry.handlers.call import Call

_log = logging.getLogger(__name__)

# Over all calls. Each chunk that is being checked takes up to twice its size.
_in_memory = threading.BoundedSemaphore(parallel.CALL_THREADS)


class CheckedObject(NamedTuple):
    """An object that has been read from the store, and matches its chunk's digest."""

    stored_size: int
    plain: Bytes
    """Its bytes as a namespace without encryption would store them."""


def data_keys(call: Call, db: Transaction, namespace: str) -> dict[int, bytes]:
    """Return a namespace's data keys by version. It has none unless it is encrypted."""
    return {key.version: key.secret for key in call.keyring.every(db, namespace)}


def checked(call: Call, row: Any, content: Sequence[Bytes] | None = None) -> CheckedObject:
    """Read and hash an object, or raise `IntegrityError`. It is decoded into `content`, if that is given."""
    chunk = Chunk(row.digest, row.size)
    key = None
    if version := key_versions.of_object(row.key):
        with call.database.read() as db:
            if row.state != State.DOOMED and not is_in_use(db, row.key):  # Its key may be gone as well.
                raise codec.damaged(chunk, "it has just been replaced")
            key = call.keyring.key(db, row.namespace, version)
    with _in_memory:
        data = call.store.get(row.key, codec.HEADER_BYTES + chunk.size + encryption.OVERHEAD + 1)
        if data is None:
            raise codec.damaged(chunk, "the store does not have it")
        stored = key.decrypt(chunk.digest, codec.as_bytes(data)) if key else codec.as_bytes(data)
        codec.verify(Move(codec.unpack(stored, chunk), content), chunk)
        return CheckedObject(len(data), stored)


def quarantine(call: Call, row: Any, error: IntegrityError) -> None:
    """Set a damaged object aside. No client is sent to it again, and the next deposit uploads it anew."""
    call.store.prove()  # Raises if it is the whole store that is wrong.
    with call.database.write() as db:
        was_live = doom(db, row)
    if was_live:
        call.events.damaged("store")
        _log.warning("quarantined in %s: %s", row.namespace, error)


def rescue(call: Call, row: Any) -> bool:
    """Put a quarantined object back if it is sound after all. Return False if it can be deleted.

    It may have been judged by an out-of-date copy of the store, or by a disk that has recovered since.
    """
    with call.database.read() as db:
        if key_versions.of_object(row.key) != key_versions.current(db, row.namespace):
            return False
    try:
        stored_size = checked(call, row).stored_size
    except IntegrityError:
        return False
    except KeyUnavailable:  # It is left for a process that can read it.
        return True
    with call.database.write() as db:
        if key_versions.of_object(row.key) == key_versions.current(db, row.namespace, hold=True):
            revive(db, row, stored_size)
    return True


def _require_sound(call: Call, row: Any, content: Sequence[Bytes] | None = None) -> Any:
    """Check a chunk's object, and return its row. Damage is quarantined, and raised.

    If another object has replaced it meanwhile, that one is checked and returned instead.
    """
    while True:
        try:
            checked(call, row, content)
        except IntegrityError as error:
            quarantine(call, row, error)
            row = _live_row(call, row.namespace, row.digest)
            if not row:
                raise
        else:
            return row


def content(call: Call, namespace: str, chunks: Sequence[Chunk]) -> bytes:
    """Read, check and join some live chunks."""
    with call.database.read() as db:
        rows = live(db, namespace, (chunk.digest for chunk in chunks))
    require_live(rows, chunks)
    pieces = []
    for chunk in chunks:
        piece = codec.as_bytes(bytearray(chunk.size))
        pieces.append(piece)
        try:
            _require_sound(call, rows[chunk.digest], [piece])
        except IntegrityError as error:
            raise Conflict(f"{error}; deposit or publish it again") from None
    return b"".join(piece.data for piece in pieces)


def _still_stored(call: Call, rows: dict[Digest, Any]) -> dict[Digest, Any]:
    """Ask the store for each object's size, check those whose size is wrong, and leave out the damaged."""
    keys = [row.key for row in rows.values()]
    sizes = list(parallel.ordered(call.store.size, keys, parallel.CALL_THREADS))
    found = {}
    for row, size in zip(rows.values(), sizes, strict=True):
        with suppress(IntegrityError):
            found[row.digest] = row if size == row.stored_size else _require_sound(call, row)
    return found


def locate(call: Call, request: pb.LocateChunksRequest) -> pb.LocateChunksResponse:
    limits.require_at_most(limits.BATCH, len(request.digests), "chunks in one call")
    with call.database.read() as db:
        keys = data_keys(call, db, request.namespace)
        rows = live(db, request.namespace, request.digests)
    if request.check:
        rows = _still_stored(call, rows)
    urls = {str(digest): call.store.read_url(row.key, local=call.local) for digest, row in rows.items()}
    return pb.LocateChunksResponse(urls=urls, keys=keys)


def _live_row(call: Call, namespace: str, digest: str) -> Any:
    with call.database.read() as db:
        return live(db, namespace, [digest]).get(Digest(digest))


def read(call: Call, request: pb.ReadChunkRequest) -> Iterator[pb.ReadChunkResponse]:
    row = _live_row(call, request.namespace, request.digest)
    stored = call.store.get(row.key, encryption.MAX_STORED_BYTES + 1) if row else None
    if stored is None:
        raise NotFound(f"there is no chunk {request.digest:.19} in {request.namespace}")
    return (
        pb.ReadChunkResponse(data=stored[at : at + PIECE_BYTES]) for at in range(0, len(stored), PIECE_BYTES)
    )


def report_damage(call: Call, request: pb.ReportDamageRequest) -> pb.ReportDamageResponse:
    row = _live_row(call, request.namespace, request.digest)
    if not row:
        return pb.ReportDamageResponse(quarantined=True)
    try:
        _require_sound(call, row)
    except IntegrityError:
        return pb.ReportDamageResponse(quarantined=True)
    return pb.ReportDamageResponse(quarantined=False)
