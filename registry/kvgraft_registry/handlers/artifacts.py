"""Finding, listing and removing artifacts."""

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats.reference import check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts, key_versions
from kvgraft_registry.catalog.database import Transaction
from kvgraft_registry.catalog.removing import removed
from kvgraft_registry.catalog.usage import reads
from kvgraft_registry.handlers.call import Call


def get(call: Call, request: pb.GetArtifactRequest) -> pb.GetArtifactResponse:
    if request.purpose not in ("", "pull", "graft"):
        raise InvalidInput('a purpose is "pull", "graft" or empty')
    with call.database.read() as db:
        row = artifacts.require(db, request.namespace, request.digest)
        artifact = artifacts.load(db, row.id)
    if request.purpose:
        call.reads.add(row.namespace, row.digest, call.caller.label, request.purpose)
    if request.purpose == "graft":
        call.events.hit("name", row.digest, lambda: artifact.manifest)
    return pb.GetArtifactResponse(artifact=artifact)


def list_page(call: Call, request: pb.ListArtifactsRequest) -> pb.ListArtifactsResponse:
    with call.database.read() as db:
        return artifacts.list_page(db, request)


def check(call: Call, request: pb.CheckArtifactsRequest) -> pb.CheckArtifactsResponse:
    limits.require_at_most(limits.BATCH, len(request.digests), "artifacts in one call")
    with call.database.read() as db:
        stored = reads.stored(db, request.namespace, list(map(Digest, request.digests)))
        return pb.CheckArtifactsResponse(
            stored=stored, encrypted=bool(key_versions.current(db, request.namespace))
        )


def delete(call: Call, request: pb.DeleteArtifactRequest) -> pb.DeleteArtifactResponse:
    def remove(db: Transaction) -> pb.DeleteArtifactResponse:
        row = artifacts.require(db, request.namespace, request.digest)
        removed.remember(db, row)
        artifacts.remove(db, call.caller.label, row)
        return pb.DeleteArtifactResponse(digest=row.digest)

    return call.change_once(request, pb.DeleteArtifactResponse, remove)


def list_namespaces(call: Call, request: pb.ListNamespacesRequest) -> pb.ListNamespacesResponse:
    after = check_name(request.page_token, "page token") if request.page_token else ""
    with call.database.read() as db:
        names = artifacts.namespaces(db, after, call.caller.grants, with_stats=request.with_stats)
    return pb.ListNamespacesResponse(
        namespaces=names, next_page_token=names[-1] if len(names) == limits.BATCH else ""
    )
