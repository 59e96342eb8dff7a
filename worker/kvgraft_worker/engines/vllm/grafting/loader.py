"""A rank's half of the connector. The chunk reader fetches and verifies, and vLLM's own thread writes.

So no block is ever written after its load has been given up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch

from kvgraft.connection.connection import Connection
from kvgraft.connection.misses import MissReason
from kvgraft.errors import KvgraftError, Unreachable
from kvgraft.formats.manifest import Chunk
from kvgraft_worker.base import tiers
from kvgraft_worker.base.engine import Slot, StepPart
from kvgraft_worker.core import recovery
from kvgraft_worker.core.chunk_reader import ChunkReader, ChunkReading
from kvgraft_worker.engines.torch.device_writer import DeviceWriter
from kvgraft_worker.engines.vllm.pages import Pages


@dataclass(frozen=True, slots=True)
class StepLoad:
    chunks: tuple[tuple[Chunk, ...], ...]
    """For each rank."""
    blocks: tuple[int, ...]
    skip: int
    """The leading blocks that vLLM has already."""


@dataclass(frozen=True, slots=True)
class LoadRequest:
    """The scheduler has checked signature, fingerprint and step keys. What is left is each chunk's digest."""

    request: str
    namespace: str
    steps: tuple[StepLoad, ...]
    seconds: float


@dataclass(frozen=True, slots=True)
class Outcome:
    request: str
    size: int
    unwritten: tuple[int, ...]
    reason: MissReason | None


class _BlockGrafter:
    """The blocks that vLLM gave one request."""

    def __init__(self, writer: DeviceWriter, pages: Pages, steps: Sequence[StepLoad]) -> None:
        self.ring = writer.ring
        self._writer = writer
        self._pages = pages
        self._steps = steps

    def slots(self, plan: Sequence[StepPart], *, reuse: bool) -> list[Slot | None]:
        steps = self._steps
        return self._writer.slots(
            plan, lambda p: [self._pages.region(steps[p.step].blocks, steps[p.step].skip)]
        )


class Loader:
    def __init__(
        self, connection: Connection, rank: int, ranks: int, pages: Pages, writer: DeviceWriter
    ) -> None:
        self._connection = connection
        self._rank = rank
        self._pages = pages
        self._writer = writer
        self._reader = ChunkReader(tiers.memory_tier(processes=ranks, from_first_use=True), serving=True)
        self._loads: list[tuple[LoadRequest, ChunkReading, MissReason | None]] = []
        self._failed: list[Outcome] = []

    def close(self) -> None:
        self._reader.close()

    def start(self, load: LoadRequest) -> None:
        rows = len(load.steps[0].blocks) * self._pages.block_size
        plan = [
            StepPart(n, self._rank, n * rows, rows, s.chunks[self._rank]) for n, s in enumerate(load.steps)
        ]
        grafter = _BlockGrafter(self._writer, self._pages, load.steps)
        try:
            source = self._connection.source(load.namespace, "graft")
            if outage := self._connection.bucket_outage.reason():  # What this machine holds still loads.
                plan = list(takewhile(lambda part: self._reader.has_near(source, part), plan))
            reading = ChunkReading(self._reader, source, load.namespace, plan, grafter, seconds=load.seconds)
        except Exception as error:  # Whatever it is, it must cost only a recompute.
            self._failed.append(self._outcome(load, 0, MissReason.of(KvgraftError(repr(error)))))
        else:
            self._loads.append((load, reading, outage if len(plan) < len(load.steps) else None))

    def fetched(self) -> int:
        """The bytes that came from disk or the network, and not from memory, since the last call."""
        sizes = self._reader.fetched
        return sum(sizes.popleft() for _ in range(len(sizes)))

    @torch.inference_mode()  # The same at every call, wherever in its loop vLLM polls.
    def _advance(self, reading: ChunkReading) -> MissReason | None:
        try:
            while not self._writer.is_behind() and reading.advance(wait=False):
                pass
        except Exception as error:  # Whatever it is, it must cost only a recompute.
            reading.error = KvgraftError(repr(error))
        return MissReason.of(reading.error) if reading.error else None

    def poll(self) -> Iterator[Outcome]:
        """Write what has arrived, and yield the loads that have ended."""
        while self._failed:
            yield self._failed.pop()
        for load, reading, outage in list(self._loads):
            reason = self._advance(reading) or outage
            if reading.ended:
                self._loads.remove((load, reading, outage))
                reading.close()
                self._writer.finish()
                if reason and isinstance(reading.error, Unreachable):
                    self._leave_alone(load, load.steps[reading.delivered].chunks[self._rank], reason)
                yield self._outcome(load, reading.delivered, reason)

    def _leave_alone(self, load: LoadRequest, late: Sequence[Chunk], reason: MissReason) -> None:
        """Until the late step comes in time. If the load was merely too large, that is at once."""
        source, seconds = partial(self._connection.source, load.namespace, "graft"), max(load.seconds, 1)
        self._connection.bucket_outage.begin(
            reason, lambda: recovery.transfer_keeps_up(source(), late, seconds, 0)
        )

    def _outcome(self, load: LoadRequest, written: int, reason: MissReason | None) -> Outcome:
        size = sum(chunk.size for step in load.steps[:written] for chunk in step.chunks[self._rank])
        unwritten = tuple(block for step in load.steps[written:] for block in step.blocks[step.skip :])
        return Outcome(load.request, size, unwritten, reason)
