"""Making tensors and changing their type. Activations are float32, whatever type the model asks for."""

import math
from typing import Any

import torch
from torch import Tensor

from kvgraft_worker.engines.portable.kernels import Kernels, NotPortable, widened
from kvgraft_worker.engines.portable.operators.table import OPERATORS, Operator, stands_in_for, wraps_each

NARROW = frozenset({torch.bfloat16, torch.float16})
_NAMED_TYPES = {
    "float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16,
    "long": torch.int64, "int": torch.int32, "byte": torch.uint8, "bool": torch.bool,
}  # fmt: skip


def unless_narrow(value: Any) -> Any:
    """Return a value as it is, but a bfloat16 or float16 tensor as float32."""
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW else value


def cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or dtype is x.dtype:
        return x
    if dtype in NARROW:
        return x.float()
    if dtype.is_floating_point and dtype.itemsize < 4:
        raise NotPortable(f"cast to {dtype}")
    if x.is_floating_point() and not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool):
        # Processors disagree about what does not fit, so it becomes the nearest that does, and NaN 0.
        limits = torch.iinfo(dtype)
        x = x.double().nan_to_num().clamp(limits.min, math.nextafter(limits.max + 1, 0))
    return x.to(dtype)


@stands_in_for("to type_as")
def _to(kernels: Kernels, x: Tensor, *targets: Any, **named: Any) -> Tensor:
    dtype = named.get("dtype")
    device = named.get("device")
    for target in targets:
        if isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, Tensor):
            dtype = target.dtype
            device = target.device
        elif not isinstance(target, bool):
            device = target
    moved = cast(x, dtype) if device is None else cast(x, dtype).to(device)
    return moved.clone() if named.get("copy") else moved


stands_in_for("type")(lambda kernels, x, dtype: _to(kernels, x, dtype=dtype))
for _name, _dtype in _NAMED_TYPES.items():
    stands_in_for(_name)(lambda kernels, x, dtype=_dtype: cast(x, dtype))


@wraps_each("""
    zeros ones empty full eye tensor scalar_tensor as_tensor zeros_like ones_like empty_like full_like
    new_zeros new_ones new_empty new_full new_tensor new
""")
def _making(function: Any) -> Operator:
    copies_its_argument = function in (torch.tensor, torch.as_tensor)

    def make(kernels: Kernels, *arguments: Any, **options: Any) -> Any:
        like = arguments[0] if arguments else None
        if (options.get("dtype") or getattr(like, "dtype", None)) in NARROW:
            options["dtype"] = torch.float32
        if copies_its_argument and isinstance(like, Tensor):
            arguments = (cast(like, options.get("dtype")), *arguments[1:])
        return function(*arguments, **options)

    return make


@stands_in_for("arange")
def _arange(kernels: Kernels, *bounds: Any, dtype: Any = None, device: Any = None, **named: Any) -> Tensor:
    """Count in float64, since torch's vector code would add the step in float32."""
    if len(bounds) == 1 and "end" not in named:
        bounds = (0, *bounds)
    given = {"start": 0, "step": 1, **dict(zip(("start", "end", "step"), bounds, strict=False)), **named}
    values = (given[name] for name in ("start", "end", "step"))
    start, end, step = (value.item() if isinstance(value, Tensor) else value for value in values)
    if not any(isinstance(value, float) for value in (start, end, step)):
        return cast(torch.arange(start, end, step, device=device), dtype)
    count = len(torch.arange(start, end, step, device="meta"))
    return cast(torch.arange(count, device=device).double() * step + start, dtype or torch.float32)


def _embedding(
    kernels: Kernels, ids: Tensor, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, **_: Any
) -> Tensor:
    if max_norm is not None:
        raise NotPortable("embedding with max_norm")
    return widened(torch.embedding(weight, ids))


OPERATORS[torch.nn.functional.embedding] = _embedding  # `torch.embedding` takes them in the other order.


@stands_in_for("dropout")
def _dropout(
    kernels: Kernels, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if training and p:
        raise NotPortable("dropout")
    return x


@stands_in_for("pad")
def _pad(kernels: Kernels, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return torch.nn.functional.pad(unless_narrow(x), *arguments, **options)
