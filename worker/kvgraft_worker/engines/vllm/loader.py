"""A rank's half of the connector: threads fetch and verify steps, and vLLM's own thread writes them.

So no block is ever written after its load has been given up.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np

from kvgraft import codec, parallel
from kvgraft.connection import Connection
from kvgraft.digest import Bytes
from kvgraft.errors import KvgraftError
from kvgraft.lookup import MissReason
from kvgraft.manifest import Chunk
from kvgraft.source import ChunkSource
from kvgraft_worker.core.tiers import MemoryTier

# The steps of one request that are held in host memory at a time.
_AHEAD = 16


@dataclass(frozen=True, slots=True)
class Piece:
    """A step to load."""

    chunks: tuple[tuple[Chunk, ...], ...]
    """For each rank."""
    blocks: tuple[int, ...]
    skip: int
    """The leading blocks that vLLM has already."""


@dataclass(frozen=True, slots=True)
class Order:
    """The scheduler has checked signature, fingerprint and step keys. What is left is each chunk's digest."""

    request: str
    namespace: str
    pieces: tuple[Piece, ...]
    seconds: float


@dataclass(frozen=True, slots=True)
class Outcome:
    request: str
    size: int
    unwritten: tuple[int, ...]
    reason: MissReason | None


@dataclass(slots=True)
class _Load:
    order: Order
    source: ChunkSource
    polled: float
    waited: float = 0
    """For a fetch, and not for vLLM to come back and write what has arrived."""
    written: int = 0
    size: int = 0
    ahead: "deque[Future[Bytes]]" = field(default_factory=deque)


class Loader:
    def __init__(
        self, connection: Connection, rank: int, write: Callable[[Bytes, Sequence[int], int], None]
    ) -> None:
        self._connection = connection
        self._rank = rank
        self._write = write
        self._memory = MemoryTier()
        self._pool = ThreadPoolExecutor(parallel.transfers(connection.service.local), "kvgraft-load")
        # What is on this machine must not queue behind downloads that hang.
        self._nearby = ThreadPoolExecutor(parallel.cores(), "kvgraft-read")
        self._fetching: WeakValueDictionary[object, Future[Bytes]] = WeakValueDictionary()
        self._loads: list[_Load] = []
        self._lock = threading.Lock()
        self._fetched = 0

    def close(self) -> None:
        for pool in (self._pool, self._nearby):
            pool.shutdown(wait=False, cancel_futures=True)

    def start(self, order: Order) -> None:
        source = self._connection.source(order.namespace, "graft")
        source.expect(
            [c for piece in order.pieces for c in piece.chunks[self._rank] if c not in self._memory]
        )
        self._loads.append(_Load(order, source, time.monotonic()))
        self._ask_ahead(self._loads[-1])

    def fetched(self) -> int:
        """The bytes that came from disk or the network, and not from memory, since the last call."""
        with self._lock:
            size, self._fetched = self._fetched, 0
        return size

    def _fetch(self, source: ChunkSource, chunks: Sequence[Chunk]) -> Bytes:
        content = np.empty(sum(chunk.size for chunk in chunks), np.uint8)
        for chunk, targets in zip(chunks, codec.split([content]), strict=True):
            if not self._memory.read_into(chunk, targets):
                source.read_into(chunk, targets)
                self._memory.keep(chunk, targets)
                with self._lock:
                    self._fetched += chunk.size
        return content

    def _is_here(self, chunk: Chunk) -> bool:
        cache = self._connection.cache
        return chunk in self._memory or bool(cache and cache.path(chunk).exists())

    def _ask_ahead(self, load: _Load) -> None:
        """Requests that need the same step wait for the same download."""
        pieces = load.order.pieces[load.written + len(load.ahead) : load.written + _AHEAD]
        for chunks in (piece.chunks[self._rank] for piece in pieces):
            key = load.order.namespace, chunks
            future = self._fetching.get(key)
            if future is None or (future.done() and (future.cancelled() or future.exception())):
                pool = self._nearby if all(map(self._is_here, chunks)) else self._pool
                future = self._fetching[key] = pool.submit(self._fetch, load.source, chunks)
            load.ahead.append(future)

    def _advance(self, load: _Load) -> MissReason | None:
        interval, load.polled = time.monotonic() - load.polled, time.monotonic()
        while load.ahead and load.ahead[0].done():
            if error := load.ahead[0].exception():
                return (
                    MissReason.of(error)
                    if isinstance(error, KvgraftError)
                    else MissReason("no registry", repr(error))
                )
            piece, content = load.order.pieces[load.written], load.ahead.popleft().result()
            self._write(content, piece.blocks, piece.skip)
            load.written, load.size = load.written + 1, load.size + len(content)
        load.waited += interval if load.ahead else 0
        self._ask_ahead(load)
        late = load.waited > load.order.seconds
        return MissReason("deadline", "the state did not arrive in time") if late else None

    def poll(self) -> Iterator[Outcome]:
        """Write what has arrived, and yield the loads that have ended.

        The steps that a late load had asked for still arrive, and so serve the next request.
        """
        for load in list(self._loads):
            reason = self._advance(load)
            if reason or not load.ahead:
                self._loads.remove(load)
                left = load.order.pieces[load.written :]
                unwritten = tuple(block for piece in left for block in piece.blocks[piece.skip :])
                yield Outcome(load.order.request, load.size, unwritten, reason)
