"""A SQLite database of tables that are derived from a library's signed index, and so are safe to lose."""

import sqlite3
import threading
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import tenacity
from filelock import FileLock

from kvgraft.base import backoff, files
from kvgraft.errors import KvgraftWarning, StorageError

T = TypeVar("T")

_LOCK_SECONDS = 10
_SIGNS_OF_DAMAGE = (sqlite3.Error, ValueError, LookupError)


class SearchFile:
    """One search database, used by one thread and process at a time.

    It is on disk unless the library is secret or the disk fails. From then on it is in memory.
    """

    def __init__(self, path: Path, is_secret: Callable[[], bool]) -> None:
        """`is_secret` tells whether the library's text must stay off the disk."""
        self._path = path
        self._is_secret = is_secret
        self._lock = threading.Lock()
        self._in_memory: sqlite3.Connection | None = None

    def use(self, search: Callable[[sqlite3.Connection], T]) -> T:
        """Run a search. It must make and fill its tables, since it may be given an empty database."""
        with self._lock:
            if self._in_memory is None and not self._is_secret():
                try:
                    return self._on_disk(search)
                except StorageError as error:
                    warnings.warn(f"routing in memory: {error}", KvgraftWarning, stacklevel=1)
            self._in_memory = self._in_memory or sqlite3.connect(":memory:", check_same_thread=False)
            return search(self._in_memory)

    def _on_disk(self, search: Callable[[sqlite3.Connection], T]) -> T:
        files.make_folder(self._path.parent)
        retrying = backoff.retrying(*_SIGNS_OF_DAMAGE, attempts=2, wait=tenacity.wait_none())
        with files.holding(FileLock(self._path.with_suffix(".lock"), mode=0o600), _LOCK_SECONDS):
            try:
                return retrying(partial(self._search_or_remove, search))
            except _SIGNS_OF_DAMAGE as error:
                raise StorageError(f"cannot search {self._path}: {error}") from error

    def _search_or_remove(self, search: Callable[[sqlite3.Connection], T]) -> T:
        """Search the file. If it seems damaged, remove it and raise, so that the next try starts empty."""
        # SQLite would let anyone read a file that it made. Its journal takes this one's mode.
        with files.as_storage_error(f"create {self._path}"), suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        try:
            with closing(sqlite3.connect(self._path)) as db:
                return search(db)
        except _SIGNS_OF_DAMAGE:
            with files.as_storage_error(f"remove {self._path}"):
                self._path.unlink(missing_ok=True)
            raise
