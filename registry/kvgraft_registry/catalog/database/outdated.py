"""Reading an SQLite catalog that cannot be migrated, because its disk is read-only or full."""

import secrets
import sqlite3
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast

import sqlalchemy as sa

import kvgraft_migrations


class MigratedCopy:
    """A read-only copy of a catalog in memory, with the current schema.

    It is made again whenever the catalog's files change, so that it never hides a revocation which
    another program has written.
    """

    def __init__(self, file: Path, read_file: Callable[[], AbstractContextManager[sa.Connection]]) -> None:
        self._file = file
        self._read_file = read_file
        self._lock = threading.Lock()
        self._copied_stamps: list[tuple[int, int, int]] | None = None
        self._url = ""
        # SQLite frees a database in memory when its last connection closes.
        self._keeper: sqlite3.Connection | None = None
        self.engine = sa.create_engine("sqlite://", creator=self._connect, poolclass=sa.NullPool)

    def _connect(self) -> sqlite3.Connection:
        with self._lock:
            stamps = self._stamps()
            if stamps != self._copied_stamps:
                self._copy()
                self._copied_stamps = stamps
            connection = sqlite3.connect(self._url, uri=True)
        connection.execute("PRAGMA query_only = ON")
        return connection

    def _stamps(self) -> list[tuple[int, int, int]]:
        """Return what changes when the catalog or its write-ahead log is written or replaced."""
        stamps = []
        for path in (self._file, Path(f"{self._file}-wal")):
            try:
                status = path.stat()
            except OSError:
                continue
            if status.st_size:  # A reader leaves an empty log.
                stamps.append((status.st_ino, status.st_size, status.st_mtime_ns))
        return stamps

    def _copy(self) -> None:
        url = f"file:kvgraft-{secrets.token_hex(8)}?mode=memory&cache=shared"
        copy = sqlite3.connect(url, uri=True, check_same_thread=False)
        with self._read_file() as db:
            cast(sqlite3.Connection, db.connection.driver_connection).backup(copy)
        with sa.create_engine("sqlite://", creator=lambda: copy, poolclass=sa.StaticPool).begin() as db:
            kvgraft_migrations.upgrade(db)
        if self._keeper:
            self._keeper.close()  # Those who still read the previous copy keep it alive.
        self._keeper = copy
        self._url = url
