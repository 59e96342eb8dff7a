"""The prefixes that servers have asked to have computed."""

from dataclasses import dataclass
from datetime import UTC, datetime

from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class WantedPrefix:
    """One entry of the queue. Its tokens are not shown."""

    key: str
    """Its last step's key, which names it."""
    fingerprint: str
    tokens: int
    state: str
    """`waiting`, `leased` or `set aside`."""
    posts: int
    posted_by: str
    created_at: datetime
    expires_at: datetime
    attempts: int
    failure: str | None
    """Why the last attempt failed."""


def _entry(row: pb.Wanted) -> WantedPrefix:
    copied = ("key", "fingerprint", "tokens", "state", "posts", "posted_by", "attempts")
    return WantedPrefix(
        **{name: getattr(row, name) for name in copied},
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        expires_at=datetime.fromtimestamp(row.expires_at, UTC),
        failure=row.failure or None,
    )


class WantedPrefixes:
    """`registry.wanted`: the namespace's queue of prefixes for `kvgraft work` to deposit."""

    def __init__(self, connection: Connection) -> None:
        self._service, self._namespace = connection.service, connection.namespace

    def drop(self, key: str, /) -> str:
        """Drop one, by its key or the first 8 hex digits or more. Returns its whole key."""
        if not isinstance(key, str):
            raise InvalidInput(f"drop takes a wanted prefix's key, not a {type(key).__name__}")
        start = key and f"sha256:{key.removeprefix('sha256:')}"
        request = pb.DropWantedRequest(namespace=self._namespace, key=start)
        return self._service.call(request, pb.DropWantedResponse).keys[0]

    def clear(self) -> list[str]:
        """Drop all, and return their keys. A server may post any of them again."""
        request = pb.DropWantedRequest(namespace=self._namespace, all=True)
        return [*self._service.call(request, pb.DropWantedResponse).keys]

    def list(self) -> list[WantedPrefix]:
        """Oldest first."""
        reply = self._service.call(pb.ListWantedRequest(namespace=self._namespace), pb.ListWantedResponse)
        return [_entry(row) for row in reply.wanted]
