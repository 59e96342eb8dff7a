"""One rank's paged cache. Blocks are copied whole, so a kernel's order within them does not matter."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kvgraft.errors import UnsupportedModel
from kvgraft.formats.manifest import ITEM_SIZES, ROWS, Part, Tensor
from kvgraft_worker.engines.torch.device_writer import DeviceWriter, Region
from kvgraft_worker.engines.torch.tensors import dtype_name

# Indexing is not implemented for every float type, and must not touch a NaN's bits.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Pages:
    def __init__(self, caches: Mapping[str, torch.Tensor], config: Any) -> None:
        """`config` is vLLM's `KVCacheConfig`, with one group."""
        spec = config.kv_cache_groups[0].kv_cache_spec
        self.block_size: int = spec.block_size
        # A layer that shares another's cache stores nothing.
        distinct = {cache.data_ptr(): name for name, cache in sorted(caches.items(), reverse=True)}
        self.names = sorted(distinct.values())
        self._dtypes = [dtype_name(caches[name].dtype) for name in self.names]
        # A kernel may cut each of the scheduler's blocks into several of its own.
        self._layers = [
            caches[name].view(_INTEGERS[caches[name].itemsize]).unflatten(0, (config.num_blocks, -1))
            for name in self.names
        ]
        self.device = self._layers[0].device
        self._block_bytes = sum(layer[0].nbytes for layer in self._layers)
        for layer, dtype in zip(self._layers, self._dtypes, strict=True):
            whole = layer[0].nbytes == spec.page_size_bytes and not layer[0].numel() % self.block_size
            if not whole or dtype not in ITEM_SIZES:
                raise UnsupportedModel(
                    f"kvgraft does not support this cache in vLLM: padded or packed {dtype}"
                )

    def part(self, rank: int) -> Part:
        tensors = (
            Tensor(name, dtype, (ROWS, layer[0].numel() // self.block_size))
            for name, dtype, layer in zip(self.names, self._dtypes, self._layers, strict=True)
        )
        return Part(rank, "blocks", "append", None, tuple(tensors))

    def read(self, blocks: Sequence[int], writer: DeviceWriter) -> bytes:
        chunks = list(writer.export([layer[list(blocks)] for layer in self._layers]))
        return b"".join(piece.data for pending in chunks for piece in pending())

    def region(self, blocks: Sequence[int], skip: int) -> Region:
        """A step's blocks, but for the first `skip`, which others may be reading."""

        def split(flat: torch.Tensor) -> None:
            index = torch.tensor(blocks[skip:], device="cpu").to(self.device, non_blocking=True)
            for layer in self._layers:
                size = layer[0].nbytes * len(blocks)
                given, flat = flat[:size].view(layer.dtype).view(len(blocks), *layer.shape[1:]), flat[size:]
                layer[index] = given[skip:]

        return Region(self.device, len(blocks) * self._block_bytes, split)
