"""The service: each call of protos/, and its handler."""

from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.message import Message

from kvgraft.errors import InvalidInput
from kvgraft.reference import check_name
from kvgraft.service import method_of
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry import artifacts, chunks, commit, lookup, tags, uploads
from kvgraft_registry.call import Call

_UNARY: dict[str, Callable[[Call, Any], Message]] = {
    "OfferChunks": uploads.offer,
    "ConfirmChunks": uploads.confirm,
    "CommitArtifact": commit.commit,
    "EndSession": uploads.end_session,
    "LookupPrefix": lookup.lookup,
    "GetArtifact": artifacts.get,
    "ListArtifacts": artifacts.list_page,
    "DeleteArtifact": artifacts.delete,
    "LocateChunks": chunks.locate,
    "ReportDamage": chunks.report_damage,
    "GetTag": tags.get,
    "SetTag": tags.set_tag,
    "DeleteTag": tags.delete,
}


def _admit(call: Call, request: Any) -> None:
    check_name(request.namespace, "namespace")


def unary(call: Call, request: Message) -> Message:
    _admit(call, request)
    return _UNARY[method_of(request)](call, request)


def write_chunk(call: Call, requests: Iterator[pb.WriteChunkRequest]) -> pb.WriteChunkResponse:
    first = next(requests, None)
    if first is None:
        raise InvalidInput("an upload has no content")
    _admit(call, first)
    uploads.write(call, first, requests)
    return pb.WriteChunkResponse()


def read_chunk(call: Call, request: pb.ReadChunkRequest) -> Iterator[pb.ReadChunkResponse]:
    _admit(call, request)
    return chunks.read(call, request)
