"""The registry's interface, as the client sees it: the messages of protos/, over some transport."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from kvgraft.v1 import registry_pb2 as pb

R = TypeVar("R", bound=Message)

PIECE_BYTES = 1 << 20
"""How much of a chunk one streamed message carries."""


class Service(Protocol):
    """Every method raises only kvgraft's own errors."""

    address: str
    """Names the registry in messages, and in what the client remembers of it."""

    local: bool
    """Whether it runs in this process, and so gives paths where others give URLs."""

    def call(self, request: Message, reply: type[R]) -> R:
        """Make the unary call that takes this kind of request."""

    def write_chunk(self, requests: Iterable[pb.WriteChunkRequest]) -> None: ...

    def read_chunk(self, request: pb.ReadChunkRequest) -> Iterator[pb.ReadChunkResponse]: ...

    def close(self) -> None: ...


def method_of(request: Message) -> str:
    return str(request.DESCRIPTOR.name).removesuffix("Request")
