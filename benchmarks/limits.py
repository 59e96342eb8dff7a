"""The most that this machine's cores can compute and read, to set a kernel's speed against."""

import ctypes
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np


class Limits:
    def __init__(self, folder, cores):
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "limits.so")
        options = [
            "-O2",
            "-march=native",
            "-ffp-contract=fast",
            "--param=avoid-fma-max-bits=0",
            "-shared",
            "-fPIC",
        ]
        subprocess.run(["gcc", *options, source, "-o", library], check=True)
        self._library = ctypes.CDLL(str(library))
        self._library.multiply_and_add.restype = self._library.read_memory.restype = ctypes.c_double
        self._memories = [np.ones(128 << 20, np.float32) for _ in range(cores)]

    def _best_rate(self, work):
        def rate():
            started = time.perf_counter()
            return sum(pool.map(work, self._memories)) / (time.perf_counter() - started)

        with ThreadPoolExecutor(len(self._memories)) as pool:
            return max(rate() for _ in range(5))

    def operations_a_second(self):
        return self._best_rate(lambda _: self._library.multiply_and_add(ctypes.c_long(30_000_000)))

    def bytes_a_second(self):
        return self._best_rate(
            lambda memory: self._library.read_memory(memory.ctypes, ctypes.c_size_t(memory.nbytes))
        )
