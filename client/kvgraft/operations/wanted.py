"""The prefixes that servers have asked to have computed."""

from kvgraft.catalog import Catalog
from kvgraft.catalog.learning import WantedPrefix
from kvgraft.errors import InvalidInput


class WantedPrefixes:
    """`registry.wanted`: the namespace's queue of prefixes for `kvgraft work` to deposit."""

    def __init__(self, catalog: Catalog, namespace: str) -> None:
        self._learning = catalog.learning
        self._namespace = namespace

    def drop(self, key: str, /) -> str:
        """Drop a wanted prefix, by its key or the first 8 hex digits or more. Returns its whole key."""
        if not isinstance(key, str):
            raise InvalidInput(f"drop takes a wanted prefix's key, not a {type(key).__name__}")
        start = f"sha256:{key.removeprefix('sha256:')}" if key else ""
        return self._learning.drop(self._namespace, start)

    def clear(self) -> list[str]:
        """Drop all wanted prefixes, and return their keys. A server may post any of them again."""
        return self._learning.drop_all(self._namespace)

    def list(self) -> list[WantedPrefix]:
        """List the wanted prefixes, oldest first."""
        return self._learning.wanted(self._namespace)
