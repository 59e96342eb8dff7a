"""Who pulled or grafted what. Reads change nothing, so they are kept outside the tree, and expire."""

from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import paging
from kvgraft_registry.catalog.database import now
from kvgraft_registry.catalog.schema import artifacts, reads
from kvgraft_registry.handlers.call import Call

RESOLUTION = 600
"""One caller's repeated reads within this many seconds make one row, so that most reads write nothing."""


def record(call: Call, artifact: Any, purpose: str) -> None:
    if purpose not in ("pull", "graft"):
        raise InvalidInput('a purpose is "pull", "graft" or empty')
    row = {
        "namespace": artifact.namespace,
        "artifact": artifact.digest,
        "actor": call.caller.label,
        "purpose": purpose,
    }
    with call.database.read() as db:
        time, same = now(db), [reads.c[name] == value for name, value in row.items()]
        recent = db.execute(
            sa.select(reads.c.number).where(*same, reads.c.time > time - RESOLUTION).limit(1)
        ).first()
    if not recent or artifact.used_at < time - RESOLUTION:
        with suppress(KvgraftError), call.database.write() as db:  # A full disk must not stop reads.
            db.execute(sa.insert(reads), row | {"time": time})
            db.execute(sa.update(artifacts).where(artifacts.c.id == artifact.id).values(used_at=time))


def expire(call: Call, db: sa.Connection) -> None:
    db.execute(sa.delete(reads).where(reads.c.time < now(db) - call.settings.reads_seconds))


def list_page(call: Call, request: pb.ListReadsRequest) -> pb.ListReadsResponse:
    query = sa.select(reads).where(reads.c.namespace == request.namespace)
    if request.artifact:
        query = query.where(paging.starts_with(reads.c.artifact, request.artifact))
    if request.since > 0:
        query = query.where(reads.c.time >= request.since)
    if request.until > 0:
        query = query.where(reads.c.time < request.until)
    with call.database.read() as db:
        unexpired = reads.c.time >= now(db) - call.settings.reads_seconds
        rows, more = paging.page(db, query.where(unexpired), reads.c.number, request)
    found = (
        pb.Read(artifact=row.artifact, actor=row.actor, purpose=row.purpose, time=row.time) for row in rows
    )
    return pb.ListReadsResponse(reads=found, next_page_token=more)
