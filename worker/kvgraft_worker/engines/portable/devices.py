"""The kernels of each device, once they have given the committed vectors."""

from collections.abc import Collection

import torch

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.base import environment
from kvgraft_worker.engines.portable import cpu, cuda, vectors
from kvgraft_worker.engines.portable.jobs import Kernel, Numbers, Pointers, Processor
from kvgraft_worker.engines.portable.kernels import Kernels

CPU = torch.device("cpu")

_checked: dict[tuple[torch.device, str | None], Processor] = {}


def _open(device: torch.device, instruction_set: str | None) -> Processor:
    if device.type == "cpu":
        return cpu.Cpu(instruction_set)
    if device.type == "cuda" and torch.version.cuda:
        return cuda.Gpu(device)
    raise UnsupportedModel(
        f"portable arithmetic runs on a CPU or an NVIDIA GPU, not on {device}: use --device cpu"
    )


def _checked_processor(device: torch.device) -> Processor:
    choice = (device, environment.instruction_set())
    if choice not in _checked:
        processor = _open(*choice)
        with cpu.default_flags():
            vectors.check(Kernels(processor), device)
        _checked[choice] = processor
    return _checked[choice]


class _Several:
    """Runs each job on the device that has its tensors."""

    def __init__(self, devices: Collection[torch.device]) -> None:
        self._processors = {device: _checked_processor(device) for device in devices}
        self.name = ", ".join(processor.name for processor in self._processors.values())

    def run(self, kernel: Kernel, pointers: Pointers, numbers: Numbers) -> None:
        output = pointers[0]
        assert output is not None
        self._processors[output.device].run(kernel, pointers, numbers)


def kernels_for(devices: Collection[torch.device]) -> Kernels:
    """Return kernels for tensors on these devices, and on the CPU, where any model makes some."""
    every = list(dict.fromkeys([*devices, CPU]))
    return Kernels(_checked_processor(CPU) if every == [CPU] else _Several(every))
