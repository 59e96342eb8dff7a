"""Listing who pulled or grafted what."""

from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.usage import reads
from kvgraft_registry.handlers.call import Call


def list_page(call: Call, request: pb.ListReadsRequest) -> pb.ListReadsResponse:
    call.reads.flush()
    with call.database.read() as db:
        rows, more = reads.page(db, request, call.settings.reads_seconds)
    found = (
        pb.Read(artifact=row.artifact, actor=row.actor, purpose=row.purpose, time=row.time) for row in rows
    )
    return pb.ListReadsResponse(reads=found, next_page_token=more)
