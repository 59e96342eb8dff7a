"""One group's paged cache on one rank. Blocks are copied whole, whatever a kernel's order within them."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from kvgraft.base import moves
from kvgraft.base.digest import Bytes
from kvgraft.base.moves import Content, Move
from kvgraft.errors import UnsupportedModel
from kvgraft.formats.manifest import ITEM_SIZES, ROWS, Part, Tensor
from kvgraft_worker.base.engine import PendingChunk
from kvgraft_worker.engines.torch.device_writer import DeviceWriter, Region
from kvgraft_worker.engines.torch.tensors import dtype_name
from kvgraft_worker.engines.vllm import cache_specs, groups
from kvgraft_worker.engines.vllm.groups import NO_BLOCK, CacheGroup

# Indexing is not implemented for every float type, and must not touch a NaN's bits.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Pages:
    """One cache group's memory in vLLM, read and written a block at a time.

    `_layers` has each layer's cache as integers, with the block as its first dimension.
    """

    def __init__(self, caches: Mapping[str, torch.Tensor], group: CacheGroup, blocks: int) -> None:
        """View `caches`, the group's layers, each of which has this many `blocks`."""
        self.group = group
        # A layer that shares another's cache stores nothing.
        distinct = {cache.data_ptr(): name for name, cache in sorted(caches.items(), reverse=True)}
        self.names = sorted(distinct.values())
        self.dtypes = [dtype_name(caches[name].dtype) for name in self.names]
        # A kernel may cut each of the scheduler's blocks into several of its own.
        self._layers = [
            caches[name].view(_INTEGERS[caches[name].itemsize]).unflatten(0, (blocks, -1))
            for name in self.names
        ]
        self.device = self._layers[0].device
        self._block_bytes = sum(layer[0].nbytes for layer in self._layers)
        self.in_host_memory = self.device.type == "cpu" and all(t[0].is_contiguous() for t in self._layers)
        """Whether each block is one run of it, so that `write` works."""

    def require_sizes(self, sizes: Mapping[str, int]) -> None:
        """Refuse a cache whose views hold less than vLLM says a block has, since state would be left out."""
        for name, layer, dtype in zip(self.names, self._layers, self.dtypes, strict=True):
            in_rows = self.group.mode == "snapshot" or not layer[0].numel() % self.group.block_size
            if layer[0].nbytes != sizes[name] or not in_rows or dtype not in ITEM_SIZES:
                raise UnsupportedModel(f"kvgraft does not support this cache in vLLM: packed {dtype}")

    def part(self, rank: int, label: str) -> Part:
        def shape(count: int) -> tuple[int, ...]:
            return (count,) if self.group.mode == "snapshot" else (ROWS, count // self.group.block_size)

        tensors = (
            Tensor(name, dtype, shape(layer[0].numel()))
            for name, dtype, layer in zip(self.names, self.dtypes, self._layers, strict=True)
        )
        return Part(rank, label, self.group.mode, self.group.window, tuple(tensors))

    def _index(self, blocks: Sequence[int]) -> torch.Tensor:
        return torch.tensor(blocks, device="cpu").to(self.device, non_blocking=True)

    def copy_of(self, blocks: Sequence[int]) -> list[torch.Tensor]:
        """Copy some blocks of each layer, on the device. Leading ones that are `NO_BLOCK` come as zeros."""
        index = self._index(blocks)
        copies = [layer.index_select(0, index) for layer in self._layers]
        if absent := blocks.count(NO_BLOCK):
            for copy in copies:
                copy[:absent] = 0
        return copies

    def read_later(self, blocks: Sequence[int], writer: DeviceWriter) -> list[PendingChunk]:
        """Start copying blocks to the host. They may change as soon as this returns."""
        return list(writer.export(self.copy_of(blocks)))

    def read(self, blocks: Sequence[int], writer: DeviceWriter) -> bytes:
        return b"".join(piece.data for pending in self.read_later(blocks, writer) for piece in pending())

    def clear(self, blocks: Sequence[int]) -> None:
        index = self._index(blocks)
        for layer in self._layers:
            layer.index_fill_(0, index, 0)

    def broadcast(self, blocks: Sequence[int], ranks: Any) -> None:
        """Give all of vLLM's group of `ranks` the first one's blocks. Each must call this, in one order."""
        index = self._index(blocks)
        for layer in self._layers:
            content = layer.index_select(0, index).contiguous()
            ranks.broadcast(content.view(torch.uint8), src=0)
            layer[index] = content

    @cached_property
    def _host_blocks(self) -> list[Bytes]:
        return [layer.flatten(1).view(torch.uint8).numpy() for layer in self._layers]

    def write(self, blocks: Sequence[int], skip: int, content: Sequence[Bytes]) -> None:
        """Write what `region` covers in one copy on this thread.

        torch's threads would wait for cores that are hashing.
        """
        targets = [
            layer[block] if number >= skip else np.empty_like(layer[block])
            for layer in self._host_blocks
            for number, block in enumerate(blocks)
        ]
        moves.mover.copy(Move(Content.of(content), targets))

    def region(self, blocks: Sequence[int], skip: int) -> Region:
        """Return the region of a step's blocks, less the first `skip`, which are in use or not needed."""

        def split(flat: torch.Tensor) -> None:
            index = self._index(blocks[skip:])
            for layer in self._layers:
                size = layer[0].nbytes * len(blocks)
                given = flat[:size].view(layer.dtype).view(len(blocks), *layer.shape[1:])
                flat = flat[size:]
                layer[index] = given[skip:]

        return Region(self.device, len(blocks) * self._block_bytes, split)


def of_groups(caches: Mapping[str, torch.Tensor], config: Any, drafts: Set[str] = frozenset()) -> list[Pages]:
    """Return the pages of each group in `config`, which is vLLM's `KVCacheConfig`, that this rank has.

    Groups overlay one memory, and a block is one group's at a time. The layers named in `drafts` come last.
    """
    owners = {name for tensor in config.kv_cache_tensors for name in tensor.layers}
    found = []
    for group in groups.of(config):
        native = config.kv_cache_groups[group.table]
        owned = {name for name in native.layer_names if name in owners}
        if owned & drafts and not group.keeps_every_block:
            raise UnsupportedModel(f"kvgraft does not support draft layers in vLLM whose cache is {group}")
        # A stored layout names, of the layers that share a cache, the first by name.
        alone = len(config.kv_cache_groups) == 1 and cache_specs.has_one_spec(native)
        of_the_model = (set(caches) if alone else owned) - drafts
        for names, kind in ((of_the_model, group), (owned & drafts, replace(group, is_draft=True))):
            if names:
                found.append(Pages({name: caches[name] for name in names}, kind, config.num_blocks))
                sizes = {name: cache_specs.of_layer(native, name).real_page_size_bytes for name in names}
                found[-1].require_sizes(sizes)
    return sorted(found, key=lambda pages: pages.group.is_draft)


def parts(pages: Sequence[Pages], rank: int) -> tuple[Part, ...]:
    def label(group: CacheGroup) -> str:
        kind = "draft" if group.is_draft else "blocks"
        return f"{kind} {group.table}" if group.table else kind

    return tuple(each.part(rank, label(each.group)) for each in pages)
