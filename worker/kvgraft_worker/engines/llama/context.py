"""One prompt's state in llama.cpp.

A step's state is llama.cpp's own serialisation of its cells, so it is never parsed here. It passes through
a second sequence, because llama.cpp reads and replaces only whole sequences.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import llama_cpp
import numpy as np

from kvgraft.base.digest import Bytes
from kvgraft.errors import IntegrityError, KvgraftError
from kvgraft_worker.base.engine import ArrayLogits, PendingChunk, Slot, StepPart, ready_chunks
from kvgraft_worker.base.ring import Ring
from kvgraft_worker.engines.llama import native
from kvgraft_worker.engines.llama.native import Session

_PROMPT, _PASSAGE = 0, 1


def _pointer(content: Bytes) -> object:
    return content.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


class LlamaContext:
    def __init__(
        self, open_session: Callable[[int], Session], capacity: int, ring: Ring, *, stock: bool
    ) -> None:
        self.ring = ring
        self._open_session = open_session
        self._session = open_session(capacity)
        self._stock = stock
        self._start = self._end = 0

    def expect(self, steps: Sequence[Sequence[int]], wanted: Sequence[Sequence[bool]]) -> None:
        pass

    def _step(self, tokens: Sequence[int], *, logits: bool) -> None:
        count = len(tokens)
        if self._end + count > self._session.capacity:  # A long reply.
            state = self._read(0, self._end)
            self._session = self._open_session(self._end + max(count, self._end // 2))
            self._append(state, 0, self._end)
        batch = llama_cpp.llama_batch_init(count, 0, 1)
        try:
            batch.n_tokens = count
            for at, token in enumerate(tokens):
                batch.token[at], batch.pos[at], batch.n_seq_id[at] = token, self._end + at, 1
                batch.seq_id[at][0], batch.logits[at] = _PROMPT, logits and at == count - 1
            if status := llama_cpp.llama_decode(self._session.ctx, batch):
                raise KvgraftError(f"llama.cpp failed in a step, with status {status}: {native.cause()}")
        finally:
            llama_cpp.llama_batch_free(batch)
        self._start, self._end = self._end, self._end + count

    def advance(self, tokens: Sequence[int]) -> None:
        self._step(tokens, logits=self._stock)

    def run(self, tokens: Sequence[int]) -> ArrayLogits:
        self._step(tokens, logits=True)
        last = llama_cpp.llama_get_logits_ith(self._session.ctx, -1)
        return ArrayLogits(np.ctypeslib.as_array(last, (self._session.model.size,)).copy())

    def _read(self, start: int, end: int) -> Bytes:
        ctx, memory = self._session.ctx, self._session.memory
        llama_cpp.llama_memory_seq_cp(memory, _PROMPT, _PASSAGE, start, end)
        content = np.empty(llama_cpp.llama_state_seq_get_size(ctx, _PASSAGE), np.uint8)
        written = llama_cpp.llama_state_seq_get_data(ctx, _pointer(content), len(content), _PASSAGE)
        llama_cpp.llama_memory_seq_rm(memory, _PASSAGE, -1, -1)
        if not written or written != len(content):
            raise KvgraftError(f"llama.cpp did not give a step's state: {native.cause()}")
        return content

    def _append(self, content: Bytes, start: int, end: int) -> None:
        ctx, memory = self._session.ctx, self._session.memory
        read = llama_cpp.llama_state_seq_set_data(ctx, _pointer(content), len(content), _PASSAGE)
        first = llama_cpp.llama_memory_seq_pos_min(memory, _PASSAGE)
        last = llama_cpp.llama_memory_seq_pos_max(memory, _PASSAGE)
        fits = (read, first, last) == (len(content), start, end - 1)
        if fits:
            llama_cpp.llama_memory_seq_cp(memory, _PASSAGE, _PROMPT, -1, -1)
        llama_cpp.llama_memory_seq_rm(memory, _PASSAGE, -1, -1)
        if not fits:
            raise IntegrityError(
                f"the stored step at token {start:,} is not llama.cpp's state for that position"
            )

    def export(self, part: int) -> list[PendingChunk]:
        return ready_chunks([self._read(self._start, self._end)])

    def slots(self, plan: Sequence[StepPart], *, reuse: bool) -> list[Slot | None]:
        return [Slot(partial(self._keep, part)) for part in plan]

    def _keep(self, part: StepPart, chunks: Sequence[Bytes]) -> None:
        # Steps come in order, and they must: the bits change unless cells lie as a fresh run fills them.
        self._append(chunks[0] if len(chunks) == 1 else np.concatenate(chunks), self._end, part.end)
        self._end = part.end

    def resume(self, position: int) -> None:
        self._start = self._end = position
        llama_cpp.llama_memory_seq_rm(self._session.memory, _PROMPT, position, -1)

    def release(self) -> Session:
        return self._session
