"""Collection, while others read and write: doom a chunk, delete its object, and then drop its row.

Each step can be cut short and run again. A commit or an offer locks the chunks that it relies on, and a
chunk is doomed only under that lock, after another look at its references.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.errors import Conflict, InvalidInput
from kvgraft.formats.reference import check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY, Right
from kvgraft_registry.catalog import schema
from kvgraft_registry.catalog.database import batches, now
from kvgraft_registry.catalog.schema import State, artifact_chunks, leases, objects, sessions
from kvgraft_registry.handlers import artifacts, ownership, reads, retention
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.handlers.uploads import CHUNK_PREFIX, TICKET, own_prefix

_BATCH = 500

_REFERS = (artifact_chunks.c.namespace == objects.c.namespace) & (
    artifact_chunks.c.digest == objects.c.digest
)
_UNNEEDED = (objects.c.state != State.LIVE.value) | ~sa.exists().where(_REFERS)
_UNLEASED = ~sa.exists().where(leases.c.key == objects.c.key)


def _unleased_at(time: float) -> sa.ColumnElement[bool]:
    held = (
        (leases.c.key == objects.c.key) & (leases.c.session == sessions.c.id) & (sessions.c.expires_at > time)
    )
    return ~sa.exists().where(held)


def _administered(call: Call, column: sa.Column[str]) -> sa.ColumnElement[bool]:
    if call.caller.can(Right.ADMIN, EVERY):
        return sa.true()
    return column.in_([name for name, right in call.caller.grants.items() if right is Right.ADMIN])


def _garbage(call: Call, condition: sa.ColumnElement[bool]) -> Iterator[list[Any]]:
    query = sa.select(objects).where(condition, _administered(call, objects.c.namespace))
    after = ""
    while True:
        with call.database.read() as db:
            rows = db.execute(query.where(objects.c.key > after).order_by(objects.c.key).limit(_BATCH)).all()
        if not rows:
            return
        yield list(rows)
        after = rows[-1].key


def _doom(call: Call, keys: Collection[str]) -> list[Any]:
    with call.database.write() as db:
        # Whatever is locked is in use. The second statement sees all that was committed before the lock.
        free = sa.select(objects.c.key).where(objects.c.key.in_(keys)).with_for_update(skip_locked=True)
        locked = db.execute(free).scalars().all()
        doom = sa.update(objects).where(objects.c.key.in_(locked), _UNNEEDED, _UNLEASED)
        return list(db.execute(doom.values(state=State.DOOMED.value).returning(objects)))


def _free_chunks(call: Call) -> Iterator[Any]:
    with call.database.write() as db:
        db.execute(sa.delete(sessions).where(sessions.c.expires_at <= now(db)))
        reads.expire(call, db)
    for candidates in _garbage(call, _UNNEEDED & _UNLEASED):
        doomed = _doom(call, [row.key for row in candidates])
        keys = [row.key for row in doomed]
        call.store.delete(keys)
        with call.database.write() as db:
            db.execute(sa.delete(objects).where(objects.c.key.in_(keys)))
        yield from doomed


def _chunks_that_would_go(call: Call, leaving: list[int]) -> Iterator[Any]:
    with call.database.read() as db:
        unleased = _unleased_at(now(db))
    yield from itertools.chain.from_iterable(_garbage(call, _UNNEEDED & unleased))
    references = (
        sa.select(sa.func.count()).where(_REFERS).correlate(objects).scalar_subquery().label("references")
    )
    ours = artifact_chunks.alias()
    query = sa.select(objects, references).join(
        ours, (ours.c.namespace == objects.c.namespace) & (ours.c.digest == objects.c.digest)
    )
    lost: dict[str, int] = defaultdict(int)
    with call.database.read() as db:
        for batch in batches(leaving):
            for row in db.execute(
                query.where(ours.c.artifact.in_(batch), objects.c.state == State.LIVE.value, unleased)
            ):
                lost[row.key] += 1
                if lost[row.key] == row.references:
                    yield row


def _retain(call: Call, request: pb.CollectRequest) -> list[Any]:
    with call.database.read() as db:
        every = db.execute(sa.select(schema.artifacts.c.namespace).distinct()).scalars().all()
    leaving = []
    for namespace in every if request.namespace == EVERY else [request.namespace]:
        # Chosen and removed in one turn, so that nothing is tagged in between.
        with call.database.read() if request.dry_run else call.change() as db:
            rows = retention.expired(db, namespace, request.keep_last, request.unused_seconds)
            for row in [] if request.dry_run else rows:
                artifacts.remove(call, db, row)
        leaving += rows
    return leaving


def _sweep(call: Call, request: pb.CollectRequest, reply: pb.CollectResponse) -> None:
    with call.database.read() as db:
        prefix = CHUNK_PREFIX if request.adopt_store else own_prefix(db)
    listing = (found for found in call.store.list(prefix) if TICKET.fullmatch(found.key))
    while listed := list(itertools.islice(listing, _BATCH)):
        # An object's row is written before the object, so one that is listed without a row never gets one.
        with call.database.read() as db:
            query = sa.select(objects.c.key).where(objects.c.key.in_([found.key for found in listed]))
            known, cutoff = set(db.execute(query).scalars()), now(db) - request.grace_seconds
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
    references = [f"{row.namespace}/{row.digest}" for row in leaving[: limits.BATCH]]
    reply = pb.CollectResponse(artifacts=len(leaving), references=references)
    for row in (
        _chunks_that_would_go(call, [r.id for r in leaving]) if request.dry_run else _free_chunks(call)
    ):
        reply.chunks += 1
        reply.chunk_bytes += row.stored_size
    if request.sweep:
        _sweep(call, request, reply)
        if request.adopt_store and not request.dry_run:
            ownership.claim(call.database, call.store)
    if not request.dry_run:
        call.events.collected(reply)
    return reply
