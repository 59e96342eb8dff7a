"""What is particular to SQLite."""

import sqlite3
import warnings
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from kvgraft.errors import KvgraftError, KvgraftWarning, StorageError
from kvgraft_registry.catalog.database import failures

_SILENT_SECONDS = 5
"""How long a writer waits for the lock before it says so."""
_OLDEST = (3, 24)  # For ON CONFLICT.
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "afs", "9p", "ceph", "lustre", "gpfs", "beegfs", "wekafs"),
    *("fuse.glusterfs", "fuse.sshfs", "fuse.juicefs", "fuse.ceph-fuse"),
)


def _prepare(connection: Any, record: object) -> None:
    connection.isolation_level = None  # Each transaction says BEGIN itself.
    connection.execute("PRAGMA foreign_keys = ON")


class Opener:
    """Opens connections to one catalog, and to no other that is later mounted in its place."""

    def __init__(self, file: Path, wait: float) -> None:
        self._file = file.absolute()
        self._wait = wait
        self._catalog_id: str | None = None

    def connect(self) -> sqlite3.Connection:
        if not self._file.exists():
            raise StorageError(f"the catalog {self._file} is gone: check its mount")
        url = f"{self._file.as_uri()}?mode=rw"  # By default, SQLite would make an empty one.
        connection = sqlite3.connect(url, self._wait, uri=True, check_same_thread=False)
        try:
            [found] = connection.execute("SELECT max(id) FROM catalog").fetchone()
        except sqlite3.Error:  # It has no tables yet, or its first statement will say what is wrong.
            return connection
        self._catalog_id = self._catalog_id or found
        if found != self._catalog_id:
            connection.close()
            raise StorageError(f"the catalog {self._file} has been replaced by another: check its mount")
        return connection


def open_engine(url: sa.URL, opener: Opener, **options: Any) -> sa.Engine:
    if sqlite3.sqlite_version_info < _OLDEST:
        raise KvgraftError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and the catalog needs "
            f"{_OLDEST[0]}.{_OLDEST[1]} or later: use a newer Python, or PostgreSQL"
        )
    engine = sa.create_engine(url, creator=opener.connect, **options)
    sa.event.listen(engine, "connect", _prepare)
    return engine


def run_when_free(db: sa.Connection, statement: str, name: str, wait: float) -> None:
    """Run a statement that needs the lock for writing, and say so if it has to wait long for that."""
    db.exec_driver_sql(f"PRAGMA busy_timeout = {_SILENT_SECONDS * 1000}")
    try:
        db.exec_driver_sql(statement)
    except sa.exc.OperationalError as error:
        if not failures.code_of(error).startswith("SQLITE_BUSY"):
            raise
    else:
        return
    finally:
        db.exec_driver_sql(f"PRAGMA busy_timeout = {int(wait * 1000)}")
    message = f"waiting up to {wait:.0f} s for another program that is writing to the catalog {name}"
    warnings.warn(message, KvgraftWarning, stacklevel=1)
    db.exec_driver_sql(statement)


def network_file_system(file: Path) -> str | None:
    """Return the kind of file system that a file is on, if machines share it. Only Linux is asked."""
    if not _MOUNTS.exists():
        return None
    import psutil

    folders = file.resolve().parents
    # Of several mounts on one folder, the last hides the rest.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[folder] for folder in folders if folder in kinds), None)
    return kind if kind in _NETWORK_FILE_SYSTEMS else None


def frozen(file: Path) -> sa.Engine | None:
    """Open a catalog as a file that cannot change. Returns None if it is not whole by itself.

    On a disk that is full or read-only, SQLite cannot make the files that its readers share.
    """
    logs = [Path(f"{file}-wal"), Path(f"{file}-journal")]
    if any(log.exists() and log.stat().st_size for log in logs):
        return None
    url = f"{file.absolute().as_uri()}?mode=ro&immutable=1"
    return sa.create_engine(
        "sqlite://", creator=lambda: sqlite3.connect(url, uri=True), poolclass=sa.NullPool
    )
