"""How vLLM describes a group of its cache, in one form for every release that kvgraft supports.

Up to 0.34 the class of a layer's spec says both how its bytes lie and which blocks are kept. From 0.35 the
spec has only the layout, and the group names a manager, which decides what is kept. Classes are compared by
exact name, since a subclass keeps its state in another way.
"""

from dataclasses import dataclass
from typing import Any

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.engines.vllm import version

_FIRST_WITH_MANAGERS = (0, 35)
# Each kind of attention, and the attribute that has the size of its window.
_WINDOW_BY_SPEC = {
    "FullAttentionSpec": None,
    "MLAAttentionSpec": None,
    "SlidingWindowSpec": "sliding_window",
    "ChunkedLocalAttentionSpec": "attention_chunk_size",
}
_WINDOW_BY_MANAGER = {
    "FullAttentionManager": None,
    "SlidingWindowManager": "sliding_window",
    "ChunkedLocalAttentionManager": "attention_chunk_size",
}
_LAYOUTS_BY_MANAGER = {
    "FullAttentionManager": ("AttentionSpec", "MLAAttentionSpec"),
    "SlidingWindowManager": ("AttentionSpec",),
    "ChunkedLocalAttentionManager": ("AttentionSpec",),
    "MambaManager": ("MambaSpec",),
}


@dataclass(frozen=True, slots=True)
class Attention:
    """Layers that keep state for each token, or with a `window`, only for that many of the last."""

    block_size: int
    window: int | None


@dataclass(frozen=True, slots=True)
class Recurrent:
    """Layers that keep one state for all tokens."""

    block_size: int
    is_filed_by_block: bool
    """Whether vLLM keeps the state at the ends of blocks, as it does for its prefix cache."""


def has_one_spec(group: Any) -> bool:
    """Return whether vLLM gives one spec for the whole group, and none for each layer."""
    return version.series() < _FIRST_WITH_MANAGERS and not hasattr(group.kv_cache_spec, "kv_cache_specs")


def of_layer(group: Any, layer: str) -> Any:
    """Return vLLM's spec of one layer. Within a group, layers may differ in their heads."""
    if has_one_spec(group):
        return group.kv_cache_spec
    holder = group if version.series() >= _FIRST_WITH_MANAGERS else group.kv_cache_spec
    return holder.kv_cache_specs[layer]


def of_layers(group: Any) -> list[Any]:
    return [of_layer(group, layer) for layer in group.layer_names]


def kind_of(group: Any) -> Attention | Recurrent:
    """Return what a group keeps, or refuse a kind of cache that kvgraft does not know."""
    if version.series() >= _FIRST_WITH_MANAGERS:
        return _kind_by_manager(group)
    return _kind_by_spec(group)


def _kind_by_spec(group: Any) -> Attention | Recurrent:
    specs = of_layers(group)
    for spec in specs:
        if _class_name(spec) not in (*_WINDOW_BY_SPEC, "MambaSpec"):
            raise unsupported(f"a {_class_name(spec)}")
    first = specs[0]
    if _class_name(first) == "MambaSpec":
        return Recurrent(first.block_size, is_filed_by_block=first.mamba_cache_mode != "none")
    window = _WINDOW_BY_SPEC[_class_name(first)]
    return Attention(first.block_size, getattr(first, window) if window else None)


def _kind_by_manager(group: Any) -> Attention | Recurrent:
    manager = group.manager_cls.__name__
    params = group.manager_config.params
    if manager not in _LAYOUTS_BY_MANAGER:
        raise unsupported(f"kept by a {manager}")
    for spec in of_layers(group):
        if _class_name(spec) not in _LAYOUTS_BY_MANAGER[manager]:
            raise unsupported(f"a {_class_name(spec)} kept by a {manager}")
    if manager == "MambaManager":
        return Recurrent(group.block_size, is_filed_by_block=params.enable_prefix_caching)
    if not group.prefix_cacheable:
        raise unsupported("rebuilt after each hit")
    window = _WINDOW_BY_MANAGER[manager]
    return Attention(group.block_size, getattr(params, window) if window else None)


def _class_name(spec: Any) -> str:
    return type(spec).__name__


def unsupported(trouble: str) -> UnsupportedModel:
    return UnsupportedModel(f"kvgraft does not support this model in vLLM: its cache is {trouble}")
