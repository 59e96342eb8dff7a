"""The engine and the context for `model`, as docs/adding-an-engine.md describes them."""

import hashlib
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from kvgraft_worker.engine_api import (
    ROWS,
    ArrayLogits,
    Bytes,
    Context,
    Origin,
    Part,
    PendingChunk,
    Ring,
    Slot,
    StepPart,
    Tensor,
    Value,
    processor,
    ready_chunks,
)

from .model import HEAD_SIZE, HEADS, LAYERS, POSITIONS, VOCABULARY, Cache, Model


class NumpyContext:
    """One prompt's cache, and the rows of the step that was last run, which `export` returns."""

    def __init__(self, model: Model) -> None:
        self.ring = Ring(0)
        self._model = model
        self._cache = Cache()
        self._last_step = slice(0)

    def expect(self, steps: Sequence[Sequence[int]], wanted: Sequence[Sequence[bool]]) -> None:
        pass

    def advance(self, tokens: Sequence[int]) -> None:
        self.run(tokens)

    def run(self, tokens: Sequence[int]) -> ArrayLogits:
        self._last_step = slice(self._cache.length, self._cache.length + len(tokens))
        return ArrayLogits(self._model.step(self._cache, tokens))

    def export(self, part: int) -> list[PendingChunk]:
        # The cache's axes are in the layout's order, so one row-major copy is the whole part.
        return ready_chunks([self._cache.state[..., self._last_step, :].flatten().view(np.uint8)])

    def slots(self, plan: Sequence[StepPart], *, reuse: bool) -> list[Slot | None]:
        return [Slot(partial(self._keep, item)) for item in plan]

    def _keep(self, item: StepPart, chunks: Sequence[Bytes]) -> None:
        rows = self._cache.state[..., item.start : item.end, :]
        rows[:] = np.concatenate(chunks).view(np.float32).reshape(rows.shape)

    def resume(self, position: int) -> None:
        self._cache.length = position

    def release(self) -> Cache:
        return self._cache


class NumpyEngine:
    """Describes a model and the layout of its state, and opens a context for each prompt."""

    origin = Origin(model="a random numpy transformer")
    vocabulary = VOCABULARY
    stop_tokens: Collection[int] = ()
    context_length = POSITIONS
    context_limit = "the model's context"

    def __init__(self, model: Model) -> None:
        self._model = model
        tensors = tuple(
            Tensor(f"layers.{layer}.{name}", "float32", (HEADS, ROWS, HEAD_SIZE))
            for layer in range(LAYERS)
            for name in ("keys", "values")
        )
        self.layout: tuple[Part, ...] = (
            Part(rank=0, group="full", mode="append", window=None, tensors=tensors),
        )

    def describe(self, *, thorough: bool = False) -> dict[str, Value]:
        weights = hashlib.sha256(b"".join(weight.tobytes() for weight in self._model.weights.values()))
        vendor, extensions = processor()
        machine = {"numpy": np.__version__, "cpu_vendor": vendor, "cpu_extensions": extensions}
        return {"engine": "numpy", "weights": weights.hexdigest(), **machine}

    def changed(self, *, careful: bool) -> bool:
        return False  # The weights are read-only.

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()

    def drop_kept_state(self) -> None:
        pass

    def open(self, capacity: int, *, stock: bool = False) -> Context:
        return NumpyContext(self._model)
