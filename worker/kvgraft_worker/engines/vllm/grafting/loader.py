"""A rank's half of the connector. The chunk reader fetches and verifies, and vLLM's own thread writes.

So no block is ever written after its load has been given up.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile

import torch

from kvgraft.base import background
from kvgraft.connection.connection import Connection
from kvgraft.connection.misses import MissReason
from kvgraft.errors import IntegrityError, KvgraftError, Unreachable
from kvgraft.formats.manifest import Chunk, StoredStep
from kvgraft_worker.base import tiers
from kvgraft_worker.base.engine import Slot, StepPart
from kvgraft_worker.core import recovery
from kvgraft_worker.core.chunk_reader import ChunkReader, ChunkReading
from kvgraft_worker.engines.torch.device_writer import DeviceWriter
from kvgraft_worker.engines.vllm.groups import NO_BLOCK, CacheGroup
from kvgraft_worker.engines.vllm.pages import Pages

_WRITING_SECONDS = 0.02
"""How long one poll goes on writing. Every other request waits for it."""
_RESTING_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class StepLoad:
    """One step, for one cache group."""

    chunks: tuple[tuple[Chunk, ...], ...]
    """For each rank."""
    blocks: tuple[int, ...]
    skip: int
    """The leading blocks that vLLM has already, or that are behind the window."""
    group: int = 0
    number: int = 0
    """Which of the prompt's steps it is."""


def plan(
    steps: Sequence[StoredStep], groups: Sequence[CacheGroup], tables: Sequence[Sequence[int]], held: int
) -> Iterator[StepLoad]:
    """Every block that vLLM has set aside for these steps, after the tokens that it `held` already."""
    size = steps[0].tokens
    for number in range(held // size, len(steps)):
        for index, (group, table) in enumerate(zip(groups, tables, strict=True)):
            if group.mode == "snapshot" and number < len(steps) - 1:
                continue
            blocks = group.blocks_of(table, number * size, (number + 1) * size)
            theirs = (held - number * size) // group.block_size if group.mode == "append" else 0
            if (skip := max(theirs, blocks.count(NO_BLOCK))) < len(blocks):
                yield StepLoad(steps[number].parts[index :: len(groups)], blocks, skip, index, number)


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
    blocks: tuple[int, ...]
    unwritten: tuple[int, ...]
    reason: MissReason | None
    fetched_steps: frozenset[int] = frozenset()
    """The numbers of the steps that were not in this rank's memory."""

    def given_up(self, reason: MissReason) -> "Outcome":
        """The same load, of which nothing may be used, however much was written."""
        return replace(self, unwritten=self.blocks, reason=reason)


class _BlockGrafter:
    """The blocks that vLLM gave one request."""

    def __init__(self, writer: DeviceWriter, pages: Sequence[Pages], steps: Sequence[StepLoad]) -> None:
        self.ring = writer.ring
        self._writer = writer
        self._pages = pages
        self._steps = steps

    def slots(self, plan: Sequence[StepPart], *, reuse: bool) -> list[Slot | None]:
        steps = self._steps
        if all(pages.in_host_memory for pages in self._pages):
            loads = (steps[part.step] for part in plan)
            return [Slot(partial(self._pages[load.group].write, load.blocks, load.skip)) for load in loads]
        return self._writer.slots(
            plan,
            lambda p: [self._pages[steps[p.step].group].region(steps[p.step].blocks, steps[p.step].skip)],
        )


class Loader:
    def __init__(
        self, connection: Connection, rank: int, ranks: int, pages: Sequence[Pages], writer: DeviceWriter
    ) -> None:
        self._connection = connection
        self._rank = rank
        self._pages = pages
        self._writer = writer
        self._reader = ChunkReader(tiers.memory_tier(processes=ranks, from_first_use=True), serving=True)
        self._loads: list[tuple[LoadRequest, ChunkReading, MissReason | None]] = []
        self._ended: deque[tuple[Outcome, Callable[[], bool]]] = deque()
        """In order, each with whether the device has finished all that came before."""

    def close(self) -> None:
        self._reader.close()

    def purge(self) -> None:
        """A rank may have a home of its own, which hears of an erasure only by reading the log."""
        self._reader.memory.clear()
        self._writer.drop_kept_state()
        background.start(partial(self._connection.verifier.log.sync, self._connection.namespace))

    def start(self, load: LoadRequest) -> None:
        plan = [StepPart(n, step.group, 0, 0, step.chunks[self._rank]) for n, step in enumerate(load.steps)]
        grafter = _BlockGrafter(self._writer, self._pages, load.steps)
        if not all(part.chunks for part in plan):
            lacking = IntegrityError("the artifact lacks rows that vLLM keeps for this model")
            return self.refuse(load, MissReason.of(lacking))
        try:
            source = self._connection.resolver.source(load.namespace, "graft")
            if (
                outage := self._connection.resolver.bucket_breaker.reason()
            ):  # What this machine holds still loads.
                plan = list(takewhile(lambda part: self._reader.has_near(source, part), plan))
            reading = ChunkReading(self._reader, source, load.namespace, plan, grafter, seconds=load.seconds)
        except Exception as error:  # Whatever it is, it must cost only a recompute.
            self.refuse(load, MissReason.of(KvgraftError(repr(error))))
        else:
            self._loads.append((load, reading, outage if len(plan) < len(load.steps) else None))

    def refuse(self, load: LoadRequest, reason: MissReason) -> None:
        self._ended.append((self._outcome(load, 0, reason), self._writer.finish_later()))

    def fetched(self) -> int:
        """The bytes that came from disk or the network, and not from memory, since the last call."""
        sizes = self._reader.fetched
        return sum(sizes.popleft() for _ in range(len(sizes)))

    @torch.inference_mode()  # The same at every call, wherever in its loop vLLM polls.
    def _advance(self, reading: ChunkReading, until: float) -> MissReason | None:
        try:
            while not self._writer.is_behind() and reading.advance(wait=False) and time.monotonic() < until:
                pass
        except Exception as error:  # Whatever it is, it must cost only a recompute.
            reading.error = KvgraftError(repr(error))
        return MissReason.of(reading.error) if reading.error else None

    def rest(self) -> None:
        """For when vLLM has nothing to run. It would poll in a loop, on a core that the downloads need."""
        missing = [[each for each in reading.coming() if not each.done()] for _, reading, _ in self._loads]
        if missing and all(missing):
            futures.wait(chain(*missing), _RESTING_SECONDS, futures.FIRST_COMPLETED)

    def poll(self) -> Iterator[Outcome]:
        """Write what has arrived, and yield the loads that have ended."""
        until = time.monotonic() + _WRITING_SECONDS
        for load, reading, outage in list(self._loads):
            reason = self._advance(reading, until) or outage
            if reading.ended:
                self._loads.remove((load, reading, outage))
                reading.close()
                if reason and isinstance(reading.error, Unreachable):
                    self._leave_alone(load, load.steps[reading.delivered].chunks[self._rank], reason)
                fetched = frozenset(load.steps[place].number for place in reading.fetched_parts)
                outcome = replace(self._outcome(load, reading.delivered, reason), fetched_steps=fetched)
                self._ended.append((outcome, self._writer.finish_later()))
        while self._ended and self._ended[0][1]():
            yield self._ended.popleft()[0]

    def _leave_alone(self, load: LoadRequest, late: Sequence[Chunk], reason: MissReason) -> None:
        """Until the late step comes in time. If the load was merely too large, that is at once."""
        source, seconds = (
            partial(self._connection.resolver.source, load.namespace, "graft"),
            max(load.seconds, 1),
        )
        self._connection.resolver.bucket_breaker.trip(
            reason, lambda: recovery.transfer_keeps_up(source(), late, seconds, 0)
        )

    def _outcome(self, load: LoadRequest, written: int, reason: MissReason | None) -> Outcome:
        size = sum(chunk.size for step in load.steps[:written] for chunk in step.chunks[self._rank])
        blocks, unwritten = (
            tuple(block for step in steps for block in step.blocks[step.skip :])
            for steps in (load.steps, load.steps[written:])
        )
        return Outcome(load.request, size, blocks, unwritten, reason)
