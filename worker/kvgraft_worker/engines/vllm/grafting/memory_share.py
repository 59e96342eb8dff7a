"""Counting the ranks on this machine that keep state in memory, so that together they take one share of it.

vLLM does not tell an engine how many others data parallelism has started. So each rank locks a file.
"""

import secrets
import socket
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from kvgraft.base import files
from kvgraft.errors import StorageError


class MemoryShare:
    """One rank's claim, which ends with its process. In a home that cannot be written, it counts nobody."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "ranks" / socket.gethostname()
        self._lock = FileLock(self._folder / secrets.token_hex(8), thread_local=False)
        with suppress(StorageError, OSError):
            files.make_folder(self._folder)
            self._lock.acquire()

    def count(self) -> int:
        """Count the claims that are held, and remove the others."""
        held = 0
        for path in self._folder.glob("*"):
            with suppress(OSError):
                try:
                    with FileLock(path, timeout=0):
                        path.unlink()
                except Timeout:
                    held += 1
        return held

    def close(self) -> None:
        self._lock.release()
