"""Energy, where a counter can be read. It is never estimated."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

POWERCAP = Path("/sys/class/powercap")


@dataclass(frozen=True, slots=True)
class _Counter:
    """One device's running count of the energy that it has used."""

    source: str
    microjoules: Callable[[], int]
    wraps_at: int = 1 << 74


def _number_in(path: Path) -> int:
    return int(path.read_text())


def _rapl() -> list[_Counter]:
    """Find a counter for each processor package. Other zones are parts of those, or include them."""
    found = []
    try:
        for zone in sorted(POWERCAP.glob("intel-rapl:*")):
            if (zone / "name").read_text().startswith("package"):
                read = partial(_number_in, zone / "energy_uj")
                read()
                found.append(_Counter("RAPL", read, _number_in(zone / "max_energy_range_uj") + 1))
    except (OSError, ValueError):
        return []
    return found


def _nvml() -> list[_Counter]:
    with suppress(ImportError):
        import pynvml

        def microjoules(handle: object) -> int:
            return 1000 * int(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle))

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
            reads = [partial(microjoules, handle) for handle in handles]
            for read in reads:
                read()
            return [_Counter("NVML", read) for read in reads]
    return []


class Meter:
    """Reads this machine's energy counters. They are for whole devices, and include all that runs there."""

    def __init__(self) -> None:
        self._counters = [*_nvml(), *_rapl()]
        self.sources = sorted({counter.source for counter in self._counters})

    def start(self) -> Callable[[], int | None]:
        """Start measuring. Returns a function that gives the microjoules so far, or None with no counter."""
        before = [counter.microjoules() for counter in self._counters]

        def since() -> int | None:
            used = [
                (c.microjoules() - then) % c.wraps_at for c, then in zip(self._counters, before, strict=True)
            ]
            return sum(used) if used else None

        return since
