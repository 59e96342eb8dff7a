"""The processor, as far as it decides the bits."""

import platform
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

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
    """The vendor, and the extensions."""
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


def check_threads(threads: int) -> None:
    if type(threads) is not int or not 1 <= threads <= _MOST_THREADS:
        raise InvalidInput(f"the thread count must be from 1 to {_MOST_THREADS:,}, not {threads!r}")
