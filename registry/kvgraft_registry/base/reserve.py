"""Room kept beside an SQLite catalog, so that things can be removed from it on a full disk."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvgraft.base import files
from kvgraft.base.limits import MIB
from kvgraft.errors import StorageError

_MOST_MIB = 64


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def set_aside(catalog: Path) -> None:
    """About the catalog's own size, which is the most that one transaction writes."""
    reserve = Path(f"{catalog}.reserve")
    with suppress(OSError, StorageError):
        wanted = min(_size(catalog) // MIB + 1, _MOST_MIB)
        if _size(reserve) < wanted * MIB // 2 and shutil.disk_usage(catalog.parent).free > 3 * wanted * MIB:
            # Random, since a file system that compresses would set nothing aside for zeros.
            files.write(reserve, os.urandom(MIB) * wanted, durable=False)


@contextmanager
def released(catalog: Path) -> Iterator[None]:
    reserve = Path(f"{catalog}.reserve")
    with suppress(OSError):
        if shutil.disk_usage(catalog.parent).free < _size(reserve):
            reserve.unlink()
    yield
    set_aside(catalog)
