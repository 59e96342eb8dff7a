"""vLLM's cache groups: layers that share a block table. Each is a part of an artifact, on each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvgraft.errors import InvalidInput
from kvgraft_worker.engines.vllm import cache_specs

NO_BLOCK = 0
"""What a block table holds where a window has moved on."""

_SELF_CONTAINED = ("NONE", "FP8_PER_TENSOR")
"""Other kinds of quantisation may keep their scales in a page's padding."""


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers of one kind, which share a block table in vLLM and make one part of a step."""

    mode: Literal["append", "snapshot"]
    window: int | None
    block_size: int
    """A step must be a multiple of it."""
    table: int = 0
    """Which of a request's block tables it uses."""
    is_draft: bool = False
    """Whether these are draft layers, whose rows are stored one step late: see `draft_layers.py`."""

    @property
    def keeps_every_block(self) -> bool:
        return self.mode == "append" and self.window is None

    @property
    def has_one_block(self) -> bool:
        """Whether a request has a single block, which each pass overwrites."""
        return self.mode == "snapshot" and self.block_size == 1

    def blocks_of(self, tables: Sequence[Sequence[int]], start: int, end: int) -> tuple[int, ...]:
        """Return the blocks that are stored as the step from `start` to `end`, given a request's tables.

        A recurrent layer's block has that step's state only while the request has got just that far.
        """
        table = tables[self.table]
        size = self.block_size
        if self.mode == "snapshot":
            return (table[0 if self.has_one_block else end // size - 1],)
        if not self.is_draft:
            return tuple(table[start // size : end // size])
        if not start:
            return (NO_BLOCK,) * (end // size)
        return tuple(table[(2 * start - end) // size : start // size])

    def __str__(self) -> str:
        if self.mode == "snapshot":
            return "recurrent"
        return f"{f'window {self.window}' if self.window else 'full'}/{self.block_size}"


def _trouble(spec: Any) -> str | None:
    quantisation = spec.kv_quant_mode.name
    troubles = {
        "not causal": getattr(spec, "non_causal", False),
        "compressed across tokens": spec.tokens_per_state != 1,
        f"{quantisation} in padded pages": spec.page_size_padded and quantisation not in _SELF_CONTAINED,
    }
    return next((name for name, found in troubles.items() if found), None)


def _group(group: Any, table: int) -> CacheGroup:
    """Return what one of vLLM's groups is, or raise if its cache cannot be stored."""
    kind = cache_specs.kind_of(group)
    if group.host_resident or not group.enable_kv_transfer:
        raise cache_specs.unsupported("partly kept outside the device")
    if isinstance(kind, cache_specs.Recurrent):
        return CacheGroup("snapshot", None, kind.block_size if kind.is_filed_by_block else 1, table)
    for spec in cache_specs.of_layers(group):
        if trouble := _trouble(spec):
            raise cache_specs.unsupported(trouble)
    return CacheGroup("append", kind.window, kind.block_size, table)


def of(cache: Any) -> list[CacheGroup]:
    """Return the groups of a cache, which is vLLM's `KVCacheConfig`."""
    return [_group(group, table) for table, group in enumerate(cache.kv_cache_groups) if group.layer_names]


def require_whole_blocks(step: int, block_size: int) -> None:
    if step % block_size:
        nearest = -(-step // block_size) * block_size
        raise InvalidInput(
            f"kvgraft's step of {step} is no multiple of vLLM's block size, {block_size}: deposit with "
            f'--step {nearest}, and give the connector "step": {nearest}'
        )
