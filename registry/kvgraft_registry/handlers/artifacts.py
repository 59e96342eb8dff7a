"""Finding, listing and removing artifacts."""

import re
from contextlib import suppress

from kvgraft.base import canonical, limits
from kvgraft.errors import InvalidInput
from kvgraft.formats import manifest
from kvgraft.formats.reference import check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts
from kvgraft_registry.catalog.lookup import Search, explain_miss
from kvgraft_registry.handlers import reads
from kvgraft_registry.handlers.call import Call

_TOKEN = re.compile(r"([0-9]{1,9}):([0-9a-f]{64}):([0-9]{1,18})")


def get(call: Call, request: pb.GetArtifactRequest) -> pb.GetArtifactResponse:
    with call.database.read() as db:
        row = artifacts.require(db, request.namespace, request.digest)
        artifact = artifacts.load(db, row.id)
    found = None
    with suppress(InvalidInput):  # A damaged manifest is for the client to report.
        found = canonical.format_of(artifact.manifest, "the manifest")
    if found in manifest.FORMATS and found not in (request.formats or [manifest.FORMAT]):
        raise InvalidInput(
            f"{row.digest.short} has format {found}, which this client cannot read: upgrade kvgraft"
        )
    if request.purpose:
        reads.record(call, row, request.purpose)
    if request.purpose == "graft":
        call.events.hit("name", artifact.manifest)
    return pb.GetArtifactResponse(artifact=artifact)


def list_page(call: Call, request: pb.ListArtifactsRequest) -> pb.ListArtifactsResponse:
    with call.database.read() as db:
        return artifacts.list_page(db, request)


def delete(call: Call, request: pb.DeleteArtifactRequest) -> pb.DeleteArtifactResponse:
    with call.change() as db:
        row = artifacts.require(db, request.namespace, request.digest)
        artifacts.remove(db, call.caller.label, row)
    return pb.DeleteArtifactResponse(digest=row.digest)


def list_namespaces(call: Call, request: pb.ListNamespacesRequest) -> pb.ListNamespacesResponse:
    after = request.page_token and check_name(request.page_token, "page token")
    with call.database.read() as db:
        names = artifacts.namespaces(db, after, call.caller.grants)
    return pb.ListNamespacesResponse(
        namespaces=names, next_page_token=names[-1] if len(names) == limits.BATCH else ""
    )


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
