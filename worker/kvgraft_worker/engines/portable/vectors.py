"""The committed vectors, which a machine's kernels must reproduce before they run a model.

Inputs come from SHAKE-256, and vectors.json has the digest of what the reference makes of them.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvgraft.base.digest import Digest
from kvgraft.errors import KvgraftError
from kvgraft_worker.base import arithmetic
from kvgraft_worker.engines.portable.jobs import TYPES
from kvgraft_worker.engines.portable.kernels import Kernels, Visibility
from kvgraft_worker.engines.torch.tensors import dtype_name

COMMITTED = Path(__file__).with_name("vectors.json")
_EDGES = (0.0, -0.0, math.inf, -math.inf, 2.0**-149, -(2.0**-130), 0.25, 0.5, 1.0, -1.0, -87.0, 88.0, 2.0**26)


def numbers(label: str, *shape: int) -> Tensor:
    """Return float32 numbers from -1 to 1, which depend on the label alone."""
    stream = hashlib.shake_256(f"kvgraft.{arithmetic.NAME} {label}".encode()).digest(4 * math.prod(shape))
    whole = np.frombuffer(stream, "<i4") >> 8
    return torch.from_numpy(np.ldexp(whole.astype(np.float32), -23)).view(shape)


def digest(output: Tensor) -> str:
    """Return the digest of a float32 output. Processors give different NaNs, so all count as one."""
    values = output.cpu().contiguous().numpy()
    return Digest.of(np.where(np.isnan(values), np.uint32(0x7FC00000), values.view(np.uint32)).tobytes()).hex


def cases(kernels: Kernels, device: torch.device) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Yield each vector's name, and a function that computes it. They take every path of a kernel."""

    def given(label: str, *shape: int, scale: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
        return (numbers(label, *shape) * scale).to(dtype).to(device)

    for dtype in TYPES:
        for rows in (1, 3, 14, 67):
            x = given("x", rows, 203)
            name = f"product of {rows} rows with {dtype_name(dtype)}"
            yield name, partial(kernels.linear, x, given("w", 133, 203, dtype=dtype), given("bias", 133))
            yield f"{name}, transposed", partial(kernels.linear, x, given("w", 203, 133, dtype=dtype).T)
        small = given("w", 35, 24, scale=2.0**-15, dtype=dtype)
        yield (
            f"subnormal product with {dtype_name(dtype)}",
            partial(kernels.linear, given("x", 5, 24, scale=2.0**-120), small),
        )
        for queries in (1, 2, 23):
            inputs = (
                given("q", 4, queries, 40, scale=4),
                given("k", 2, 530, 40, dtype=dtype),
                given("v", 2, 530, 72, dtype=dtype),
            )
            name = f"attention of {queries} queries with {dtype_name(dtype)}"
            yield name, partial(kernels.attention, *inputs, Visibility(), 0.3)
            window = Visibility(1001, torch.arange(queries, device=device) + 200)
            yield (
                f"{name}, a window, a cap and sinks",
                partial(kernels.attention, *inputs, window, 0.3, 5.0, given("sinks", 4)),
            )
    spread = [given("items", 67, scale=2.0**exponent) for exponent in (-135, -30, -2, 0, 3, 7, 20, 127)]
    items = torch.cat([torch.tensor(_EDGES, dtype=torch.float32, device=device), *spread])
    for function in arithmetic.FUNCTIONS:
        yield function, partial(kernels.apply, function, items)
    yield "power", partial(kernels.apply, "power", items.abs(), given("exponents", len(items), scale=2))
    yield "sums", partial(kernels.sums, given("rows", 19, 203))
    yield "running sums", partial(kernels.sums, given("rows", 19, 203), running=True)


def check(kernels: Kernels, device: torch.device) -> None:
    """Raise unless the kernels give every committed vector."""
    expected = json.loads(COMMITTED.read_text())
    for name, compute in cases(kernels, device):
        if digest(compute()) != expected[name]:
            raise KvgraftError(
                f"the kernels for {kernels.name} do not give {arithmetic.NAME}'s bytes for the vector "
                f"{name!r}, so they will not run a model: work without --portable, and report this"
            )
