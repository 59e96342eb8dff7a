"""The one way by which stored state reaches an engine. It knows no tensors.

Threads fetch, decode and hash. The caller's own thread hands the engine each part of a step, in order, and
only once all its chunks are verified.
"""

import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from kvgraft.base import moves, parallel
from kvgraft.base.digest import Bytes
from kvgraft.base.moves import Content, Move
from kvgraft.errors import KvgraftError
from kvgraft.formats import codec
from kvgraft.formats.manifest import Chunk
from kvgraft.transfer.fetching import Attempts, Fetch, Fetcher
from kvgraft.transfer.source import ChunkSource, DeadlinePassed
from kvgraft_worker.base import hardware
from kvgraft_worker.base.engine import Grafter, Slot, StepPart
from kvgraft_worker.base.tiers import Tier

_COPY_TOGETHER = 4 << 20
"""Small chunks leave the memory tier in runs of this many bytes: a task for each would cost more."""


@dataclass(slots=True, weakref_slot=True)
class _Arrival:
    """One chunk on its way."""

    ready: "futures.Future[None] | None" = None
    content: Bytes | None = None
    """Its buffer, unless it goes straight into the engine's cache."""
    fetch: Fetch | None = None


@dataclass(slots=True)
class _Work:
    """What has been asked for, and is not yet started."""

    fetches: list[Fetch] = field(default_factory=list)
    copies: list[tuple[_Arrival, Move]] = field(default_factory=list)
    copy_bytes: int = 0


def _copy_all(copies: Sequence[Move]) -> None:
    for move in copies:
        moves.mover.copy(move)


class ChunkReader:
    def __init__(self, memory: Tier[Chunk, Bytes], *, serving: bool = False) -> None:
        """A `serving` reader runs many readings at once. They share threads and downloads, and what one
        has asked for still arrives after it has given up, for the next.
        """
        self.memory = memory
        self.borrowed = 0
        """The bytes that all its readings have asked for ahead, in host buffers."""
        self.fetched: deque[int] = deque(maxlen=None if serving else 0)
        """If serving: the size of each chunk that has come from disk or the network."""
        # What is on this machine must not queue behind downloads that hang.
        self._shared = {near: Fetcher(parallel.transfers(near)) for near in (True, False) if serving}
        self._arriving: WeakValueDictionary[tuple[str, Chunk], _Arrival] = WeakValueDictionary()

    def has_near(self, source: ChunkSource, part: StepPart) -> bool:
        """Whether reading a part needs no network."""
        return all(self.memory.get(chunk) is not None or source.is_near(chunk) for chunk in part.chunks)

    def close(self) -> None:
        for fetcher in self._shared.values():
            fetcher.close(drop_unstarted=True)


class ChunkReading:
    """One plan, on its way into one engine. Close it before the engine uses or frees that memory."""

    def __init__(
        self,
        reader: ChunkReader,
        source: ChunkSource,
        namespace: str,
        plan: Sequence[StepPart],
        grafter: Grafter,
        *,
        seconds: float = math.inf,
        reuse: bool = True,
    ) -> None:
        """`seconds` is how long to wait for chunks in all. `reuse` is as in `Grafter.slots`."""
        self.delivered = 0
        """How many of the plan's parts the engine has, from the first."""
        self.fetched_parts: set[int] = set()
        """The places in the plan of those that were not in memory."""
        self.error: KvgraftError | None = None
        self._reader, self._source, self._namespace = reader, source, namespace
        self._plan, self._ring = plan, grafter.ring
        self._slots = grafter.slots(plan, reuse=reuse)
        chunks = [
            chunk for part, slot in zip(plan, self._slots, strict=True) if slot for chunk in part.chunks
        ]
        reader.memory.announce({chunk: self._ring.cost(chunk.size) for chunk in chunks})
        source.expect([chunk for chunk in chunks if reader.memory.get(chunk) is None])
        self._own = None if reader._shared else Fetcher(source.threads)
        self._ahead: deque[list[_Arrival]] = deque()
        self._asked_at: deque[float] = deque()
        self._seconds_left, self._charged_until = seconds, 0.0
        self._ask_ahead()

    @property
    def ended(self) -> bool:
        return self.error is not None or self.delivered == len(self._plan)

    def allow(self, seconds: float) -> None:
        """Set the time that is left to wait."""
        self._seconds_left = seconds

    def coming(self) -> "list[futures.Future[None]]":
        """What the next part waits for."""
        return [arrival.ready for arrival in self._ahead[0] if arrival.ready] if self._ahead else []

    def advance(self, *, wait: bool) -> bool:
        """Hand the engine the next part, if it has arrived or the caller will `wait`. Returns whether it did.

        Only time for which a part was asked for and missing counts against the deadline. So a server that is
        slow to come back does not use it up.
        """
        if self.ended:
            return False
        coming = self.coming()
        if not all(future.done() for future in coming):
            patience = max(self._seconds_left, 0) if wait else 0
            missing = futures.wait(coming, patience if patience < math.inf else None).not_done
            now = time.monotonic()
            self._seconds_left -= now - max(self._charged_until, self._asked_at[0])
            self._charged_until = now
            if missing:
                if wait or self._seconds_left < 0:
                    late = self._source.holder(self._plan[self.delivered].chunks)
                    self.error = DeadlinePassed(f"{late} did not deliver the state in time")
                return False
        try:
            for future in coming:
                future.result()
            self._deliver()
        except KvgraftError as error:
            self.error = error
            return False
        self._ask_ahead()
        return True

    def _deliver(self) -> None:
        if slot := self._slots[self.delivered]:
            slot.keep([arrival.content for arrival in self._ahead[0] if arrival.content is not None])
        if any(arrival.fetch for arrival in self._ahead[0]):
            self.fetched_parts.add(self.delivered)
        self._reader.borrowed -= self._buffered(self.delivered)
        self._slots[self.delivered] = None
        self._ahead.popleft()
        self._asked_at.popleft()
        self.delivered += 1

    def close(self) -> None:
        """After this, nothing writes to the engine's memory. It does not wait for a download."""
        if self._own:
            arrivals = [arrival for part in self._ahead for arrival in part]
            for arrival in reversed(arrivals):
                if arrival.fetch:
                    arrival.fetch.cancel()
            copies = {arrival.ready for arrival in arrivals if arrival.ready and not arrival.fetch}
            futures.wait([copy for copy in copies if not copy.cancel()])
            self._own.close()
        self._reader.borrowed -= sum(self._buffered(self.delivered + n) for n in range(len(self._ahead)))
        self._ahead.clear()

    def _buffered(self, index: int) -> int:
        """The bytes of a part that pass through host buffers."""
        slot = self._slots[index]
        return self._plan[index].size if slot and slot.targets is None else 0

    def _ask_ahead(self) -> None:
        """Many parts at a time, to be hashed together. However busy the reader is, a reading gets two."""
        most, work = hardware.bytes_ahead(), _Work()
        if self._reader.borrowed > most // 2 and len(self._ahead) > 1:
            return
        for index in range(self.delivered + len(self._ahead), len(self._plan)):
            if self._reader.borrowed + self._buffered(index) > most and len(self._ahead) > 1:
                break
            self._reader.borrowed += self._buffered(index)
            self._ahead.append(self._ask(self._plan[index].chunks, self._slots[index], work))
            self._asked_at.append(time.monotonic())
        if self._own:
            self._start_copies(work)
            self._own.start(work.fetches)
        near = {fetch: self._source.is_near(fetch.chunk) for fetch in work.fetches if not self._own}
        for is_near, fetcher in self._reader._shared.items():
            fetcher.start([fetch for fetch in work.fetches if near[fetch] == is_near])

    def _start_copies(self, work: _Work) -> None:
        if work.copies and self._own:
            ready = self._own.run(partial(_copy_all, [move for _, move in work.copies]))
            for arrival, _ in work.copies:
                arrival.ready = ready
            work.copies, work.copy_bytes = [], 0

    def _ask(self, chunks: Sequence[Chunk], slot: Slot | None, work: _Work) -> list[_Arrival]:
        if slot is None:
            return []
        if slot.targets is None:
            return [self._into_buffer(chunk, work.fetches) for chunk in chunks]
        groups = zip(chunks, codec.split(slot.targets), strict=True)
        return [self._into_place(chunk, targets, slot.long_lived, work) for chunk, targets in groups]

    def _into_place(self, chunk: Chunk, targets: list[Bytes], long_lived: bool, work: _Work) -> _Arrival:
        assert self._own, "a serving reader does not cancel, so it must not write to an engine's memory"
        memory = self._reader.memory
        if (kept := memory.get(chunk)) is not None:
            arrival = _Arrival()
            work.copies.append((arrival, Move(Content.of([kept]), targets)))
            work.copy_bytes += chunk.size
            if work.copy_bytes >= _COPY_TOGETHER:
                self._start_copies(work)
            return arrival

        def keep() -> None:
            if memory.has_room_for(chunk):
                copy = self._ring.allocate(chunk.size)
                moves.mover.copy(Move(Content.of(targets), [copy]))
                memory.put(chunk, copy)

        fetch = Fetch(chunk, self._source.attempts(chunk, targets, long_lived=long_lived), keep)
        work.fetches.append(fetch)
        return _Arrival(fetch.verified, fetch=fetch)

    def _into_buffer(self, chunk: Chunk, fetches: list[Fetch]) -> _Arrival:
        reader, ring, source = self._reader, self._ring, self._source
        if (kept := reader.memory.get(chunk)) is not None:
            return _Arrival(content=kept)
        other = reader._arriving.get((self._namespace, chunk))
        if other and other.ready and not (other.ready.done() and other.ready.exception()):
            return other
        arrival, to_keep = _Arrival(), reader.memory.has_room_for(chunk)

        def attempts() -> Attempts:
            # On the fetching thread, since pinning memory takes a while.
            arrival.content = ring.allocate(chunk.size) if to_keep else ring.borrow(chunk.size)
            yield from source.attempts(chunk, [arrival.content])

        def keep() -> None:
            reader.fetched.append(chunk.size)
            if to_keep and arrival.content is not None:
                reader.memory.put(chunk, arrival.content)

        arrival.fetch = Fetch(chunk, attempts(), keep)
        arrival.ready = arrival.fetch.verified
        fetches.append(arrival.fetch)
        if not self._own:
            reader._arriving[self._namespace, chunk] = arrival
        return arrival
