"""How each kind of cache layer is exported and restored. Layers of one kind make one part of a step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from kvgraft.digest import Bytes
from kvgraft.manifest import ROWS
from kvgraft_worker.base.engine import Slot
from kvgraft_worker.engines.torch.tensors import copied_bytes, flat_bytes
from kvgraft_worker.engines.transformers.buffers import Buffers, Labels
from kvgraft_worker.engines.transformers.cache import GrowingLayer, Pair

ALIGNMENT = 64
_CAPACITY_STEP = 256


@dataclass(frozen=True, slots=True)
class Spec:
    """One tensor of one layer's state, without its batch dimension."""

    layer: int
    field: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device

    def sized(self, rows: int) -> tuple[int, ...]:
        return tuple(rows if n == ROWS else n for n in self.shape)

    def size(self, rows: int) -> int:
        return math.prod(self.sized(rows)) * self.dtype.itemsize

    def staging(self, rows: int) -> torch.Tensor:
        return torch.empty(
            self.sized(rows), dtype=self.dtype, device="cpu", pin_memory=self.device.type == "cuda"
        )


class Group(ABC):
    """The layers of one kind, in one context."""

    def __init__(self, specs: Sequence[Spec], layers: list[Any]) -> None:
        self._specs = specs
        self._layers = layers
        self._kept: dict[int, list[torch.Tensor]] = {}
        """Verified tensors on the host, by the position at which their step ends."""

    @abstractmethod
    def export(self, recorded: Mapping[int, Pair], start: int, rows: int) -> list[Bytes]: ...

    @abstractmethod
    def resume(self, position: int) -> None: ...

    def before_step(self, position: int) -> None:  # noqa: B027
        """The model is about to write from `position` on."""

    def release(self, position: int) -> None:  # noqa: B027
        """The caller takes the cache, which has `position` rows, and may do anything to it."""

    def slot(self, start: int, rows: int, label: object) -> Slot:
        tensors = [spec.staging(rows) for spec in self._specs]
        return Slot([flat_bytes(t) for t in tensors], lambda: self._keep(start, rows, tensors))

    def _keep(self, start: int, rows: int, tensors: list[torch.Tensor]) -> None:
        self._kept[start + rows] = tensors


class Rows(Group):
    """Attention in stock layers, which keep all their rows or, with a window, the last `window - 1`."""

    def export(self, recorded: Mapping[int, Pair], start: int, rows: int) -> list[Bytes]:
        return [copied_bytes(recorded[spec.layer][spec.field == "values"]) for spec in self._specs]

    def resume(self, position: int) -> None:
        steps: list[list[torch.Tensor]] = []
        end = position
        while end in self._kept:
            steps.insert(0, self._kept.pop(end))
            end -= steps[0][0].shape[1]
        self._kept.clear()
        for spec in self._specs[::2]:
            # Each layer's staged rows are let go as it is filled, so the state is never held twice.
            keys, values = (torch.cat([step.pop(0) for step in steps], 1)[None] for _ in range(2))
            layer = self._layers[spec.layer]
            layer.update(keys.to(spec.device), values.to(spec.device))
            if layer.is_sliding:
                layer.cumulative_length = position


class RowsInPlace(Group):
    """Full attention, in one buffer for each device. On the CPU, chunks are decoded straight into it."""

    def __init__(
        self, specs: Sequence[Spec], layers: list[Any], capacity: int, host: Buffers | None, private: bool
    ) -> None:
        """Without `host`, every device is treated as an accelerator.

        Unless the cache is `private`, someone such as a hook may keep it and alter it later.
        """
        super().__init__(specs, layers)
        self._tensors: dict[Spec, torch.Tensor] = {}
        self._heads: list[Any] = []
        self._labels = Labels()
        # Rounded up, so that the next prompt on the same context finds its rows where they are.
        capacity += -capacity % _CAPACITY_STEP
        for device in dict.fromkeys(spec.device for spec in specs):
            here = [spec for spec in specs if spec.device == device]
            offsets = list(accumulate((spec.size(capacity) for spec in here), initial=0))
            array = None
            if host and device.type == "cpu":
                array, self._labels = host.take(offsets[-1], (here, capacity) if private else object())
            memory = (
                torch.empty(offsets[-1], dtype=torch.uint8, device=device)
                if array is None
                else torch.from_numpy(array)
            )
            for spec, start, end in zip(here, offsets, offsets[1:], strict=False):
                self._tensors[spec] = memory[start:end].view(spec.dtype).view(1, *spec.sized(capacity))
                if array is not None:
                    self._heads.append(array[start:end].reshape(spec.shape[0], -1))
        self._direct = len(self._heads) == len(specs)
        for keys, values in zip(specs[::2], specs[1::2], strict=True):
            layers[keys.layer] = GrowingLayer((self._tensors[keys], self._tensors[values]))

    def before_step(self, position: int) -> None:
        self._labels.forget(position)

    def release(self, position: int) -> None:
        self._labels.forget()
        # A reused buffer still has rows of an earlier prompt, and saving a view saves its whole buffer.
        for tensor in self._tensors.values():
            tensor[:, :, position:] = 0

    def _views(self, start: int, rows: int) -> list[Bytes]:
        views: list[Bytes] = []
        for spec, heads in zip(self._specs, self._heads, strict=True):
            width = spec.shape[2] * spec.dtype.itemsize
            views.extend(heads[:, start * width : (start + rows) * width])
        return views

    def export(self, recorded: Mapping[int, Pair], start: int, rows: int) -> list[Bytes]:
        if self._direct:
            return self._views(start, rows)
        return [copied_bytes(self._tensors[spec][:, :, start : start + rows]) for spec in self._specs]

    def slot(self, start: int, rows: int, label: object) -> Slot:
        if not self._direct:
            return super().slot(start, rows, label)
        if self._labels.holds(start, start + rows, label):
            return Slot((), filled=True)
        self._labels.forget(start, start + rows)
        return Slot(
            self._views(start, rows), lambda: self._labels.note(start, start + rows, label), lasting=True
        )

    def _keep(self, start: int, rows: int, tensors: list[torch.Tensor]) -> None:
        for spec, tensor in zip(self._specs, tensors, strict=True):
            self._tensors[spec][0, :, start : start + rows].copy_(tensor)

    def resume(self, position: int) -> None:
        for device in {spec.device for spec in self._specs if spec.device.type != "cpu"}:
            # The copies were made on other threads, whose stream may not be the model's.
            torch.get_device_module(device).synchronize(*([device] if device.type == "cuda" else []))
        for spec in self._specs[::2]:
            self._layers[spec.layer].show(position)


def recurrent_state(layer: Any) -> dict[str, torch.Tensor]:
    """All that a recurrent or convolutional layer holds, by field."""
    found = {f"conv.{i}": state for i, state in layer.conv_states.items() if state is not None}
    found |= {f"recurrent.{i}": state for i, state in layer.recurrent_states.items() if state is not None}
    return {**found, "position": layer.cumulative_length_linear.view(1, 1)} if found else {}


class Snapshots(Group):
    """Recurrent and convolutional layers, whose whole state is replaced at each step."""

    def export(self, recorded: Mapping[int, Pair], start: int, rows: int) -> list[Bytes]:
        return [copied_bytes(recurrent_state(self._layers[s.layer])[s.field]) for s in self._specs]

    def resume(self, position: int) -> None:
        for spec, tensor in zip(self._specs, self._kept[position], strict=True):
            layer, state = self._layers[spec.layer], tensor[None].to(spec.device)
            kind, _, index = spec.field.partition(".")
            if kind == "conv":
                layer.update_conv_state(state, int(index))
            elif kind == "recurrent":
                layer.update_recurrent_state(state, int(index))
            else:
                layer.cumulative_length_linear.fill_(int(tensor))
        self._kept.clear()
