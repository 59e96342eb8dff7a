"""What a model keeps in its cache, found by running it. A model that is not understood is refused."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from transformers import cache_utils
from transformers.cache_utils import DynamicLayer

from kvgraft.errors import UnsupportedModel
from kvgraft.formats.manifest import ITEM_SIZES, ROWS, Part, Tensor
from kvgraft_worker.engines.torch.tensors import dtype_name
from kvgraft_worker.engines.transformers.cache import Pair, RecordingCache
from kvgraft_worker.engines.transformers.layers import ALIGNMENT, Spec, snapshot_state

# Exact classes, since a subclass may hold state that we would not restore. Older transformers lack some.
_KNOWN = {
    getattr(cache_utils, name, None)
    for name in (
        "DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer",
        "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
        "DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer",
    )
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class GroupLayout:
    """The layers of one kind and the tensors of their state, which make one part of a step."""

    kind: Literal["full", "window", "recurrent", "compressed"]
    span: int | None
    """The tokens in a window, or in one compressed row."""
    specs: Sequence[Spec]
    can_grow_in_place: bool

    def part(self) -> Part:
        if self.kind == "compressed":  # Opaque, since a manifest's tensors have a row for each token.
            return Part(0, f"compressed.{self.span}", "append", None, ())
        tensors = tuple(
            Tensor(f"layers.{s.layer}.{s.field}", dtype_name(s.dtype), s.shape) for s in self.specs
        )
        return Part(0, self.kind, "snapshot" if self.kind == "recurrent" else "append", self.span, tensors)


def _can_grow_in_place(spec: Spec, layer: Any) -> bool:
    """Tell whether a layer's rows can live in a larger buffer.

    Kernels may sum in another order at another alignment, so each head must start as stock's does.
    """
    return type(layer) is DynamicLayer and spec.shape[2] * spec.dtype.itemsize % ALIGNMENT == 0


def check_classes(cache: RecordingCache, model: str) -> None:
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _KNOWN or getattr(layer, "sliding_window", 2) < 2:
            name = type(layer).__name__
            raise UnsupportedModel(
                f"{model} cannot be grafted exactly: layer {index} keeps its state in a {name}"
            )


def maker_of(layer: Any) -> Callable[[], Any]:
    """Return a function that makes an empty layer like this one."""
    options = {name: getattr(layer, name, None) for name in ("sliding_window", "number_of_states")}
    kind: Callable[..., Any] = type(layer)
    return partial(kind, **{name: value for name, value in options.items() if value})


def discover(
    cache: RecordingCache, recorded: list[tuple[int, Pair]], rows: int, model: str
) -> list[GroupLayout]:
    """Read a model's groups from a cache whose last step had `rows` tokens.

    Layers that share another's state are in none.
    """
    updates = dict(recorded)
    if len(updates) != len(recorded):
        raise UnsupportedModel(f"{model} cannot be grafted exactly: it updates a cache layer twice in a pass")
    groups: dict[tuple[Any, int | None], list[Spec]] = defaultdict(list)
    layer: Any
    for index, layer in enumerate(cache.layers):
        for field, state in snapshot_state(layer).items():
            groups["recurrent", None].append(
                Spec(index, field, state.dtype, tuple(state.shape[1:]), state.device)
            )
        for name, state in getattr(layer, "compressed_states", {}).items():
            span = (cache.group_sizes or {}).get((index, name))
            if not span or state.ndim != 3:
                raise UnsupportedModel(f"{model} cannot be grafted exactly: its {name} is not a run of rows")
            groups["compressed", span].append(
                Spec(index, name, state.dtype, (ROWS, state.shape[2]), state.device)
            )
        if index in updates:
            window = getattr(layer, "sliding_window", None)
            for field, new in zip(("keys", "values"), updates[index], strict=True):
                if new is None or new.ndim != 4 or new.shape[::2] != (1, rows) or not new.numel():
                    raise UnsupportedModel(
                        f"{model} cannot be grafted exactly: its {field} are not a row a token"
                    )
                spec = Spec(index, field, new.dtype, (new.shape[1], ROWS, new.shape[3]), new.device)
                groups["window" if window else "full", window].append(spec)
    if not groups:
        raise UnsupportedModel(f"{model} cannot be grafted: it keeps nothing in a transformers cache")
    for spec in (spec for specs in groups.values() for spec in specs):
        if dtype_name(spec.dtype) not in ITEM_SIZES:
            raise UnsupportedModel(f"{model} cannot be grafted: its state has the dtype {spec.dtype}")
    return [
        GroupLayout(kind, span, specs, all(_can_grow_in_place(s, cache.layers[s.layer]) for s in specs))
        for (kind, span), specs in groups.items()
    ]
