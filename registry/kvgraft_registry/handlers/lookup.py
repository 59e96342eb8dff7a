"""Answering a lookup by prefix."""

import re

from kvgraft.base import limits
from kvgraft.errors import InvalidInput
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts
from kvgraft_registry.catalog.lookup import Search, explain_miss
from kvgraft_registry.handlers import reads
from kvgraft_registry.handlers.call import Call

_TOKEN = re.compile(r"([0-9]{1,9}):([0-9a-f]{64}):([0-9]{1,18})")


def lookup(call: Call, request: pb.LookupPrefixRequest) -> pb.LookupPrefixResponse:
    limits.require_at_most(limits.CHUNKS, len(request.step_keys), "step keys in a lookup")
    for keys in (request.depositors, request.replayers):
        limits.require_at_most(limits.TRUSTED_KEYS, len(keys), "trusted keys in a lookup")
    token = _TOKEN.fullmatch(request.page_token)
    if request.page_token and not (token and int(token[1]) <= len(request.step_keys)):
        raise InvalidInput("the page token is not one that this registry gave")
    reader = not request.accept_replayed  # A deposit that extends its own artifact is none.
    with call.database.read() as db:
        search = Search(db, request)
        depth, row = search.after(int(token[1]), token[2], int(token[3])) if token else search.longest()
        if row is None:
            reply = pb.LookupPrefixResponse() if token else explain_miss(db, request)
            if reader and not token:
                call.events.missed(reply)
            return reply
        artifact = artifacts.load(db, row.artifact, {*request.depositors, *request.replayers})
        record = artifacts.numbered(db, row.artifact)
    if reader:
        reads.record(call, record, "graft")
    if reader and not token:
        call.events.hit("prefix", artifact.manifest, depth)
    return pb.LookupPrefixResponse(
        artifact=artifact, matched_steps=depth, next_page_token=f"{depth}:{row.signer}:{row.artifact}"
    )
