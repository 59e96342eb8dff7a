"""What a registry saves, and what it stores for that."""

from datetime import datetime

from kvgraft.catalog.usage import Stats
from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput


def stats(connection: Connection, by: str, since: datetime | None, all_namespaces: bool) -> list[Stats]:
    """Report this process's counts to the registry, and then return the registry's statistics."""
    if not (isinstance(by, str) and isinstance(since, datetime | None)):
        raise InvalidInput("`by` is a string, and `since` is a datetime")
    catalog = connection.catalog
    connection.usage.send()
    start = since.timestamp() if since and since.year > 1970 else 0
    namespaces = catalog.artifacts.namespaces(with_stats=True) if all_namespaces else []
    return [
        row for name in namespaces or [connection.namespace] for row in catalog.usage.stats(name, by, start)
    ]
