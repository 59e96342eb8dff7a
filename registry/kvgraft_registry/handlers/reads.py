"""Recording and listing who pulled or grafted what."""

from contextlib import suppress
from typing import Any

from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import reads
from kvgraft_registry.catalog.database import now
from kvgraft_registry.handlers.call import Call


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
        due = reads.is_due(db, artifact, row, time := now(db))
    if due:
        with suppress(KvgraftError), call.database.write() as db:  # A full disk must not stop reads.
            reads.insert(db, artifact, row, time)


def list_page(call: Call, request: pb.ListReadsRequest) -> pb.ListReadsResponse:
    with call.database.read() as db:
        rows, more = reads.page(db, request, call.settings.reads_seconds)
    found = (
        pb.Read(artifact=row.artifact, actor=row.actor, purpose=row.purpose, time=row.time) for row in rows
    )
    return pb.ListReadsResponse(reads=found, next_page_token=more)
