"""The service: each call of protos/, the right that it needs, and its handler."""

from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.message import Message

from kvgraft.errors import InvalidInput
from kvgraft.formats.reference import check_name
from kvgraft.rpc.service import method_of
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import Right
from kvgraft_registry.handlers import (
    artifacts,
    chunks,
    collector,
    commit,
    lookup,
    quotas,
    reads,
    signers,
    tags,
    tokens,
    transparency_log,
    uploads,
)
from kvgraft_registry.handlers.call import Call

# A right is needed in the request's namespace. With None, the handler decides.
_UNARY: dict[str, tuple[Right | None, Callable[[Call, Any], Message]]] = {
    "OfferChunks": (Right.WRITE, uploads.offer),
    "ConfirmChunks": (Right.WRITE, uploads.confirm),
    "CommitArtifact": (Right.WRITE, commit.commit),
    "EndSession": (Right.WRITE, uploads.end_session),
    "LookupPrefix": (Right.READ, lookup.lookup),
    "GetArtifact": (Right.READ, artifacts.get),
    "ListArtifacts": (Right.READ, artifacts.list_page),
    "DeleteArtifact": (Right.WRITE, artifacts.delete),
    "LocateChunks": (Right.READ, chunks.locate),
    "ReportDamage": (Right.READ, chunks.report_damage),
    "GetTag": (Right.READ, tags.get),
    "SetTag": (Right.WRITE, tags.set_tag),
    "DeleteTag": (Right.WRITE, tags.delete),
    "SetTagImmutable": (Right.WRITE, tags.set_immutable),
    "Collect": (None, collector.collect),
    "GetUsage": (Right.READ, quotas.usage),
    "SetQuota": (Right.ADMIN, quotas.set_quota),
    "WhoAmI": (None, tokens.who_am_i),
    "CreateToken": (None, tokens.create),
    "ListTokens": (None, tokens.list_page),
    "RevokeToken": (None, tokens.revoke),
    "ListNamespaces": (None, artifacts.list_namespaces),
    "Attest": (Right.WRITE, commit.attest),
    "SetSigner": (Right.ADMIN, signers.set_signer),
    "ListSigners": (Right.READ, signers.list_signers),
    "EndKey": (None, signers.end_key),
    "GetCheckpoint": (Right.READ, transparency_log.get_checkpoint),
    "ReadLog": (Right.READ, transparency_log.read),
    "ProveInclusion": (Right.READ, transparency_log.prove),
    "ListReads": (Right.ADMIN, reads.list_page),
}


def _admit(call: Call, right: Right, request: Any) -> None:
    call.caller.require(right, check_name(request.namespace, "namespace"))


def unary(call: Call, request: Message) -> Message:
    right, handler = _UNARY[method_of(request)]
    if right:
        _admit(call, right, request)
    return handler(call, request)


def write_chunk(call: Call, requests: Iterator[pb.WriteChunkRequest]) -> pb.WriteChunkResponse:
    first = next(requests, None)
    if first is None:
        raise InvalidInput("an upload has no content")
    _admit(call, Right.WRITE, first)
    uploads.write(call, first, requests)
    return pb.WriteChunkResponse()


def read_chunk(call: Call, request: pb.ReadChunkRequest) -> Iterator[pb.ReadChunkResponse]:
    _admit(call, Right.READ, request)
    return chunks.read(call, request)
