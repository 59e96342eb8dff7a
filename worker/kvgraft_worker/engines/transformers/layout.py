"""What a model keeps in its cache, found by running it. A model that is not understood is refused."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from kvgraft.errors import UnsupportedModel
from kvgraft.formats.manifest import ITEM_SIZES, ROWS, Part, Tensor
from kvgraft_worker.engines.torch.tensors import dtype_name
from kvgraft_worker.engines.transformers.cache import Pair, RecordingCache
from kvgraft_worker.engines.transformers.layers import ALIGNMENT, Spec, recurrent_state

# Exact classes: a subclass may hold state that we would not restore.
_KINDS = {
    DynamicLayer: "full",
    DynamicSlidingWindowLayer: "window",
    LinearAttentionLayer: "recurrent",
    getattr(cache_utils, "DummyLayer", None): "",  # Older transformers have none.
}


@dataclass(frozen=True, slots=True)
class GroupLayout:
    kind: str
    window: int | None
    specs: Sequence[Spec]

    def part(self) -> Part:
        tensors = tuple(
            Tensor(f"layers.{s.layer}.{s.field}", dtype_name(s.dtype), s.shape) for s in self.specs
        )
        return Part(0, self.kind, "snapshot" if self.kind == "recurrent" else "append", self.window, tensors)

    @property
    def can_grow_in_place(self) -> bool:
        """Kernels may sum in another order at another alignment, so each head must start as stock's does."""
        return self.kind == "full" and all(s.shape[2] * s.dtype.itemsize % ALIGNMENT == 0 for s in self.specs)


def check_classes(cache: RecordingCache, model: str) -> None:
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _KINDS or getattr(layer, "sliding_window", 2) < 2:
            name = type(layer).__name__
            raise UnsupportedModel(
                f"{model} cannot be grafted exactly: layer {index} keeps its state in a {name}"
            )


def discover(
    cache: RecordingCache, recorded: list[tuple[int, Pair]], rows: int, model: str
) -> list[GroupLayout]:
    """From a cache that has run one step of `rows` tokens. Layers that share another's state have none."""
    updates = dict(recorded)
    if len(updates) != len(recorded):
        raise UnsupportedModel(f"{model} cannot be grafted exactly: it updates a cache layer twice in a pass")
    groups: dict[tuple[str, int | None], list[Spec]] = defaultdict(list)
    layer: Any
    for index, layer in enumerate(cache.layers):
        kind = _KINDS[type(layer)]
        if kind == "recurrent":
            for field, state in recurrent_state(layer).items():
                groups[kind, None].append(
                    Spec(index, field, state.dtype, tuple(state.shape[1:]), state.device)
                )
        elif index in updates:
            for field, new in zip(("keys", "values"), updates[index], strict=True):
                if new is None or new.ndim != 4 or new.shape[::2] != (1, rows) or not new.numel():
                    raise UnsupportedModel(
                        f"{model} cannot be grafted exactly: its {field} are not a row a token"
                    )
                spec = Spec(index, field, new.dtype, (new.shape[1], ROWS, new.shape[3]), new.device)
                groups[kind, getattr(layer, "sliding_window", None)].append(spec)
    if not groups:
        raise UnsupportedModel(f"{model} cannot be grafted: it keeps nothing in a transformers cache")
    for spec in (spec for specs in groups.values() for spec in specs):
        if dtype_name(spec.dtype) not in ITEM_SIZES:
            raise UnsupportedModel(f"{model} cannot be grafted: its state has the dtype {spec.dtype}")
    return [GroupLayout(kind, window, specs) for (kind, window), specs in groups.items()]
