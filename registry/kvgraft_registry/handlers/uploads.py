"""Upload sessions. A chunk becomes live only after the registry has read it back and hashed it."""

import itertools
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.base import limits, parallel
from kvgraft.base.digest import Digest
from kvgraft.errors import Conflict, IntegrityError, InvalidInput
from kvgraft.formats import codec, manifest
from kvgraft.formats.keys import KeyId
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.database import batches, now, upsert
from kvgraft_registry.catalog.schema import State, catalog, leases, objects, sessions
from kvgraft_registry.handlers import chunks, quotas, signers
from kvgraft_registry.handlers.call import Call

CHUNK_PREFIX = "chunks"

_SESSION = re.compile(r"[0-9a-f]{32}")
TICKET = re.compile(r"chunks/[0-9a-f]{12}/[0-9a-f]{2}/[0-9a-f]{32}")
_LAPSED = "its upload session has lapsed"


def _session_id(namespace: str, session: str) -> str:
    if not _SESSION.fullmatch(session):
        raise InvalidInput("an upload session is named by 32 hex digits")
    return f"{namespace}/{session}"


def own_prefix(db: sa.Connection) -> str:
    """Each catalog writes under its own, so that two that share a store by mistake cannot hurt each other."""
    return f"{CHUNK_PREFIX}/{db.execute(sa.select(catalog.c.id)).scalar_one()[:12]}"


def _new_key(prefix: str) -> str:
    # Random, so that a bucket's listing does not tell which prompts are stored.
    name = secrets.token_hex(16)
    return f"{prefix}/{name[:2]}/{name}"


def _renew(call: Call, db: sa.Connection, namespace: str, session: str) -> None:
    row = {"id": session, "namespace": namespace, "expires_at": now(db) + call.settings.lease_seconds}
    upsert(db, sessions, [row], "expires_at")


def offer(call: Call, request: pb.OfferChunksRequest) -> pb.OfferChunksResponse:
    namespace, session = request.namespace, _session_id(request.namespace, request.session)
    limits.require_at_most(limits.BATCH, len(request.chunks), "chunks in one call")
    sizes = {Digest(chunk.digest): chunk.size for chunk in request.chunks}
    limits.require_at_most(limits.CHUNK_BYTES, max(sizes.values(), default=0), "bytes in a chunk")
    stored_sizes = {chunk.digest: chunk.stored_size for chunk in request.chunks}
    for digest, size in sizes.items():
        limits.require_at_most(codec.HEADER_BYTES + size, stored_sizes[digest], "bytes in an upload")
    if 0 in sizes.values():
        raise InvalidInput("a chunk cannot be empty")
    with call.database.write() as db:
        if request.signer:
            signers.require(db, namespace, KeyId(request.signer))
        _renew(call, db, namespace, session)
        held = chunks.live(db, namespace, sizes, lock=True)
        missing = [digest for digest in sizes if digest not in held]
        tickets = (
            {} if request.lease_only else _tickets(db, namespace, session, {d: sizes[d] for d in missing})
        )
        keys = [*(row.key for row in held.values()), *tickets.values()]
        upsert(db, leases, [{"session": session, "key": key} for key in keys])
    call.events.deduplicated(sum(row.size for row in held.values()))
    reply = pb.OfferChunksResponse(lease_seconds=call.settings.lease_seconds, formats=manifest.FORMATS)
    for digest in missing:
        upload = reply.uploads.add(digest=digest, ticket=tickets.get(digest, ""), direct=call.store.direct)
        if upload.ticket and upload.direct and stored_sizes[digest]:
            upload.url, headers = call.store.write_url(upload.ticket, stored_sizes[digest])
            upload.headers.update(headers)
    return reply


def _tickets(db: sa.Connection, namespace: str, session: str, sizes: dict[Digest, int]) -> dict[Digest, str]:
    """An object key for each chunk. A session that offers a chunk again gets the same one."""
    ours = sa.exists().where(leases.c.key == objects.c.key, leases.c.session == session)
    query = sa.select(objects).where(
        objects.c.namespace == namespace, objects.c.state == State.PENDING.value, ours
    )
    rows = [
        row for batch in batches(list(sizes)) for row in db.execute(query.where(objects.c.digest.in_(batch)))
    ]
    tickets = {row.digest: row.key for row in rows if row.size == sizes[row.digest]}
    prefix = own_prefix(db) if sizes else ""
    new = {digest: _new_key(prefix) for digest in sizes if digest not in tickets}
    if new:
        quotas.require_room(db, namespace, sum(sizes[digest] for digest in new))
        pending = [{"key": k, "digest": d, "size": sizes[d], "stored_size": sizes[d]} for d, k in new.items()]
        db.execute(sa.insert(objects).values(namespace=namespace, state=State.PENDING.value), pending)
    return tickets | new


def _held(db: sa.Connection, session: str, tickets: Sequence[str]) -> list[Any]:
    """The rows of the tickets that this session holds, in digest order."""
    if not all(map(TICKET.fullmatch, tickets)):
        raise InvalidInput("a ticket is not one that OfferChunks gave")
    query = sa.select(objects).join(leases, leases.c.key == objects.c.key).where(leases.c.session == session)
    rows = [row for batch in batches(tickets) for row in db.execute(query.where(leases.c.key.in_(batch)))]
    return sorted(rows, key=lambda row: (row.digest, row.key))


def write(call: Call, first: pb.WriteChunkRequest, rest: Iterator[pb.WriteChunkRequest]) -> None:
    with call.database.read() as db:
        rows = _held(db, _session_id(first.namespace, first.session), [first.ticket])
    if not rows or rows[0].state != State.PENDING:
        raise Conflict(f"a chunk cannot be written: {_LAPSED}")
    pieces, size = [], 0
    for message in itertools.chain([first], rest):
        pieces.append(message.data)
        size += len(pieces[-1])
        limits.require_at_most(codec.HEADER_BYTES + rows[0].size, size, "bytes in an upload")
    call.store.put(first.ticket, b"".join(pieces))


def confirm(call: Call, request: pb.ConfirmChunksRequest) -> pb.ConfirmChunksResponse:
    namespace, session = request.namespace, _session_id(request.namespace, request.session)
    limits.require_at_most(limits.BATCH, len(request.tickets), "chunks in one call")
    tickets = list(request.tickets)
    with call.database.read() as db:
        rows = _held(db, session, tickets)
    rejected = dict.fromkeys({*tickets} - {row.key for row in rows if row.state != State.DOOMED}, _LAPSED)
    pending = [row for row in rows if row.state == State.PENDING]

    def check(row: Any) -> int | None:
        try:
            return chunks.verified(call.store, row)
        except IntegrityError as error:
            rejected[row.key] = str(error)
            call.events.damaged("upload")
            return None

    # The slow part, outside any transaction.
    stored_sizes = list(parallel.ordered(check, pending, min(parallel.cores(), parallel.CALL_THREADS)))
    with call.database.write() as db:
        _renew(call, db, namespace, session)
        for row, stored_size in zip(pending, stored_sizes, strict=True):
            if stored_size is None:
                _leave_pending(db, row, state=State.DOOMED.value)
            elif not _make_live(db, session, row, stored_size):
                rejected[row.key] = _LAPSED
    return pb.ConfirmChunksResponse(rejected=rejected)


def _leave_pending(db: sa.Connection, row: Any, **values: object) -> bool:
    still_pending = (objects.c.key == row.key) & (objects.c.state == State.PENDING.value)
    return db.execute(sa.update(objects).where(still_pending).values(**values)).rowcount == 1


def _make_live(db: sa.Connection, session: str, row: Any, stored_size: int) -> bool:
    """Make an upload live or, if another upload of the chunk got there first, lease that one."""
    try:
        with db.begin_nested():
            if _leave_pending(db, row, state=State.LIVE.value, stored_size=stored_size):
                return True
    except sa.exc.IntegrityError:
        _leave_pending(db, row, state=State.DOOMED.value)
    winner = chunks.live(db, row.namespace, [row.digest], lock=True).get(row.digest)
    if winner:
        upsert(db, leases, [{"session": session, "key": winner.key}])
    return winner is not None


def close_session(db: sa.Connection, namespace: str, session: str) -> None:
    db.execute(sa.delete(sessions).where(sessions.c.id == _session_id(namespace, session)))


def end_session(call: Call, request: pb.EndSessionRequest) -> pb.EndSessionResponse:
    with call.database.write() as db:
        close_session(db, request.namespace, request.session)
    return pb.EndSessionResponse()
