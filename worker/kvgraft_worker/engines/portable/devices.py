"""The kernels of each device, once they have given the committed vectors."""

import torch

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.base import environment
from kvgraft_worker.engines.portable import cpu, cuda, vectors
from kvgraft_worker.engines.portable.jobs import Processor
from kvgraft_worker.engines.portable.kernels import Kernels

_checked: dict[tuple[torch.device, str | None], Kernels] = {}


def _processor(device: torch.device, instruction_set: str | None) -> Processor:
    if device.type == "cpu":
        return cpu.Cpu(instruction_set)
    if device.type == "cuda" and torch.version.cuda:
        return cuda.Gpu(device)
    raise UnsupportedModel(f"portable arithmetic runs on a CPU or an NVIDIA GPU, not on {device}: use --device cpu")


def kernels_for(device: torch.device) -> Kernels:
    choice = (device, environment.instruction_set())
    if choice not in _checked:
        kernels = Kernels(_processor(*choice))
        with cpu.default_flags():
            vectors.check(kernels, device)
        _checked[choice] = kernels
    return _checked[choice]
