"""Namespaces, their quotas, and whether they learn or are encrypted."""

from dataclasses import dataclass
from datetime import timedelta

from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput
from kvgraft.operations import encryption
from kvgraft.operations.encryption import Destroyed, Encryption
from kvgraft.transfer.source import Progress
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Usage:
    """What a namespace stores, after compression."""

    namespace: str
    stored_bytes: int
    quota_bytes: int | None


@dataclass(frozen=True, slots=True)
class Learning:
    """Whether servers may ask a namespace for the prefixes that their requests share."""

    namespace: str
    enabled: bool
    keep: timedelta
    """A collection removes a learned artifact that has no tag and was unused for this long."""


class Namespaces:
    """`registry.namespaces`. A namespace needs no creating: the first write does that."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def learning(self, namespace: str | None = None) -> Learning:
        """Whether a namespace learns: by default, the registry's own."""
        request = pb.GetLearningRequest(namespace=namespace or self._connection.namespace)
        found = self._connection.service.call(request, pb.GetLearningResponse).learning
        return Learning(request.namespace, found.enabled, timedelta(seconds=found.keep_seconds))

    def set_learning(
        self, enabled: bool, namespace: str | None = None, *, keep: timedelta | None = None
    ) -> Learning:
        """Turn learning on or off, as the namespace's admin. Turning it off drops what is wanted."""
        if type(enabled) is not bool:
            raise InvalidInput(f"learning is True or False, not {enabled!r:.60}")
        if keep is not None and not (isinstance(keep, timedelta) and keep > timedelta(0)):
            raise InvalidInput("the time to keep what is learned must be above zero")
        given = pb.Learning(enabled=enabled, keep_seconds=keep.total_seconds() if keep else 0)
        request = pb.SetLearningRequest(namespace=namespace or self._connection.namespace, learning=given)
        self._connection.service.call(request, pb.SetLearningResponse)
        return self.learning(namespace)

    def encryption(self, namespace: str | None = None) -> Encryption:
        """Whether a namespace is encrypted, and how far its conversion has got."""
        return encryption.status(self._connection.service, namespace or self._connection.namespace)

    def encrypt(
        self,
        namespace: str | None = None,
        *,
        rotate: bool = False,
        wait: bool = True,
        progress: Progress | None = None,
    ) -> Encryption:
        """Encrypt a namespace for good or, with `rotate`, replace its key. It needs admin.

        What it holds is converted while it stays in use. A server goes on with that if you do not `wait`.
        """
        return encryption.encrypt(
            self._connection, namespace or self._connection.namespace, rotate, wait, progress
        )

    def destroy(
        self, namespace: str, /, *, dry_run: bool = False, progress: Progress | None = None
    ) -> Destroyed:
        """Remove all that an encrypted namespace holds, and drop its key. This cannot be undone."""
        return encryption.destroy(self._connection, namespace, dry_run, progress)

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
