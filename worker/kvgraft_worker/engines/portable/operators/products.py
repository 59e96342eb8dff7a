"""Operators that are matrix products: each is arranged as rows against rows, for the one kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvgraft_worker.engines.portable.kernels import Kernels, NotPortable, widened
from kvgraft_worker.engines.portable.operators.casts import unless_narrow
from kvgraft_worker.engines.portable.operators.table import stands_in_for


@stands_in_for("linear")
def _linear(kernels: Kernels, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim == 2:
        return kernels.linear(input, weight, bias)
    return kernels.linear(input, weight[None], bias)[..., 0]


@stands_in_for("matmul __matmul__ mm bmm mv dot")
def matmul(kernels: Kernels, a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return kernels.linear(a, b[None])[..., 0]
    if b.ndim == 2:
        return kernels.linear(a, b.T)
    if a.ndim == 1:
        return matmul(kernels, a[None], b)[..., 0, :]
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return kernels.batched(a, b.mT).view(*batch, a.shape[1], b.shape[2])


@stands_in_for("addmm baddbmm")
def _add_product(
    kernels: Kernels, addend: Tensor, batch1: Tensor, batch2: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    if batch2.ndim == 2 and addend.shape == batch2.shape[1:] and beta == alpha == 1:
        return kernels.linear(batch1, batch2.T, addend)
    product = matmul(kernels, batch1, batch2) * alpha
    return product + widened(addend) * beta if beta else product


stands_in_for("outer")(lambda kernels, a, b: unless_narrow(a)[:, None] * unless_narrow(b))
stands_in_for("kron")(lambda kernels, a, b: torch.kron(widened(a), widened(b)))


def _letters(term: str, dimensions: int) -> str:
    """Spell out an einsum term's ellipsis, with digits that count from its last dimension."""
    unnamed = dimensions - len(term.replace("...", ""))
    return term.replace("...", "".join(map(str, reversed(range(unnamed)))))


@stands_in_for("einsum")
def _einsum(kernels: Kernels, equation: str, *operands: Any) -> Tensor:
    """Contract two tensors. The summed dimensions run in the first one's order."""
    tensors: Sequence[Tensor] = operands[0] if isinstance(operands[0], list | tuple) else operands
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [_letters(term, x.ndim) for term, x in zip(inputs.split(","), tensors, strict=True)]
    if not arrow or len(terms) != 2 or any(len(set(term)) < len(term) for term in terms):
        raise NotPortable(f"einsum of {equation}")
    left, right = terms
    output = output.replace("...", "".join(sorted(set(filter(str.isdigit, left + right)), reverse=True)))
    if not set(left) ^ set(right) <= set(output):
        raise NotPortable(f"einsum of {equation}")
    sizes: dict[str, int] = {}
    for term, x in zip(terms, tensors, strict=True):
        sizes |= {name: size for name, size in zip(term, x.shape, strict=True) if sizes.get(name, 1) == 1}
    shared = [name for name in left if name in right and name in output]
    summed = [name for name in left if name not in output]
    own = [[name for name in term if name not in shared + summed] for term in terms]

    def arranged(side: int) -> Tensor:
        groups = (shared, own[side], summed)
        names = [name for group in groups for name in group]
        x = tensors[side].permute([terms[side].index(name) for name in names])
        return x.expand([sizes[name] for name in names]).reshape(
            [math.prod(sizes[n] for n in g) for g in groups]
        )

    names = [*shared, *own[0], *own[1]]
    product = kernels.batched(arranged(0), arranged(1)).view([sizes[name] for name in names])
    return product.permute([names.index(name) for name in output])


@stands_in_for("conv1d")
def _convolve(
    kernels: Kernels,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve, with each sum running over its channels and, within a channel, over its taps."""
    if isinstance(padding, str) or input.ndim != 3 or len(input) != 1:
        raise NotPortable("conv1d of a batch, or with padding by name")
    stride, padding, dilation = (n if isinstance(n, int) else n[0] for n in (stride, padding, dilation))
    outputs, channels, taps = weight.shape
    padded = torch.nn.functional.pad(widened(input[0]), (padding, padding))
    windows = padded.unfold(1, (taps - 1) * dilation + 1, stride)[..., ::dilation]
    by_group = windows.unflatten(0, (groups, channels)).transpose(1, 2).flatten(2)
    found = kernels.batched(weight.reshape(groups, outputs // groups, -1), by_group).view(1, outputs, -1)
    return found if bias is None else found + widened(bias)[:, None]


@stands_in_for("solve_triangular")
def _substitute(
    kernels: Kernels,
    matrix: Tensor,
    values: Tensor,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Tensor:
    """Solve a lower triangular system, one row after another."""
    if upper or not left:
        raise NotPortable("solve_triangular of an upper or right system")
    matrix = widened(matrix)
    solved = (
        widened(values).expand(*torch.broadcast_shapes(matrix.shape[:-2], values.shape[:-2]), -1, -1).clone()
    )
    for row in range(matrix.shape[-1]):
        here = slice(row, row + 1)
        solved[..., here, :] -= matmul(kernels, matrix[..., here, :row], solved[..., :row, :])
        if not unitriangular:
            solved[..., here, :] /= matrix[..., here, here]
    return solved
