"""Encrypting a namespace, and destroying its keys."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvgraft.catalog.group import CallGroup, new_id
from kvgraft.rpc.service import pages
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Encryption:
    """Whether a namespace is encrypted."""

    namespace: str
    enabled: bool
    key_version: int
    """Of the data key for what is new. Zero if it has none."""
    converting: bool
    """Whether anything may still be plain, or under an earlier key."""
    chunks_left: int


@dataclass(frozen=True, slots=True)
class Conversion:
    """How far a namespace has moved to its current key."""

    status: Encryption
    open_uploads: int
    """Those that began before that key. The conversion cannot end before them."""
    lapse_seconds: float
    """The longest that one of them lasts if its client was killed."""


def _status(namespace: str, sent: pb.Encryption) -> Encryption:
    return Encryption(namespace, bool(sent.key_version), sent.key_version, sent.converting, sent.chunks_left)


class EncryptionCalls(CallGroup):
    """`catalog.encryption`."""

    def status(self, namespace: str, *, fail_fast: bool = False) -> Encryption:
        request = pb.GetEncryptionRequest(namespace=namespace)
        reply = self._service.call(request, pb.GetEncryptionResponse, fail_fast=fail_fast)
        return _status(namespace, reply.encryption)

    def begin(self, namespace: str, *, rotate: bool) -> None:
        """Give a namespace its first data key or, with `rotate`, a new one."""
        request = pb.EncryptNamespaceRequest(namespace=namespace, id=new_id(), rotate=rotate)
        self._service.call(request, pb.EncryptNamespaceResponse)

    def convert_some(self, namespace: str) -> Conversion:
        """Have the registry encrypt some more chunks with the current key."""
        request = pb.ConvertChunksRequest(namespace=namespace)
        sent = self._service.call(request, pb.ConvertChunksResponse).encryption
        return Conversion(_status(namespace, sent), sent.open_uploads, sent.lapse_seconds)

    def destroy(self, namespace: str) -> Iterator[int]:
        """Remove all of a namespace's artifacts, and then its keys. Yields how many went in each call."""
        request = pb.DestroyNamespaceRequest(namespace=namespace, id=new_id())
        for page in pages(self._service, request, pb.DestroyNamespaceResponse):
            yield page.artifacts
