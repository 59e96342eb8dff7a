"""Upload sessions. A chunk becomes live only after the registry has read it back and hashed it."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from kvgraft.base import limits, parallel
from kvgraft.base.digest import Digest
from kvgraft.errors import Conflict, IntegrityError, InvalidInput
from kvgraft.formats import codec, encryption, manifest
from kvgraft.formats.keys import KeyId
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import chunks, key_versions, sessions, totals
from kvgraft_registry.catalog.callers import signers
from kvgraft_registry.catalog.schema import State
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.handlers.chunks import checked, data_keys

_LAPSED = "its upload session has lapsed"
_MOST_ADDED = codec.HEADER_BYTES + encryption.OVERHEAD


def offer(call: Call, request: pb.OfferChunksRequest) -> pb.OfferChunksResponse:
    namespace, session = request.namespace, sessions.session_id(request.namespace, request.session)
    limits.require_at_most(limits.BATCH, len(request.chunks), "chunks in one call")
    sizes = {Digest(chunk.digest): chunk.size for chunk in request.chunks}
    limits.require_at_most(limits.CHUNK_BYTES, max(sizes.values(), default=0), "bytes in a chunk")
    stored_sizes = {chunk.digest: chunk.stored_size for chunk in request.chunks}
    for digest, size in sizes.items():
        limits.require_at_most(_MOST_ADDED + size, stored_sizes[digest], "bytes in an upload")
    if 0 in sizes.values():
        raise InvalidInput("a chunk cannot be empty")
    if sizes:  # A session is still renewed while the store is away.
        call.store.prove()
    with call.database.write() as db:
        if request.signer:
            signers.require(db, namespace, KeyId(request.signer))
        keys = data_keys(call, db, namespace)
        version = max(keys, default=0)
        sessions.renew(db, namespace, session, call.settings.lease_seconds)
        held = chunks.live(db, namespace, sizes, lock=True)
        missing = [digest for digest in sizes if digest not in held]
        tickets = (
            {}
            if request.lease_only
            else sessions.issue_tickets(db, namespace, session, {d: sizes[d] for d in missing}, version)
        )
        sessions.lease(db, session, [*(row.key for row in held.values()), *tickets.values()])
    call.events.deduplicated(sum(row.size for row in held.values()))
    reply = pb.OfferChunksResponse(lease_seconds=call.settings.lease_seconds, formats=manifest.FORMATS)
    if version and tickets:
        reply.key_version, reply.key = version, keys[version]
    key_versions_used = {chunk.digest: chunk.key_version for chunk in request.chunks}
    for digest in missing:
        upload = reply.uploads.add(digest=digest, ticket=tickets.get(digest, ""), direct=call.store.direct)
        # A client that does not encrypt gets no URL. It is left with WriteChunk, which refuses plain bytes.
        if upload.ticket and upload.direct and stored_sizes[digest] and key_versions_used[digest] == version:
            upload.url, headers = call.store.write_url(upload.ticket, stored_sizes[digest])
            upload.headers.update(headers)
    return reply


def write(
    call: Call, first: pb.WriteChunkRequest, rest: Iterator[pb.WriteChunkRequest]
) -> pb.WriteChunkResponse:
    with call.database.read() as db:
        rows = sessions.held_by(db, sessions.session_id(first.namespace, first.session), [first.ticket])
    if not rows or rows[0].state != State.PENDING:
        raise Conflict(f"a chunk cannot be written: {_LAPSED}")
    pieces, size = [], 0
    for message in itertools.chain([first], rest):
        pieces.append(message.data)
        size += len(pieces[-1])
        limits.require_at_most(_MOST_ADDED + rows[0].size, size, "bytes in an upload")
    data, version = b"".join(pieces), key_versions.of_object(first.ticket)
    if version and not data.startswith(encryption.prefix_for(version)):
        raise InvalidInput(f"the namespace {first.namespace} takes only encrypted chunks")
    with call.store.proven() as store:
        store.put(first.ticket, data)
    return pb.WriteChunkResponse()


def confirm(call: Call, request: pb.ConfirmChunksRequest) -> pb.ConfirmChunksResponse:
    namespace, session = request.namespace, sessions.session_id(request.namespace, request.session)
    limits.require_at_most(limits.BATCH, len(request.tickets), "chunks in one call")
    tickets = list(request.tickets)
    with call.database.read() as db:
        rows = sessions.held_by(db, session, tickets)
    rejected = dict.fromkeys({*tickets} - {row.key for row in rows if row.state != State.DOOMED}, _LAPSED)
    pending = [row for row in rows if row.state == State.PENDING]

    def check(row: Any) -> int | None:
        try:
            return checked(call, row)[0]
        except IntegrityError as error:
            rejected[row.key] = str(error)
            call.events.damaged("upload")
            return None

    # The slow part, outside any transaction. A presigned upload may have gone to another store.
    with call.store.proven():
        stored_sizes = list(parallel.ordered(check, pending, min(parallel.cores(), parallel.CALL_THREADS)))
    with call.database.write() as db:
        sessions.renew(db, namespace, session, call.settings.lease_seconds)
        version = key_versions.current(db, namespace, hold=True)
        added: Counter[Digest] = Counter()
        for row, stored_size in zip(pending, stored_sizes, strict=True):
            if stored_size is None or key_versions.of_object(row.key) != version:
                rejected.setdefault(row.key, "the namespace has just got a new key")
                sessions.reject(db, row)
            elif (live := sessions.make_live(db, session, row, stored_size)) is None:
                rejected[row.key] = _LAPSED
            else:
                added[row.digest] += live
        totals.add_chunks(db, namespace, added)
    return pb.ConfirmChunksResponse(rejected=rejected)


def end_session(call: Call, request: pb.EndSessionRequest) -> pb.EndSessionResponse:
    with call.database.write() as db:
        sessions.close_session(db, request.namespace, request.session)
    return pb.EndSessionResponse()
