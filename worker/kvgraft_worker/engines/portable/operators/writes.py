"""Operators that write to chosen places of a tensor."""

from typing import Any

import torch
from torch import Tensor

from kvgraft_worker.engines.portable.kernels import Kernels, NotPortable
from kvgraft_worker.engines.portable.operators.casts import cast, unless_narrow
from kvgraft_worker.engines.portable.operators.elementwise import require_wide
from kvgraft_worker.engines.portable.operators.table import Operator, stands_in_for


def _as_item_of(x: Tensor, value: Tensor) -> Tensor:
    return cast(value, x.dtype).to(x.device, x.dtype)


def _require_written(read_back: Tensor, written: Tensor) -> None:
    """Refuse two different values for one place. On CUDA either could win."""
    if not ((read_back == written) | written.isnan()).all():
        raise NotPortable("write of different values to one place")


stands_in_for("copy_")(lambda kernels, x, source, non_blocking=False: x.copy_(_as_item_of(x, source)))


@stands_in_for("__setitem__")
def _set(kernels: Kernels, x: Tensor, where: Any, value: Any) -> None:
    if not isinstance(value, Tensor):
        x[where] = value
        return
    value = _as_item_of(x, value)
    x[where] = value
    if any(isinstance(index, Tensor | list) for index in (where if isinstance(where, tuple) else [where])):
        _require_written(x[where], value)


@stands_in_for("scatter_")
def _scatter(
    kernels: Kernels, x: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None
) -> Tensor:
    if not isinstance(src, Tensor):
        return x.scatter_(dim, index, value if src is None else src)
    src = _as_item_of(x, src[tuple(map(slice, index.shape))])
    _require_written(x.scatter_(dim, index, src).gather(dim, index), src)
    return x


@stands_in_for("index_copy_")
def _copy_to(kernels: Kernels, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    source = _as_item_of(x, source)
    _require_written(x.index_copy_(dim, index, source).index_select(dim, index), source)
    return x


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


@stands_in_for("scatter_add_")
def _scatter_add(kernels: Kernels, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Add in the row-major order of `index`."""
    if not x.is_floating_point():
        return x.scatter_add_(dim, index, src)
    places = torch.arange(x.numel(), device=x.device).view(x.shape).gather(dim, index)
    added = src[tuple(map(slice, index.shape))]
    return x.copy_(_add_at(kernels, x.flatten(), 0, places.flatten(), added.flatten()).view(x.shape))


def _on_a_copy(in_place: Operator) -> Operator:
    return lambda kernels, x, *rest, **named: in_place(kernels, unless_narrow(x).clone(), *rest, **named)


stands_in_for("scatter")(_on_a_copy(_scatter))
stands_in_for("scatter_add")(_on_a_copy(_scatter_add))
stands_in_for("index_copy")(_on_a_copy(_copy_to))
stands_in_for("index_add")(_on_a_copy(_add_at))
