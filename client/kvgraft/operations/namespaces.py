"""Namespaces, and their quotas."""

from dataclasses import dataclass

from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Usage:
    """What a namespace stores, after compression."""

    namespace: str
    stored_bytes: int
    quota_bytes: int | None


class Namespaces:
    """`registry.namespaces`. A namespace needs no creating: the first write does that."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def list(self) -> list[str]:
        """Those that have been written to and that the caller can read, or else the current one."""
        return self._connection.namespaces()


class Quotas:
    """`registry.quotas`: limits on stored bytes. `namespace` defaults to the registry's own."""

    def __init__(self, connection: Connection) -> None:
        self._service, self._namespace = connection.service, connection.namespace

    def get(self, namespace: str | None = None) -> Usage:
        """What a namespace stores, and its quota."""
        request = pb.GetUsageRequest(namespace=namespace or self._namespace)
        reply = self._service.call(request, pb.GetUsageResponse)
        return Usage(
            request.namespace,
            reply.stored_bytes,
            reply.quota_bytes if reply.HasField("quota_bytes") else None,
        )

    def set(self, quota_bytes: int | None, namespace: str | None = None) -> Usage:
        """Set a quota, or with None remove it. The caller must be an admin of every namespace."""
        if quota_bytes is not None and not (type(quota_bytes) is int and 0 <= quota_bytes < 1 << 62):
            raise InvalidInput(f"a quota is a whole number of bytes, or None, not {quota_bytes!r:.60}")
        request = pb.SetQuotaRequest(namespace=namespace or self._namespace, quota_bytes=quota_bytes)
        self._service.call(request, pb.SetQuotaResponse)
        return self.get(namespace)
