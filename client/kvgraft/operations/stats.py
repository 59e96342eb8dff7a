"""What a registry saves, and what it stores for that."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import datetime

from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput
from kvgraft.rpc.service import pages
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Stats:
    """The use of some artifacts, on the word of the clients that grafted them, and their size."""

    namespace: str
    key: str
    """The namespace, an artifact's or a fingerprint's digest, or a day in UTC as 2026-01-31."""
    tags: tuple[str, ...]
    """An artifact's."""
    hits: int
    misses: Mapping[str, int]
    """By the `kind` of their reason."""
    tokens_grafted: int
    seconds_saved: float
    """The time that those tokens took in their deposits."""
    artifacts: int
    """Those that are stored now. For a day, those of them that were first stored on it."""
    size: int
    """Their uncompressed bytes, with a shared chunk counted for each."""
    unread_artifacts: int
    """Those that nobody is known to have pulled or grafted."""
    unread_size: int
    unique_size: int | None
    """For a namespace: `size` with each chunk counted once."""
    stored_bytes: int | None
    """For a namespace or an artifact: its chunks after compression."""
    prompt_tokens: int
    """The tokens of every prompt that was run. For an artifact, of those that grafted it."""
    tokens_from_memory: int
    """Those of them whose state a worker already had in memory."""
    tokens_from_registry: int
    """Those of them whose state a worker read from the registry, or from its local cache on disk."""
    unneeded_bytes: int | None
    """For a namespace: the stored bytes that no artifact needs, which await `gc`."""


def _stats(namespace: str, row: pb.Stats) -> Stats:
    values = {field.name: getattr(row, field.name) for field in fields(Stats)[1:]}
    optional = "unique_size", "stored_bytes", "unneeded_bytes"
    values |= {name: None for name in optional if not row.HasField(name)}
    values.update(tags=tuple(row.tags), misses=dict(sorted(row.misses.items())))
    return Stats(namespace, **values)


def stats(connection: Connection, by: str, since: datetime | None, all_namespaces: bool) -> list[Stats]:
    if not (isinstance(by, str) and isinstance(since, datetime | None)):
        raise InvalidInput("`by` is a string, and `since` is a datetime")
    connection.tally.send()
    start = since.timestamp() if since and since.year > 1970 else 0
    namespaces = connection.used_namespaces(with_stats=True) if all_namespaces else []
    return [
        _stats(name, row)
        for name in namespaces or [connection.namespace]
        for page in pages(
            connection.service, pb.GetStatsRequest(namespace=name, by=by, since=start), pb.GetStatsResponse
        )
        for row in page.rows
    ]
