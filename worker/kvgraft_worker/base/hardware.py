"""The processor, as far as it decides the bits, and the sizes that follow from the machine."""

import platform
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from kvgraft.base import container, limits, parallel
from kvgraft.errors import InvalidInput

_MOST_THREADS = 1024
# Extensions that math libraries choose kernels by, beyond the level that an engine reports.
_EXTENSIONS = {
    "avx512_bf16",
    "avx512_fp16",
    "amx_bf16",
    "amx_fp16",
    "avx_ne_convert",
    "bf16",
    "sve",
    "sve2",
    "sme",
}


@cache
def processor() -> tuple[str, str]:
    """Return the processor's vendor, and its instruction set extensions."""
    with suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        facts = {name.strip(): value.strip() for name, _, value in lines}
        flags = facts.get("flags", facts.get("Features", "")).split()
        return facts.get("vendor_id", facts.get("CPU implementer", "")), " ".join(
            sorted(_EXTENSIONS & {*flags})
        )
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True
        ).strip(), ""
    return platform.processor(), ""


def free_memory() -> int:
    """The host memory that this process can still take."""
    used = psutil.Process().memory_info().rss
    room = [psutil.virtual_memory().available, *(limit - used for limit in container.memory_limits())]
    return max(min(room), 0)


def bytes_ahead() -> int:
    """How much a graft reads into host buffers before the engine has taken it: enough to keep cores busy."""
    return 4 * limits.CHUNK_BYTES * parallel.cores()


def check_threads(threads: int) -> None:
    if type(threads) is not int or not 1 <= threads <= _MOST_THREADS:
        raise InvalidInput(f"the thread count must be from 1 to {_MOST_THREADS:,}, not {threads!r}")
