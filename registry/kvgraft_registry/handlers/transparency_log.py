"""Checkpoints, entries and proofs of the Merkle log."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats import checkpoint, log_format, merkle
from kvgraft.formats.keys import SigningKey
from kvgraft.rpc.calls import Right
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog import transparency_log
from kvgraft_registry.catalog.database import Transaction, identity, now
from kvgraft_registry.handlers.call import LARGEST_NUMBER, Call

_PAGE_BYTES = 8 * limits.MIB


def get_checkpoint(call: Call, request: pb.GetCheckpointRequest) -> pb.GetCheckpointResponse:
    with call.database.read() as db:
        return checkpoint_in(db, request)


def checkpoint_in(db: Transaction, request: pb.GetCheckpointRequest) -> pb.GetCheckpointResponse:
    row = identity(db)
    spans = [(0, row.log_size), *merkle.consistency_spans(request.known_size, row.log_size)]
    root, *proof = transparency_log.hashes(db, spans)
    key = SigningKey.from_seed(row.log_key)
    note = checkpoint.sign(key, transparency_log.origin(db), row.log_size, root)
    return pb.GetCheckpointResponse(checkpoint=note, log_key=key.id, consistency=proof, now=now(db))


def _message(row: Any) -> pb.LogEntry:
    return pb.LogEntry(index=row.number, leaf=row.leaf, body=row.body)


def _page(rows: Iterable[Any]) -> Iterator[pb.LogEntry]:
    """Yield entries until they fill a page."""
    size = 0
    for row in rows:
        yield _message(row)
        size += len(row.body or b"")
        if size > _PAGE_BYTES:
            break


def read(call: Call, request: pb.ReadLogRequest) -> pb.ReadLogResponse:
    limits.require_at_most(LARGEST_NUMBER, max(request.start, request.end), "a log index")
    scopes = [request.namespace, log_format.PUBLIC]
    if call.caller.can(Right.ADMIN, EVERY):
        scopes.append(EVERY)  # The events of tokens are filed there.
    with call.database.read() as db:
        return entries_in(db, request, scopes)


def entries_in(db: Transaction, request: pb.ReadLogRequest, scopes: Sequence[str]) -> pb.ReadLogResponse:
    rows = transparency_log.page(db, request.start, request.end, scopes, request.notices_only)
    return pb.ReadLogResponse(entries=_page(rows))


def read_notices(call: Call, request: pb.ReadNoticesRequest) -> pb.ReadNoticesResponse:
    limits.require_at_most(LARGEST_NUMBER, max(request.start, request.size), "a log index")
    with call.database.read() as db:
        return notices_in(db, request)


def notices_in(db: Transaction, request: pb.ReadNoticesRequest) -> pb.ReadNoticesResponse:
    index = transparency_log.last_with_chain(db, request.size) or 0
    rows = transparency_log.notices(db, request.start, index, [request.namespace, log_format.PUBLIC])
    return pb.ReadNoticesResponse(index=index, edge=transparency_log.edge(db, index), entries=_page(rows))


def prove(call: Call, request: pb.ProveInclusionRequest) -> pb.ProveInclusionResponse:
    limits.require_at_most(limits.BATCH, len(request.attestations), "attestations in one call")
    reply = pb.ProveInclusionResponse()
    with call.database.read() as db:
        if request.size > identity(db).log_size:
            raise InvalidInput(f"the log does not have {request.size} entries")
        for digest in request.attestations:
            row = transparency_log.first_record(db, request.namespace, Digest(digest))
            if row and row.number < request.size:
                hashes = transparency_log.hashes(db, merkle.inclusion_spans(row.number, request.size))
                reply.proofs.add(entry=_message(row), hashes=hashes)
    return reply
