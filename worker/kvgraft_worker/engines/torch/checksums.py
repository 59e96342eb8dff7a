"""Checksums of tensors, at about the speed of memory. They notice an edit, and name nothing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeVar

import torch
import xxhash

from kvgraft.base import parallel
from kvgraft_worker.engines.torch.tensors import flat_bytes

Name = TypeVar("Name")

_WORTH_THREADS = 32 << 20
_ROW = 4096
_BLOCK = _ROW << 12
"""The words that a device sums at once, with 128 MiB for their products."""


@cache
def _keys(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(1 << 62, (_ROW,), generator=generator, device="cpu") * 2 + 1
    return keys.to(device)


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Order a tensor's dimensions by stride, so that a transposed weight is read and not copied."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order)


def keyed_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Return a sum for each row of words, computed on the tensor's own device.

    Each word is multiplied by a key for its column. Plain sums would miss values that change places or signs.
    """
    flat = _in_memory_order(tensor).contiguous().view(-1)
    octets = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    words = octets if len(octets) % 4 or octets.storage_offset() % 4 else octets.view(torch.int32)
    keys = _keys(tensor.device)
    whole = len(words) // _ROW * _ROW
    sums = [(block.view(-1, _ROW) * keys).sum(1) for block in words[:whole].split(_BLOCK)]
    rest = words[whole:]
    return torch.cat([*sums, (rest * keys[: len(rest)]).sum(0, keepdim=True)])


def _of_host_tensors(tensors: Sequence[tuple[Name, torch.Tensor]]) -> dict[Name, bytes]:
    contents = ((name, flat_bytes(_in_memory_order(tensor))) for name, tensor in tensors)
    return {name: xxhash.xxh3_128_digest(content.data) for name, content in contents}


def _of_device_tensors(tensors: Mapping[Name, torch.Tensor]) -> dict[Name, bytes]:
    """Return the checksums of tensors on one device, which is waited for once."""
    sums = [keyed_sums(tensor) for tensor in tensors.values()]
    on_host = torch.cat(sums).cpu().split([len(each) for each in sums])
    return _of_host_tensors(list(zip(tensors, on_host, strict=True)))


def of_each(tensors: Mapping[Name, torch.Tensor]) -> dict[Name, bytes]:
    """Return each tensor's checksum, which is equal for equal contents. Empty tensors are left out."""
    by_device: dict[torch.device, dict[Name, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.numel() and tensor.layout == torch.strided and not tensor.is_meta:
            by_device[tensor.device][name] = tensor
    on_host = list(by_device.pop(torch.device("cpu"), {}).items())
    found: dict[Name, bytes] = {}
    for on_device in by_device.values():
        found |= _of_device_tensors(on_device)
    if sum(tensor.nbytes for _, tensor in on_host) < _WORTH_THREADS:
        return found | _of_host_tensors(on_host)
    for share in parallel.ordered(_of_host_tensors, _even_shares(on_host), parallel.cores()):
        found |= share
    return found


def _even_shares(tensors: Sequence[tuple[Name, torch.Tensor]]) -> list[list[tuple[Name, torch.Tensor]]]:
    """Deal tensors into one share for each core, each with about as many bytes."""
    shares: list[list[tuple[Name, torch.Tensor]]] = [[] for _ in range(parallel.cores())]
    sizes = [0] * len(shares)
    for name, tensor in sorted(tensors, key=lambda named: -named[1].nbytes):
        smallest = sizes.index(min(sizes))
        shares[smallest].append((name, tensor))
        sizes[smallest] += tensor.nbytes
    return shares
