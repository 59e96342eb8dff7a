"""The limits that Linux's control groups put on this process, as in a container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _numbers(path: Path) -> list[int]:
    """Return the numbers in a limit's file, or none if there is no such limit."""
    with suppress(OSError, ValueError):
        return [int(word) for word in path.read_text().split()]
    return []


def _groups() -> Iterator[Path]:
    """Yield this process's group in cgroups version 2, and those above it. Each may have a limit."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                yield from (_ROOT / group for group in (own, *own.parents))


def cpu_quotas() -> list[float]:
    """Return each quota on this process's processor time, in cores."""
    # Each is a quota and its period. Version 1 has them in two files, and -1 for no quota.
    found = [_numbers(group / "cpu.max") for group in _groups()]
    found.append(_numbers(_ROOT / "cpu/cpu.cfs_quota_us") + _numbers(_ROOT / "cpu/cpu.cfs_period_us"))
    return [pair[0] / pair[1] for pair in found if len(pair) == 2 and pair[0] > 0]


def memory_limits() -> list[int]:
    """Return each limit on this process's memory, in bytes."""
    paths = [*(group / "memory.max" for group in _groups()), _ROOT / "memory/memory.limit_in_bytes"]
    return [limit for path in paths for limit in _numbers(path)]
