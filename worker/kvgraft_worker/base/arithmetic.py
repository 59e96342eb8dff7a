"""The definition of `portable-1`. It is slow, and never changes: docs/portable.md states it in words.

It uses only operations that IEEE 754 rounds exactly, so numpy gives the same bits on every machine. Arrays
are float32, except in the `wide` functions. A constant beside an array is first rounded to the array's type.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

NAME = "portable-1"
KEY_BLOCK = 128

Array: TypeAlias = npt.NDArray[Any]
_LOWEST = np.finfo(np.float32).min
_LOG2_E = 1.4426950408889634
_LN_2 = 0.6931471805599453


def fused(a: Array | float, b: Array | float, c: Array | float) -> Array:
    """Return a * b + c, rounded once.

    The product is exact in float64, but the sum is not, and rounding twice can differ from rounding once.
    So an inexact sum is moved to whichever of its two neighbours has an odd last bit, which is never a tie.
    """
    wide_a, wide_b, addend = (np.asarray(x, np.float32).astype(np.float64) for x in (a, b, c))
    product = wide_a * wide_b
    total = np.asarray(product + addend)
    addends_part = total - product
    error = (product - (total - addends_part)) + (addend - addends_part)
    must_move = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)


def _chain(x: Array, weights: Array) -> Array:
    total = np.zeros((len(x), len(weights)), np.float32)
    for index in range(x.shape[1]):
        total = fused(x[:, index, None], weights[None, :, index], total)
    return total


def product(x: Array, weights: Array, bias: Array | None = None) -> Array:
    """Multiply x[row, index] by weights[output, index]. Adding +0 hides the sign of a sum that is zero."""
    return _chain(x, weights) + (np.float32(0) if bias is None else bias)


def running_sums(x: Array) -> Array:
    """Return the sum of each row up to each item. The last is the row's sum."""
    sums = [np.zeros(x.shape[:-1], np.float32)]
    for index in range(x.shape[-1]):
        sums.append(sums[-1] + x[..., index])
    return np.stack(sums[1:], axis=-1)


def _polynomial(x: Array, highest_first: Sequence[float]) -> Array:
    total = np.full_like(x, highest_first[0])
    for coefficient in highest_first[1:]:
        total = fused(total, x, coefficient)
    return total


def exp(x: Array) -> Array:
    rounder = 1.5 * 2**23 + 127
    n = fused(x, _LOG2_E, rounder) - np.float32(rounder)
    r = fused(n, 0.00021219444, fused(n, -0.693359375, x))
    series = _polynomial(r, (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1))
    scaled = np.ldexp(series, n.astype(np.int32))
    return np.select([x < -87, x > 88], [np.float32(0), np.float32(np.inf)], scaled)


def tanh(x: Array) -> Array:
    a = np.abs(x)
    near_zero = _polynomial(a * a, (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)) * a
    return np.asarray(np.copysign(np.where(a < 0.25, near_zero, 1 - 2 / (exp(a + a) + 1)), x))


def erf(x: Array) -> Array:
    a = np.abs(x)
    near_zero = _polynomial(a * a, (-1 / 1320, 1 / 216, -1 / 42, 1 / 10, -1 / 3, 1)) * a * 1.1283791670955126
    t = 1 / fused(a, 0.3275911, 1)  # Abramowitz and Stegun's formula 7.1.26.
    tail = _polynomial(t, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592))
    return np.asarray(np.copysign(np.where(a < 0.5, near_zero, 1 - tail * t * exp(-(a * a))), x))


def wide_exp(x: Array) -> Array:
    inside = np.clip(x, -700, 700)
    n = np.rint(inside * _LOG2_E)
    r = inside - n * _LN_2
    series = np.ones_like(x)
    for term in range(12, 0, -1):
        series = 1 + series * r * (1 / term)
    return np.select([x < -700, x > 700], [0, np.inf], np.ldexp(series, n.astype(np.int32)))


def wide_log(x: Array) -> Array:
    fraction, exponent = np.frexp(x)
    is_small = fraction < 0.75
    fraction = np.where(is_small, fraction * 2, fraction)
    s = (fraction - 1) / (fraction + 1)
    series = np.zeros_like(x)
    for term in range(21, 0, -2):
        series = series * (s * s) + 1 / term
    found = (exponent - is_small) * _LN_2 + 2 * s * series
    return np.select([x == 0, x < 0, x == np.inf], [-np.inf, np.nan, np.inf], found)


def wide_sine(x: Array, quarter_turns: int = 0) -> Array:
    """Return the sine of x and some more quarter turns. Past 2^26 it is NaN."""
    n = np.rint(x * 0.6366197723675814) + 0
    r = (x - n * 1.5707963109016418) - n * 1.5893254773528196e-08
    sine = np.ones_like(x)
    cosine = np.ones_like(x)
    for term in range(14, 0, -2):
        sine = 1 - sine * (r * r) * (1 / (term * (term + 1)))
        cosine = 1 - cosine * (r * r) * (1 / (term * (term - 1)))
    quarter = (n.astype(np.int64) + quarter_turns) % 4
    return np.where(np.abs(x) <= 2**26, np.choose(quarter, [sine * r, cosine, -(sine * r), -cosine]), np.nan)


def power(x: Array, exponents: Array) -> Array:
    found = wide_exp(exponents.astype(np.float64) * wide_log(x.astype(np.float64)))
    return np.where(exponents == 0, 1, found).astype(np.float32)


def _rounded_once(wide: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: wide(x.astype(np.float64)).astype(np.float32)


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "exp": exp,
    "tanh": tanh,
    "erf": erf,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "silu": lambda x: x / (1 + exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + erf(x * 0.7071067811865476)),
    "gelu_tanh": lambda x: 0.5 * x * (1 + tanh(fused(0.044715 * x * x, x, x) * 0.7978845608028654)),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "log": _rounded_once(wide_log),
    "log1p": _rounded_once(lambda x: np.where(x * x < 1e-16, x, wide_log(1 + x))),
    "expm1": _rounded_once(lambda x: np.where(x * x < 1e-16, x, wide_exp(x) - 1)),
    "sin": _rounded_once(wide_sine),
    "cos": _rounded_once(lambda x: wide_sine(x, 1)),
}


def attend(
    query: Array,
    keys: Array,
    values: Array,
    position: int,
    scale: float,
    cap: float = 0,
    sink: float | None = None,
) -> Array:
    """Return one head's output for one query, from just the keys that it sees. The first is at `position`."""
    peak = np.array([_LOWEST if sink is None else sink], np.float32)
    weight = np.array([0 if sink is None else 1], np.float32)
    total = np.zeros(values.shape[1], np.float32)
    for start in range(-(position % KEY_BLOCK), len(keys), KEY_BLOCK):
        block = slice(max(start, 0), start + KEY_BLOCK)
        scores = _chain(query[None] * np.float32(scale), keys[block])[0]
        if cap:
            scores = tanh(scores / np.float32(cap)) * np.float32(cap)
        block_peak = scores.max(initial=_LOWEST, keepdims=True)
        weights = exp(scores - block_peak)
        new_peak = np.maximum(peak, block_peak)
        earlier_share = exp(peak - new_peak)
        block_share = exp(block_peak - new_peak)
        weight = fused(running_sums(weights)[-1], block_share, weight * earlier_share)
        total = fused(_chain(weights[None], values[block].T)[0], block_share, total * earlier_share)
        peak = new_peak
    return (total + 0) / weight
