"""The Merkle log. An entry is appended in the transaction of the change that it records."""

import secrets
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import checkpoint, log_format, merkle
from kvgraft.formats.keys import SigningKey
from kvgraft.formats.log_format import Body, Leaf
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY, Right
from kvgraft_registry.catalog.database import batches, now
from kvgraft_registry.catalog.schema import catalog, log_entries, log_nodes
from kvgraft_registry.handlers.call import Call

_PAGE = 5000
_PAGE_BYTES = 8 * limits.MIB
_LEVELS = 64


def _place(level: int, index: int) -> int:
    """A node's row: one number, so that many can be fetched through one index."""
    return index * _LEVELS + level


def _subtree_hashes(db: sa.Connection, spans: Sequence[merkle.Span]) -> list[list[bytes]]:
    """For each span, the hashes of its complete subtrees. Those are stored, so a proof costs O(log n)."""
    places = [[_place(*subtree) for subtree in merkle.subtrees(span)] for span in spans]
    wanted, nodes = sorted({place for each in places for place in each}), {}
    for batch in batches(wanted):
        nodes.update(
            {
                row.place: row.hash
                for row in db.execute(sa.select(log_nodes).where(log_nodes.c.place.in_(batch)))
            }
        )
    if len(nodes) != len(wanted):
        raise IntegrityError("part of the log's tree was removed from the database")
    return [[nodes[place] for place in each] for each in places]


def _hashes(db: sa.Connection, spans: Sequence[merkle.Span]) -> list[bytes]:
    return [merkle.fold(subtrees) for subtrees in _subtree_hashes(db, spans)]


def append(call: Call, db: sa.Connection, event: str, namespace: str, **facts: Any) -> int:
    """Returns the entry's index. The update locks the catalog's row, so replicas append in turn."""
    grow = sa.update(catalog).values(log_size=catalog.c.log_size + 1)
    index: int = db.execute(grow.returning(catalog.c.log_size)).scalar_one() - 1
    body = Body(secrets.token_hex(16), int(now(db)), namespace, call.caller.label, **facts)
    data = canonical.encode(body)
    leaf = canonical.encode(Leaf(log_format.FORMAT, event, log_format.scope(namespace), Digest.of(data)))
    made = merkle.append(_subtree_hashes(db, [(0, index)])[0], index, leaf)
    db.execute(
        sa.insert(log_nodes), [{"place": _place(n, index >> n), "hash": node} for n, node in enumerate(made)]
    )
    row = {"number": index, "event": event, "namespace": namespace, "attestation": body.attestation}
    db.execute(sa.insert(log_entries), row | {"leaf": leaf, "body": data})
    return index


def origin(db: sa.Connection) -> str:
    return f"kvgraft/{db.execute(sa.select(catalog.c.id)).scalar_one()}"


def get_checkpoint(call: Call, request: pb.GetCheckpointRequest) -> pb.GetCheckpointResponse:
    with call.database.read() as db:
        row, name = db.execute(sa.select(catalog)).one(), origin(db)
        root, *proof = _hashes(
            db, [(0, row.log_size), *merkle.consistency_spans(request.known_size, row.log_size)]
        )
    key = SigningKey.from_seed(row.log_key)
    note = checkpoint.sign(key, name, row.log_size, root)
    return pb.GetCheckpointResponse(checkpoint=note, log_key=key.id, consistency=proof)


def _message(row: Any, *, body: bool = True) -> pb.LogEntry:
    return pb.LogEntry(index=row.number, leaf=row.leaf, body=row.body if body else b"")


def read(call: Call, request: pb.ReadLogRequest) -> pb.ReadLogResponse:
    limits.require_at_most(1 << 62, max(request.start, request.end), "a log index")
    # Token events are filed under "*", for those who administer everything.
    scopes = [request.namespace, log_format.PUBLIC, *[EVERY] * call.caller.can(Right.ADMIN, EVERY)]
    shown: sa.ColumnElement[bool] = log_entries.c.namespace.in_(scopes)
    if request.notices_only:
        shown &= log_entries.c.event.in_(log_format.NOTICES)
    query = sa.select(
        log_entries.c.number, log_entries.c.leaf, sa.case((shown, log_entries.c.body)).label("body")
    )
    within = log_entries.c.number.between(request.start, min(request.end, request.start + _PAGE) - 1)
    reply, size = pb.ReadLogResponse(), 0
    with call.database.read() as db:
        for row in db.execute(query.where(within).order_by(log_entries.c.number)).all():
            reply.entries.append(_message(row, body=row.body is not None))
            size += len(row.body or b"")
            if size > _PAGE_BYTES:
                break
    return reply


def first_record(db: sa.Connection, namespace: str, attestation: Digest) -> Any:
    """The earliest entry for an attestation, or None."""
    query = sa.select(log_entries).where(
        log_entries.c.attestation == attestation, log_entries.c.namespace == namespace
    )
    return db.execute(query.order_by(log_entries.c.number).limit(1)).first()


def prove(call: Call, request: pb.ProveInclusionRequest) -> pb.ProveInclusionResponse:
    limits.require_at_most(limits.BATCH, len(request.attestations), "attestations in one call")
    reply = pb.ProveInclusionResponse()
    with call.database.read() as db:
        if request.size > db.execute(sa.select(catalog.c.log_size)).scalar_one():
            raise InvalidInput(f"the log does not have {request.size} entries")
        for digest in request.attestations:
            row = first_record(db, request.namespace, Digest(digest))
            if row and row.number < request.size:
                hashes = _hashes(db, merkle.inclusion_spans(row.number, request.size))
                reply.proofs.add(entry=_message(row), hashes=hashes)
    return reply
