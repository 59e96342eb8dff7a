"""Room kept beside an SQLite catalog, so that things can be removed from it on a full disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from kvgraft.base import files
from kvgraft.base.limits import MIB
from kvgraft.errors import StorageError

_MOST_MIB = 64
_LEAST_BYTES = 4096


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def set_aside(catalog: Path) -> None:
    """Reserve about the catalog's own size, which is the most that one transaction writes."""
    reserve = Path(f"{catalog}.reserve")
    with suppress(OSError, StorageError):
        wanted = min(_size(catalog) // MIB + 1, _MOST_MIB) * MIB
        if _size(reserve) >= wanted // 2:
            return
        if shutil.disk_usage(catalog.parent).free > 3 * wanted:  # It must not be what fills the disk.
            _write(catalog, wanted)


def release(catalog: Path) -> int:
    """Give the reserve up if the disk is nearly full. Return how many bytes it had, or else zero."""
    reserve = Path(f"{catalog}.reserve")
    with suppress(OSError):
        size = _size(reserve)
        if shutil.disk_usage(catalog.parent).free < size:
            reserve.unlink()
            return size
    return 0


def take_back(catalog: Path, size: int) -> None:
    """Set aside what was released, or as much of it as still fits, before anything else can use it."""
    with suppress(OSError):
        size = min(size, shutil.disk_usage(catalog.parent).free)
    while size >= _LEAST_BYTES:
        try:
            _write(catalog, size)
        except StorageError:  # A file takes a little more than its size.
            size -= max(size // 16, _LEAST_BYTES)
        else:
            return


def _write(catalog: Path, size: int) -> None:
    # Random, since a file system that compresses would set nothing aside for zeros.
    data = os.urandom(MIB) * (size // MIB) + os.urandom(size % MIB)
    with files.replacing(Path(f"{catalog}.reserve"), durable=False) as file:
        file.write(data)
