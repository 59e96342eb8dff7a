"""How far two copies of a step's blocks are from each other.

The drift of a head in a block is the mean of |a - b| ÷ (|a| + |b|) over its items. It is 0 for equal items
and about 0.7 for unrelated ones. Each item counts alike, so a few large keys cannot hide wrong values.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvgraft_worker.engines.vllm.grafting.messages import Drift
from kvgraft_worker.engines.vllm.pages import Pages

_HEADS = 2
"""The dimension of a layer's copy that has its heads, after the block and the kernel's own block."""


def _attention_heads(copy: torch.Tensor, dtype: str, cache_dtype: str) -> torch.Tensor:
    if dtype == "uint8":  # vLLM keeps 8-bit floats as plain bytes.
        dtype = "float8_e5m2" if "e5m2" in cache_dtype else "float8_e4m3fn"
    return copy.movedim(_HEADS, 1).flatten(2).flatten(0, 1).contiguous().view(getattr(torch, dtype))


def _recurrent_heads(copy: torch.Tensor, spec: Any) -> Iterator[torch.Tensor]:
    rest = copy.flatten().view(torch.uint8)
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        state = rest[:size].clone().view(dtype)
        rest = rest[size:]
        # A convolution's state has no heads, and may end in rows that only speculation uses.
        yield state.view(shape[0] if len(shape) > 2 else 1, -1)


def _of_heads(computed: torch.Tensor, loaded: torch.Tensor) -> torch.Tensor:
    """Return the greatest drift of any head. Each row of the two is a head."""
    ours = computed.float()
    theirs = loaded.float()
    scale = ours.abs() + theirs.abs()
    apart = ((ours - theirs).abs() / scale).nan_to_num(nan=1)
    apart = apart.masked_fill((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)
    drift = (apart.sum(1) / (scale != 0).sum(1).clamp(min=1)).max()
    return torch.where(scale.ne(0).any(), drift, 1)  # Two empty layers only show that both were missed.


def between(
    pages: Pages,
    computed: Sequence[torch.Tensor],
    loaded: Sequence[torch.Tensor],
    spec: Any,
    cache_dtype: str,
) -> Drift:
    """Compare two results of `pages.copy_of`. `spec` is vLLM's for the group."""
    by_layer = []
    for dtype, *pair in zip(pages.dtypes, computed, loaded, strict=True):
        if pages.group.mode == "snapshot":
            states = zip(*(_recurrent_heads(copy, spec) for copy in pair), strict=True)
            by_layer.append(torch.stack([_of_heads(*state) for state in states]).max())
        else:
            by_layer.append(_of_heads(*(_attention_heads(copy, dtype, cache_dtype) for copy in pair)))
    amount, layer = max(zip(torch.stack(by_layer).tolist(), pages.names, strict=True))
    return Drift(amount, layer)
