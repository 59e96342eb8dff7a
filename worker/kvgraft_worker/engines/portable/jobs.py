"""A kernel's job, laid out as native/jobs.h has it, and what runs one."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

Pointers = Sequence[torch.Tensor | None]
"""A job's tensors, with its output first."""
Numbers = Sequence[float]

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
FUNCTIONS = (
    "exp", "tanh", "erf", "sigmoid", "silu", "gelu", "gelu_tanh", "sqrt", "rsqrt",
    "log", "log1p", "expm1", "sin", "cos", "power",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Kernel:
    """A kernel's name, its place in native/cpu.h's table, and the layout of its job."""

    name: str
    index: int
    layout: struct.Struct

    def pack(self, pointers: Pointers, numbers: Numbers) -> bytes:
        return self.layout.pack(*[0 if each is None else each.data_ptr() for each in pointers], *numbers)


PRODUCT = Kernel("product", 0, struct.Struct("4P10q"))
ATTENTION = Kernel("attention", 1, struct.Struct("6P14q2d"))
MAP = Kernel("map", 2, struct.Struct("3P2q"))
SUMS = Kernel("sums", 3, struct.Struct("2P3q"))
KERNELS = (PRODUCT, ATTENTION, MAP, SUMS)


class Processor(Protocol):
    """Something that runs the kernels."""

    name: str

    def run(self, kernel: Kernel, pointers: Pointers, numbers: Numbers) -> None:
        """Run a job whose output is not empty, in order with torch's own work on its tensors."""
