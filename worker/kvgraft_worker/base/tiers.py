"""Verified chunks kept in this process, so that a graft that is repeated costs only a copy.

Callers only ever get copies, so nothing that they do can alter what is kept. Trust is not remembered
here: it is checked again before every graft.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from kvgraft import codec, units
from kvgraft.digest import Bytes
from kvgraft.manifest import Chunk

_DEFAULT_SIZE = "2GB"
_MOST_REMEMBERED = 10_000


class MemoryTier:
    def __init__(self, limit: int | None = None) -> None:
        variable = "KVGRAFT_MEMORY_CACHE_SIZE"
        self.limit = (
            units.size(os.environ.get(variable) or _DEFAULT_SIZE, variable) if limit is None else limit
        )
        self._lock = threading.Lock()
        self._chunks: OrderedDict[Chunk, Bytes] = OrderedDict()
        self._size = 0
        self._seen: OrderedDict[str, None] = OrderedDict()

    def admits(self, artifact: str, size: int) -> bool:
        """From an artifact's second graft on, so that a single one holds the state only once."""
        again = artifact in self._seen
        self._seen[artifact] = None
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.popitem(last=False)
        return again and size <= self.limit

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._chunks

    def read_into(self, chunk: Chunk, targets: Sequence[Bytes]) -> bool:
        with self._lock:
            content = self._chunks.get(chunk)
            if content is None:
                return False
            self._chunks.move_to_end(chunk)
        codec.copy_into(content, targets)
        return True

    def keep(self, chunk: Chunk, verified: Sequence[Bytes]) -> None:
        content = np.concatenate(verified)
        with self._lock:
            if self._chunks.setdefault(chunk, content) is content:
                self._size += chunk.size
            while self._size > self.limit:
                self._size -= self._chunks.popitem(last=False)[0].size
