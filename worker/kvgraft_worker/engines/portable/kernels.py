"""The four kernels, as functions of tensors. They check each shape, since a kernel trusts its job."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.engines.portable.jobs import ATTENTION, FUNCTIONS, MAP, PRODUCT, SUMS, TYPES, Processor

MOST_VALUE_SIZE = 512
_FLOAT32 = torch.float32
_FUNCTION_NUMBERS = {name: number for number, name in enumerate(FUNCTIONS)}


class NotPortable(UnsupportedModel):
    """An operator, or a use of one, that portable arithmetic does not define."""

    def __init__(self, operator: str) -> None:
        super().__init__(f"portable arithmetic has no {operator}")
        self.operator = operator


@dataclass(frozen=True, slots=True)
class Visibility:
    """Which keys each query sees: a run that ends at its own."""

    position: int = 0
    """Of the first key that attention is given."""
    first_visible: Tensor | None = None
    """For each query, as an int64 index into those keys. None means 0."""


def widened(x: Tensor) -> Tensor:
    """Return a tensor as float32, which changes no value of a narrower float."""
    if x.dtype is _FLOAT32:
        return x
    if x.dtype is torch.float64 or x.is_complex():
        raise NotPortable(f"arithmetic in {x.dtype}")
    return x.to(_FLOAT32)


def _dense(x: Tensor) -> Tensor:
    return (x if x.dtype is _FLOAT32 else widened(x)).contiguous()


def _type_of(tensor: Tensor) -> int:
    number = TYPES.get(tensor.dtype)
    if number is None or type(tensor) not in (Tensor, torch.nn.Parameter):
        raise NotPortable(f"product with a {type(tensor).__name__} of {tensor.dtype}")
    return number


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


class Kernels:
    """One device's kernels. Every output is a new contiguous float32 tensor."""

    def __init__(self, processor: Processor) -> None:
        self.name = processor.name
        self._run = processor.run

    def linear(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply x[..., depth] by weights[output, depth], which are read where they lie."""
        x = _dense(x)
        outputs, depth = weights.shape
        *leading, x_depth = x.shape
        if bias is not None:
            bias = _dense(bias)
            _require(bias.shape == (outputs,) and bias.device == x.device, x, bias)
        _require(x_depth == depth and weights.device == x.device, x, weights)
        out = x.new_empty((*leading, outputs))
        self._multiply(out, x, weights, bias, (1, math.prod(leading), outputs, depth, 0, depth))
        return out

    def batched(self, x: Tensor, weights: Tensor) -> Tensor:
        """Multiply x[batch, row, depth] by weights[batch, output, depth]."""
        x = _with_dense_rows(widened(x))
        batches, outputs, depth = weights.shape
        _require(x.shape[::2] == (batches, depth) and weights.device == x.device, x, weights)
        out = x.new_empty((batches, x.shape[1], outputs))
        self._multiply(out, x, weights, None, (*out.shape, depth, *x.stride()[:2]))
        return out

    def _multiply(
        self, out: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, sizes: tuple[int, ...]
    ) -> None:
        if 0 in sizes[:4]:
            out.zero_()
            if bias is not None:
                out += bias
            return
        strides = weights.stride()
        if 1 not in strides[-2:]:
            weights = weights.clone(memory_format=torch.contiguous_format)
            strides = weights.stride()
        self._run(PRODUCT, (out, x, weights, bias), (*sizes, *(0, *strides)[-3:], _type_of(weights)))

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visibility: Visibility,
        scale: float,
        cap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend with [head, row, item] tensors, and return [query, head, item]."""
        if k.dtype is not v.dtype:
            k = widened(k)
            v = widened(v)
        q, k, v = _with_dense_rows(widened(q)), _with_dense_rows(k), _with_dense_rows(v)
        heads, queries, key_size = q.shape
        key_heads, keys, value_size = v.shape
        _require(k.shape == (key_heads, keys, key_size) and q.device == k.device == v.device, q, k, v)
        _require(heads % key_heads == 0 and 0 < queries <= keys, q, k)
        if value_size > MOST_VALUE_SIZE:
            raise NotPortable(f"attention with values of over {MOST_VALUE_SIZE} items")
        first = visibility.first_visible
        if first is not None:
            first = first.to(q.device, torch.int64).contiguous()
            _require(first.shape == (queries,), q, first)
        if sinks is not None:
            sinks = _dense(sinks)
            _require(sinks.numel() == heads and sinks.device == q.device, q, sinks)
        out = q.new_empty((queries, heads, value_size))
        sizes = (heads, key_heads, queries, keys, key_size, value_size)
        strides = (*q.stride()[:2], *k.stride()[:2], *v.stride()[:2])
        numbers = (*sizes, *strides, _type_of(k), visibility.position, scale, cap)
        self._run(ATTENTION, (out, q, k, v, first, sinks), numbers)
        return out

    def apply(self, function: str, x: Tensor, exponents: Tensor | None = None) -> Tensor:
        """Apply a function to each item. `power` takes exponents of the same shape."""
        x = _dense(x)
        if exponents is not None:
            exponents = _dense(exponents)
            _require(exponents.shape == x.shape and exponents.device == x.device, x, exponents)
        out = x.new_empty(x.shape)
        if count := x.numel():
            self._run(MAP, (out, x, exponents), (_FUNCTION_NUMBERS[function], count))
        return out

    def sums(self, x: Tensor, *, running: bool = False) -> Tensor:
        """Sum along the last dimension, which is kept: as one item, or as the `running` sums."""
        x = _dense(x)
        *leading, length = x.shape
        out = x.new_empty((*leading, length if running else 1))
        if not x.numel():
            return out.zero_()
        self._run(SUMS, (out, x), (math.prod(leading), length, running))
        return out


def _require(fits: bool, *tensors: Tensor) -> None:
    if not fits:
        described = ", ".join(f"{list(tensor.shape)} on {tensor.device}" for tensor in tensors)
        raise ValueError(f"these tensors do not go together: {described}")
