"""Operators on each item. torch adds, subtracts and multiplies as IEEE 754 says, so it still does those."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvgraft_worker.base import arithmetic
from kvgraft_worker.engines.portable.kernels import Kernels, NotPortable, widened
from kvgraft_worker.engines.portable.operators.casts import NARROW, unless_narrow
from kvgraft_worker.engines.portable.operators.table import (
    OPERATORS,
    Operator,
    stands_in_for,
    torch_functions,
    wraps_each,
)

_FLOAT32 = torch.float32
_MOST_REPEATED_POWER = 4
_PRODUCTS = set(torch_functions("mul __mul__ __rmul__ multiply"))


def _complex_product(a: Any, b: Any) -> Tensor:
    """Multiply by parts, since torch fuses them on some processors."""
    if not all(isinstance(each, Tensor) and each.is_complex() for each in (a, b)):
        whole, factor = (a, b) if isinstance(a, Tensor) and a.is_complex() else (b, a)
        return torch.complex(whole.real * factor, whole.imag * factor)
    return torch.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@wraps_each("""
    add __add__ __radd__ sub __sub__ __rsub__ subtract mul __mul__ __rmul__ multiply
    eq ne lt le gt ge greater greater_equal less less_equal not_equal
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__
""")
def _rounded_once(function: Any) -> Operator:
    is_product = function in _PRODUCTS

    def apply(kernels: Kernels, a: Any, b: Any, alpha: float = 1) -> Any:
        # This is most of a model's operators, so the usual case comes first.
        if getattr(a, "dtype", None) is not _FLOAT32 or getattr(b, "dtype", _FLOAT32) is not _FLOAT32:
            a = unless_narrow(a)
            b = unless_narrow(b)
            if is_product and any(isinstance(each, Tensor) and each.is_complex() for each in (a, b)):
                return _complex_product(a, b)
        return function(a, b if alpha == 1 else b * alpha)

    return apply


def require_wide(target: Tensor) -> Tensor:
    if target.dtype in NARROW or target.is_complex():
        raise NotPortable(f"arithmetic in place on {target.dtype}")
    return target


@wraps_each("add_ __iadd__ sub_ __isub__ mul_ __imul__")
def _rounded_once_in_place(function: Any) -> Operator:
    def apply(kernels: Kernels, a: Tensor, b: Any, alpha: float = 1) -> Any:
        b = unless_narrow(b)
        return function(require_wide(a), b if alpha == 1 else b * alpha)

    return apply


def _beside(value: Any, other: Tensor) -> Tensor:
    """Return a number as a tensor on another's device. CUDA would multiply by a number's reciprocal."""
    if isinstance(value, Tensor):
        return unless_narrow(value).to(other.device)  # type: ignore[no-any-return]
    return torch.full(
        (), value, dtype=torch.float64 if other.dtype is torch.float64 else _FLOAT32, device=other.device
    )


def _are_whole(*values: Any) -> bool:
    return not any(v.is_floating_point() if isinstance(v, Tensor) else isinstance(v, float) for v in values)


@stands_in_for("div divide true_divide __truediv__")
def divide(kernels: Kernels, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode and _are_whole(a, b):
        return torch.div(a, b, rounding_mode=rounding_mode)
    if rounding_mode:
        raise NotPortable("division of floats that rounds to a whole number")
    if not isinstance(a, Tensor) or not a.ndim:
        a = _beside(a, b if isinstance(b, Tensor) else a)
    if a.is_complex() or (isinstance(b, Tensor) and b.is_complex()):
        raise NotPortable("complex division")
    return torch.div(unless_narrow(a), _beside(b, a))


stands_in_for("__rtruediv__ __rdiv__")(lambda kernels, a, b: divide(kernels, b, a))
stands_in_for("reciprocal")(lambda kernels, x: divide(kernels, 1.0, x))
stands_in_for("floor_divide __floordiv__")(partial(divide, rounding_mode="floor"))


@wraps_each("remainder __mod__ __rfloordiv__ bincount unique unique_consecutive diff histc")
def _of_whole_numbers(function: Any) -> Operator:
    def apply(kernels: Kernels, *arguments: Any, **options: Any) -> Any:
        if not _are_whole(*arguments, *options.values()):
            raise NotPortable(f"{function.__name__} of floats")
        return function(*arguments, **options)

    return apply


def one_zero(x: Tensor) -> Tensor:
    """Make -0 into +0. Processors differ over which of the two is the larger."""
    return x + 0.0 if x.is_floating_point() else x


@wraps_each("clamp clip clamp_min clamp_max maximum minimum nan_to_num")
def _choosing(function: Any) -> Operator:
    def apply(kernels: Kernels, *arguments: Any, **options: Any) -> Tensor:
        named = {name: unless_narrow(value) for name, value in options.items()}
        return one_zero(function(*map(unless_narrow, arguments), **named))

    return apply


@stands_in_for("relu")
def relu(kernels: Kernels, x: Tensor, inplace: bool = False) -> Tensor:
    found = one_zero(torch.relu(widened(x)))
    return x.copy_(found) if inplace else found


stands_in_for("round")(lambda kernels, x: x.round())
stands_in_for("where")(lambda kernels, *arguments: torch.where(*map(unless_narrow, arguments)))


@stands_in_for("pow __pow__")
def power(kernels: Kernels, x: Any, exponent: Any) -> Tensor:
    if _are_whole(x, exponent):
        return torch.pow(x, exponent)
    if not isinstance(exponent, Tensor):
        if exponent in range(1, _MOST_REPEATED_POWER + 1):
            x = widened(x)
            return x.clone() if exponent == 1 else math.prod([x] * (int(exponent) - 1), start=x)  # type: ignore[no-any-return]
        if exponent in (0.5, -0.5):
            return kernels.apply("sqrt" if exponent > 0 else "rsqrt", x)
    like = x if isinstance(x, Tensor) else exponent
    x, exponent = torch.broadcast_tensors(widened(_beside(x, like)), widened(_beside(exponent, like)))
    is_whole = exponent == exponent.floor()
    is_odd = is_whole & (exponent * 0.5 != (exponent * 0.5).floor())
    found = kernels.apply("power", torch.where(is_whole, x.abs(), x), exponent)
    return torch.where(is_odd & x.signbit(), -found, found)


stands_in_for("__rpow__")(lambda kernels, exponent, x: power(kernels, x, exponent))
stands_in_for("square")(lambda kernels, x: power(kernels, x, 2))


def _function(name: str, kernels: Kernels, x: Tensor, inplace: bool = False) -> Tensor:
    found = kernels.apply(name, x)
    return x.copy_(found) if inplace else found


for _name in arithmetic.FUNCTIONS.keys() - {"gelu", "gelu_tanh"}:
    stands_in_for(_name)(partial(_function, _name))


@stands_in_for("gelu")
def _gelu(kernels: Kernels, x: Tensor, approximate: str = "none") -> Tensor:
    return kernels.apply("gelu" if approximate == "none" else "gelu_tanh", x)


@stands_in_for("softplus")
def _softplus(kernels: Kernels, x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    x = widened(x)
    smooth = divide(kernels, kernels.apply("log1p", kernels.apply("exp", x * beta)), beta)
    return torch.where(x * beta > threshold, x, smooth)


stands_in_for("logsigmoid")(lambda kernels, x: -_softplus(kernels, -x))


@stands_in_for("polar")
def _polar(kernels: Kernels, length: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(length * kernels.apply("cos", angle), length * kernels.apply("sin", angle))


def _in_place(name: str) -> None:
    """Define the operator `name_` as `name`, and then a copy."""
    operator = OPERATORS[getattr(Tensor, name)]
    stands_in_for(f"{name}_")(
        lambda kernels, x, *rest, **named: require_wide(x).copy_(operator(kernels, x, *rest, **named))
    )


for _name in ("div", "clamp", "clamp_min", "clamp_max", "pow", "exp", "sqrt", "rsqrt", "sigmoid", "tanh"):
    _in_place(_name)
OPERATORS[Tensor.__itruediv__] = OPERATORS[Tensor.div_]
