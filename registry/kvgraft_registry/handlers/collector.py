"""Collection, while others read and write: doom a chunk, delete its object, and then drop its row.

Each step can be cut short and run again. A commit or an offer locks the chunks that it relies on, and a
chunk is doomed only under that lock, after another look at its references.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from kvgraft.base import limits
from kvgraft.errors import Conflict, InvalidInput
from kvgraft.formats.reference import check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY, Right
from kvgraft_registry.catalog import artifacts, garbage, learning, reads, wanted
from kvgraft_registry.catalog.database import Transaction, now
from kvgraft_registry.catalog.sessions import CHUNK_PREFIX, TICKET, own_prefix
from kvgraft_registry.handlers import ownership
from kvgraft_registry.handlers.call import Call


def _free_chunks(call: Call) -> Iterator[Any]:
    with call.database.write() as db:
        garbage.expire_sessions(db)
        reads.expire(db, call.settings.reads_seconds)
        if learning.exists(db):
            wanted.expire(db)
    for candidates in garbage.candidates(call.database, call.caller):
        doomed = garbage.doom(call.database, [row.key for row in candidates])
        keys = [row.key for row in doomed]
        call.store.delete(keys)
        with call.database.write() as db:
            garbage.drop_rows(db, keys)
        yield from doomed


def _retain(call: Call, request: pb.CollectRequest) -> list[Any]:
    with call.database.read() as db:
        every = garbage.namespaces(db)
    leaving = []
    for namespace in every if request.namespace == EVERY else [request.namespace]:
        # Chosen and removed in one turn, so that nothing is tagged in between.
        with call.database.read() if request.dry_run else call.change() as db:
            rows = garbage.expired(db, namespace, request.keep_last, request.unused_seconds)
            for row in [] if request.dry_run else rows:
                artifacts.remove(db, call.caller.label, row)
        leaving += rows
    return leaving


def _forget_learned(call: Call, dry_run: bool) -> list[Any]:
    def unused(db: Transaction) -> list[Any]:
        return [row for row in learning.unused(db) if call.caller.can(Right.ADMIN, row.namespace)]

    with call.database.read() as db:
        rows = unused(db)
    if rows and not dry_run:
        with call.change() as db:
            for row in (rows := unused(db)):
                artifacts.remove(db, call.caller.label, row)
    return rows


def _sweep(call: Call, request: pb.CollectRequest, reply: pb.CollectResponse) -> None:
    with call.database.read() as db:
        prefix = CHUNK_PREFIX if request.adopt_store else own_prefix(db)
    listing = (found for found in call.store.list(prefix) if TICKET.fullmatch(found.key))
    while listed := list(itertools.islice(listing, garbage.BATCH)):
        # An object's row is written before the object, so one that is listed without a row never gets one.
        with call.database.read() as db:
            known = garbage.known_keys(db, [found.key for found in listed])
            cutoff = now(db) - request.grace_seconds
        orphans = [found for found in listed if found.key not in known and found.modified_at <= cutoff]
        if not request.dry_run:
            call.store.delete([found.key for found in orphans])
        reply.orphans += len(orphans)
        reply.orphan_bytes += sum(found.size for found in orphans)


def collect(call: Call, request: pb.CollectRequest) -> pb.CollectResponse:
    namespace = (
        request.namespace if request.namespace == EVERY else check_name(request.namespace, "namespace")
    )
    call.caller.require(Right.ADMIN, EVERY if request.sweep else namespace)
    if not (0 <= request.unused_seconds < math.inf and 0 <= request.grace_seconds < math.inf):
        raise InvalidInput("a time cannot be negative")
    if request.adopt_store and not request.sweep:
        raise InvalidInput("--adopt-store goes with --sweep")
    problem = None if request.adopt_store else ownership.update(call.database, call.store)
    if request.sweep and problem:
        raise Conflict(f"{problem}, so a sweep could remove live chunks; if it is right, pass --adopt-store")

    leaving = _retain(call, request) if request.keep_last or request.unused_seconds else []
    leaving = list({row.id: row for row in leaving + _forget_learned(call, request.dry_run)}.values())
    references = [f"{row.namespace}/{row.digest}" for row in leaving[: limits.BATCH]]
    reply = pb.CollectResponse(artifacts=len(leaving), references=references)
    would_go = garbage.would_go(call.database, call.caller, [row.id for row in leaving])
    for row in would_go if request.dry_run else _free_chunks(call):
        reply.chunks += 1
        reply.chunk_bytes += row.stored_size
    if request.sweep:
        _sweep(call, request, reply)
        if request.adopt_store and not request.dry_run:
            ownership.claim(call.database, call.store)
    if not request.dry_run:
        call.events.collected(reply)
    return reply
