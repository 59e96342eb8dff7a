"""Tensors as bytes."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from kvgraft.base.digest import Bytes, Digest


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def flat_bytes(tensor: torch.Tensor) -> Bytes:
    """In row-major order. For a contiguous tensor on the CPU this is a view, and otherwise a copy."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A lone item counts as contiguous whatever its stride.
    flat = flat.as_strided(flat.shape, (1,))
    array: Bytes = flat.view(torch.uint8).numpy()
    return array


def copied_bytes(tensor: torch.Tensor) -> Bytes:
    return flat_bytes(tensor.to("cpu", copy=True, memory_format=torch.contiguous_format))


@dataclass(frozen=True, slots=True)
class TorchLogits:
    native: torch.Tensor

    def digest(self) -> Digest:
        return Digest.of_pieces([flat_bytes(self.native)])

    def floats(self) -> npt.NDArray[np.float32]:
        array: npt.NDArray[np.float32] = self.native.float().cpu().numpy()
        return array
