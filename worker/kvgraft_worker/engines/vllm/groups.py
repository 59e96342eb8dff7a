"""vLLM's cache groups: layers that share a block table. Each is a part of an artifact, on each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvgraft.errors import InvalidInput, UnsupportedModel

NO_BLOCK = 0
"""What a block table holds where a window has moved on."""

# By exact class: a subclass keeps its state in another way.
_WINDOWS = {
    "FullAttentionSpec": None,
    "MLAAttentionSpec": None,
    "SlidingWindowSpec": "sliding_window",
    "ChunkedLocalAttentionSpec": "attention_chunk_size",
}
_SELF_CONTAINED = ("NONE", "FP8_PER_TENSOR")
"""Other kinds of quantisation may keep their scales in a page's padding."""


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers of one kind, which share a block table in vLLM and make one part of a step."""

    mode: Literal["append", "snapshot"]
    window: int | None
    block_size: int
    """A step must be a multiple of it."""

    @property
    def keeps_every_block(self) -> bool:
        return self.mode == "append" and self.window is None

    def blocks_of(self, table: Sequence[int], start: int, end: int) -> tuple[int, ...]:
        """Return the blocks of the step from `start` to `end`.

        A recurrent layer has only the state after the last step that the table covers.
        """
        if self.mode == "snapshot":
            return (table[-1],)
        return tuple(table[start // self.block_size : end // self.block_size])

    def __str__(self) -> str:
        if self.mode == "snapshot":
            return "recurrent"
        return f"{f'window {self.window}' if self.window else 'full'}/{self.block_size}"


def layer_spec(group: Any, layer: str) -> Any:
    """Return vLLM's spec of one layer. Within a group, layers may differ in their heads."""
    return getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(layer, group.kv_cache_spec)


def _trouble(spec: Any) -> str | None:
    kind = type(spec).__name__
    if kind == "MambaSpec":
        return None
    if kind not in _WINDOWS:
        return f"a {kind}"
    quantisation = spec.kv_quant_mode.name
    troubles = {
        "not causal": getattr(spec, "non_causal", False),
        "compressed across tokens": spec.tokens_per_state != 1,
        f"{quantisation} in padded pages": spec.page_size_padded and quantisation not in _SELF_CONTAINED,
    }
    return next((name for name, found in troubles.items() if found), None)


def _group(group: Any) -> CacheGroup:
    specs = list(getattr(group.kv_cache_spec, "kv_cache_specs", {0: group.kv_cache_spec}).values())
    kept_apart = (
        "partly kept outside the device" if group.host_resident or not group.enable_kv_transfer else None
    )
    if trouble := next(filter(None, map(_trouble, specs)), kept_apart):
        raise UnsupportedModel(f"kvgraft does not support this model in vLLM: its cache is {trouble}")
    spec = specs[0]
    if type(spec).__name__ == "MambaSpec":
        # With its prefix cache on, vLLM files recurrent state at the ends of blocks.
        return CacheGroup("snapshot", None, 1 if spec.mamba_cache_mode == "none" else spec.block_size)
    window = _WINDOWS[type(spec).__name__]
    return CacheGroup("append", getattr(spec, window) if window else None, spec.block_size)


def of(cache: Any) -> list[CacheGroup]:
    """Return the groups of a cache, which is vLLM's `KVCacheConfig`."""
    return [_group(group) for group in cache.kv_cache_groups]


def require_whole_blocks(step: int, block_size: int) -> None:
    if step % block_size:
        nearest = -(-step // block_size) * block_size
        raise InvalidInput(
            f"kvgraft's step of {step} is no multiple of vLLM's block size, {block_size}: deposit with "
            f'--step {nearest}, and give the connector "step": {nearest}'
        )
