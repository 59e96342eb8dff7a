"""One group's paged cache on one rank. Blocks are copied whole, whatever a kernel's order within them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from kvgraft.base import moves
from kvgraft.base.digest import Bytes
from kvgraft.base.moves import Content, Move
from kvgraft.errors import UnsupportedModel
from kvgraft.formats.manifest import ITEM_SIZES, ROWS, Part, Tensor
from kvgraft_worker.engines.torch.device_writer import DeviceWriter, Region
from kvgraft_worker.engines.torch.tensors import dtype_name
from kvgraft_worker.engines.vllm import groups
from kvgraft_worker.engines.vllm.groups import CacheGroup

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
        self._dtypes = [dtype_name(caches[name].dtype) for name in self.names]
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
        for name, layer, dtype in zip(self.names, self._layers, self._dtypes, strict=True):
            in_rows = self.group.mode == "snapshot" or not layer[0].numel() % self.group.block_size
            if layer[0].nbytes != sizes[name] or not in_rows or dtype not in ITEM_SIZES:
                raise UnsupportedModel(f"kvgraft does not support this cache in vLLM: packed {dtype}")

    def part(self, rank: int, label: str) -> Part:
        def shape(count: int) -> tuple[int, ...]:
            return (count,) if self.group.mode == "snapshot" else (ROWS, count // self.group.block_size)

        tensors = (
            Tensor(name, dtype, shape(layer[0].numel()))
            for name, dtype, layer in zip(self.names, self._dtypes, self._layers, strict=True)
        )
        return Part(rank, label, self.group.mode, self.group.window, tuple(tensors))

    def read(self, blocks: Sequence[int], writer: DeviceWriter) -> bytes:
        chunks = list(writer.export([layer[list(blocks)] for layer in self._layers]))
        return b"".join(piece.data for pending in chunks for piece in pending())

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
            index = torch.tensor(blocks[skip:], device="cpu").to(self.device, non_blocking=True)
            for layer in self._layers:
                size = layer[0].nbytes * len(blocks)
                given = flat[:size].view(layer.dtype).view(len(blocks), *layer.shape[1:])
                flat = flat[size:]
                layer[index] = given[skip:]

        return Region(self.device, len(blocks) * self._block_bytes, split)


def of_groups(caches: Mapping[str, torch.Tensor], config: Any) -> list[Pages]:
    """Return the pages of each group in `config`, which is vLLM's `KVCacheConfig`.

    Groups overlay one memory, and a block is one group's at a time.
    """
    owners = {name for tensor in config.kv_cache_tensors for name in tensor.layers}
    found = []
    for native, group in zip(config.kv_cache_groups, groups.of(config), strict=True):
        # A stored layout names, of the layers that share a cache, the first by name.
        alone = len(config.kv_cache_groups) == 1 and not hasattr(native.kv_cache_spec, "kv_cache_specs")
        names = list(caches) if alone else [name for name in native.layer_names if name in owners]
        found.append(Pages({name: caches[name] for name in names}, group, config.num_blocks))
        found[-1].require_sizes(
            {name: groups.layer_spec(native, name).real_page_size_bytes for name in names}
        )
    return found


def parts(pages: Sequence[Pages], rank: int) -> tuple[Part, ...]:
    return tuple(each.part(rank, f"blocks {n}" if n else "blocks") for n, each in enumerate(pages))
