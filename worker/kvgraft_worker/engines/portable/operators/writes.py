"""Operators that write to chosen places of a tensor."""

from typing import Any

import torch
from torch import Tensor

from kvgraft_worker.engines.portable.kernels import Kernels, NotPortable
from kvgraft_worker.engines.portable.operators.casts import cast, unless_narrow
from kvgraft_worker.engines.portable.operators.elementwise import require_wide
from kvgraft_worker.engines.portable.operators.table import Operator, stands_in_for, wraps_each


@stands_in_for("__setitem__")
def _set(kernels: Kernels, x: Tensor, where: Any, value: Any) -> None:
    x[where] = cast(value, x.dtype).to(x.dtype) if isinstance(value, Tensor) else value


@wraps_each("scatter scatter_")
def _scattering(function: Any) -> Operator:
    def scatter(kernels: Kernels, x: Tensor, *arguments: Any, **options: Any) -> Any:
        if options.get("reduce"):
            raise NotPortable("scatter that reduces")
        named = {name: unless_narrow(value) for name, value in options.items()}
        return function(x, *map(unless_narrow, arguments), **named)

    return scatter


@stands_in_for("index_add_")
def _add_at(kernels: Kernels, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Add in the order of `index`. CUDA's own adds come in any order, and flush subnormals."""
    require_wide(x)
    source = unless_narrow(source)
    while len(index):
        order = index.argsort(stable=True)
        in_order = index[order]
        is_first = torch.cat([in_order.new_ones(1, dtype=torch.bool), in_order[1:] != in_order[:-1]])
        places = in_order[is_first].long()
        x.index_copy_(dim, places, x.index_select(dim, places) + source.index_select(dim, order[is_first]))
        later = order[~is_first]
        index = index[later]
        source = source.index_select(dim, later)
    return x


stands_in_for("index_add")(
    lambda kernels, x, *rest, **named: _add_at(kernels, unless_narrow(x).clone(), *rest, **named)
)


@stands_in_for("scatter_add_")
def _scatter_add(kernels: Kernels, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Add in the row-major order of `index`."""
    if not x.is_floating_point():
        return x.scatter_add_(dim, index, src)
    places = torch.arange(x.numel(), device=x.device).view(x.shape).gather(dim, index)
    added = src[tuple(map(slice, index.shape))]
    return x.copy_(_add_at(kernels, x.flatten(), 0, places.flatten(), added.flatten()).view(x.shape))
