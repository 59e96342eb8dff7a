"""Operators along dimensions: sums, norms, softmax and orders. A sum runs in row-major order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvgraft_worker.engines.portable.kernels import Kernels, NotPortable, widened
from kvgraft_worker.engines.portable.operators.casts import cast, unless_narrow
from kvgraft_worker.engines.portable.operators.elementwise import divide, one_zero
from kvgraft_worker.engines.portable.operators.table import Operator, stands_in_for, wraps_each

Dimensions = int | list[int] | tuple[int, ...] | None


def _listed(x: Tensor, dim: Dimensions) -> list[int]:
    if dim in (None, (), []) or not x.ndim:
        return list(range(x.ndim))
    assert dim is not None
    return sorted(each % x.ndim for each in ([dim] if isinstance(dim, int) else dim))


@stands_in_for("sum")
def total(
    kernels: Kernels,
    x: Tensor,
    dim: Dimensions = None,
    keepdim: bool = False,
    dtype: Any = None,
    axis: Any = None,
) -> Tensor:
    dim = dim if axis is None else axis
    x = cast(x, dtype)
    if not (x.is_floating_point() or x.is_complex()):
        return x.sum(dim, keepdim, dtype=dtype)
    if dim == -1 and keepdim:
        return kernels.sums(x)
    summed = _listed(x, dim)
    kept = [each for each in range(x.ndim) if each not in summed]
    kept_shape = [x.shape[each] for each in kept]
    rows = x.permute((*kept, *summed)).reshape(*kept_shape, math.prod(x.shape[each] for each in summed))
    with_ones = [1 if each in summed else size for each, size in enumerate(x.shape)]
    return kernels.sums(rows).view(with_ones if keepdim else kept_shape)


@stands_in_for("mean")
def mean(
    kernels: Kernels, x: Tensor, dim: Dimensions = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    sums = total(kernels, x, dim, keepdim, dtype)
    return divide(kernels, sums, x.numel() // max(sums.numel(), 1))


@stands_in_for("var")
def _variance(
    kernels: Kernels, x: Tensor, dim: Dimensions = None, unbiased: bool = True, keepdim: bool = False
) -> Tensor:
    if isinstance(dim, bool):
        return _variance(kernels, x, None, dim)
    centred = widened(x) - mean(kernels, x, dim, True)
    sums = total(kernels, centred * centred, dim, keepdim)
    return divide(kernels, sums, x.numel() // sums.numel() - unbiased)


@stands_in_for("cumsum")
def _running_sums(kernels: Kernels, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = cast(x, dtype)
    if not x.is_floating_point():
        return x.cumsum(dim, dtype=dtype)
    return kernels.sums(x.movedim(dim, -1), running=True).movedim(-1, dim).contiguous()


def _length(kernels: Kernels, x: Tensor, order: Any, dim: Dimensions, keepdim: bool) -> Tensor:
    x = widened(x)
    if order == 1:
        return total(kernels, x.abs(), dim, keepdim)
    if order not in (2, "fro"):
        raise NotPortable(f"norm of order {order}")
    return kernels.apply("sqrt", total(kernels, x * x, dim, keepdim))


@stands_in_for("norm vector_norm")
def _norm(
    kernels: Kernels, x: Tensor, p: Any = None, dim: Dimensions = None, keepdim: bool = False, **named: Any
) -> Tensor:
    order = named.get("ord", p)
    if order in (1, 2) and len(_listed(x, dim)) == 2:  # `linalg.norm` then means a matrix's norm.
        raise NotPortable("norm of a matrix")
    if named.get("out") is not None:
        raise NotPortable("norm with out")
    return _length(kernels, x, 2 if order is None else order, dim, keepdim)


@stands_in_for("normalize")
def _normalize(
    kernels: Kernels, x: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: Any = None
) -> Tensor:
    if out is not None:
        raise NotPortable("normalize with out")
    return divide(kernels, x, _length(kernels, x, p, dim, True).clamp_min(eps))


def _last_flattened(x: Tensor, shape: Sequence[int]) -> Tensor:
    return widened(x).flatten(-len(shape))


@stands_in_for("rms_norm")
def _rms_norm(
    kernels: Kernels, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    rows = _last_flattened(x, shape)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    normed = (rows * kernels.apply("rsqrt", mean(kernels, rows * rows, -1, True) + eps)).view(x.shape)
    return normed if weight is None else normed * widened(weight)


@stands_in_for("layer_norm")
def _layer_norm(
    kernels: Kernels,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    rows = _last_flattened(x, shape)
    normed = _rms_norm(kernels, (rows - mean(kernels, rows, -1, True)).view(x.shape), shape, weight, eps)
    return normed if bias is None else normed + widened(bias)


def _below_peak(x: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        raise NotPortable("softmax without a dimension")
    x = widened(x)
    return x - one_zero(x.amax(dim, keepdim=True))


@stands_in_for("softmax")
def _softmax(kernels: Kernels, x: Tensor, dim: int | None = None, dtype: Any = None, **_: Any) -> Tensor:
    weights = kernels.apply("exp", _below_peak(x, dim))
    return weights / total(kernels, weights, dim, True)


@stands_in_for("log_softmax")
def _log_softmax(kernels: Kernels, x: Tensor, dim: int | None = None, dtype: Any = None, **_: Any) -> Tensor:
    below = _below_peak(x, dim)
    return below - kernels.apply("log", total(kernels, kernels.apply("exp", below), dim, True))


@stands_in_for("logsumexp")
def _log_of_sum(kernels: Kernels, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    peak = one_zero(widened(x).amax(dim, keepdim=True)).nan_to_num(posinf=0.0, neginf=0.0)
    found = kernels.apply("log", total(kernels, kernels.apply("exp", widened(x) - peak), dim, True)) + peak
    return found if keepdim else found.squeeze(dim)


@wraps_each("max min amax amin cummax cummin")
def _extreme(function: Any) -> Operator:
    def apply(kernels: Kernels, x: Tensor, *arguments: Any, **options: Any) -> Any:
        found = function(one_zero(unless_narrow(x)), *map(unless_narrow, arguments), **options)
        return one_zero(found) if isinstance(found, Tensor) else found

    return apply


@stands_in_for("sort")
def _sort(kernels: Kernels, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """Sort, and leave equal items in the order of their indices."""
    return one_zero(unless_narrow(x)).sort(dim=dim, descending=descending, stable=True)


stands_in_for("argsort")(lambda *arguments, **options: _sort(*arguments, **options).indices)


@stands_in_for("topk")
def _top(
    kernels: Kernels, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    values, indices = (each.narrow(dim, 0, k).contiguous() for each in _sort(kernels, x, dim, largest))
    return torch.return_types.topk((values, indices))
