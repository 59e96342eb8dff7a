"""The compiled kernels for this machine's CPU."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft_worker.engines.portable.jobs import KERNELS, Kernel, Numbers, Pointers

LIBRARY = Path(__file__).with_name("_kernels.so")
_FASTEST_FIRST = ("avx512", "avx2", "neon", "plain")
_KernelFunction = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)


@cache
def _library() -> ctypes.CDLL:
    if not LIBRARY.is_file():
        failure = LIBRARY.with_suffix(".failed")
        why = f" ({failure.read_text()})" if failure.is_file() else ""
        raise KvgraftError(
            f"portable arithmetic needs kvgraft's kernels, which were not compiled{why}: "
            "install a C compiler, and then install kvgraft again"
        )
    library = ctypes.CDLL(str(LIBRARY))
    library.kvgraft_kernels.restype = ctypes.POINTER(_KernelFunction)
    # A search in torch's own library also covers those that it links to. Without OpenMP, one thread works.
    torchs_library = ctypes.CDLL(torch._C.__file__)  # noqa: SLF001
    library.kvgraft_use_threads(getattr(torchs_library, "GOMP_parallel", None))
    return library


def instruction_sets() -> list[str]:
    """Return those that this processor has kernels for, with the fastest first."""
    return [name for name in _FASTEST_FIRST if _library().kvgraft_kernels(name.encode())]


class Cpu:
    """The kernels of one instruction set, on as many threads as torch uses."""

    def __init__(self, instruction_set: str | None = None) -> None:
        here = instruction_sets()
        self.name = instruction_set or here[0]
        if self.name not in here:
            raise InvalidInput(
                f"KVGRAFT_INSTRUCTIONS must be one of {', '.join(here)} on this processor, not {self.name!r}"
            )
        self._functions = _library().kvgraft_kernels(self.name.encode())[: len(KERNELS)]

    def run(self, kernel: Kernel, pointers: Pointers, numbers: Numbers) -> None:
        if self._functions[kernel.index](kernel.pack(pointers, numbers), torch.get_num_threads()):
            raise MemoryError(f"there is no memory for the {kernel.name} kernel")


@contextmanager
def default_flags() -> Iterator[None]:
    """Make this thread and torch's round to nearest and keep subnormals, whatever the program has set."""
    threads = torch.get_num_threads()
    _library().kvgraft_hold_flags(threads)
    try:
        yield
    finally:
        _library().kvgraft_release_flags(threads)
