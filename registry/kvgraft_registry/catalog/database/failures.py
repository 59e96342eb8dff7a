"""What a database's errors mean, and trying again after those that pass."""

import time
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa
import tenacity

from kvgraft.base import backoff
from kvgraft.errors import KvgraftError, StorageError, Unreachable

T = TypeVar("T")

_RETRY_SECONDS = 45
_LONGEST_PAUSE_SECONDS = 0.5

# PostgreSQL's codes.
_LOCK_TIMEOUT = "55P03"
_DEADLOCK = "40P01"
_READ_ONLY = "25006"
_DISK_FULL = "53100"

# Trying again will not help with these.
_DISK_TROUBLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN", _DISK_FULL)
_DAMAGE = ("SQLITE_NOTADB", "SQLITE_CORRUPT")


class DiskTrouble(StorageError):
    """The catalog's disk is full, read-only or failing."""


class RolledBack(Unreachable):
    """The transaction changed nothing, and may succeed if it is run again."""


def until_done(work: Callable[[], T], is_wanted: Callable[[], bool] = lambda: True) -> T:
    """Run `work` again while it loses to a lock, or finds that the primary has moved."""
    started = time.monotonic()

    def gives_up() -> bool:
        return time.monotonic() - started > _RETRY_SECONDS or not is_wanted()

    try:
        # Nearly every call succeeds at once, and a retrier would add to the cost of each lookup.
        try:
            return work()
        except RolledBack:
            if gives_up():
                raise
        time.sleep(backoff.pause(0))
        return backoff.retrying(RolledBack, stop=lambda _: gives_up(), wait=_pause)(work)
    except RolledBack as error:
        # As another class, so that an outer `until_done` does not start over.
        raise Unreachable(str(error)) from error


def _pause(state: tenacity.RetryCallState) -> float:
    return min(backoff.pause(state.attempt_number), _LONGEST_PAUSE_SECONDS)


def code_of(error: sa.exc.DBAPIError) -> str:
    """Return SQLite's name for an error, or PostgreSQL's code."""
    return getattr(error.orig, "sqlite_errorname", None) or getattr(error.orig, "sqlstate", None) or ""


def has_lost_the_primary(error: sa.exc.DBAPIError) -> bool:
    """Whether the connection has died, or leads to a server that no longer takes writes."""
    return error.connection_invalidated or code_of(error) == _READ_ONLY


def explain(error: sa.exc.DBAPIError, catalog: str) -> KvgraftError:
    """Turn a driver's error into ours, whose class says whether to try again."""
    cause = str(error.orig).strip().splitlines()[0]
    message = f"cannot use the catalog {catalog}: {cause}"
    code = code_of(error)
    if code in (_LOCK_TIMEOUT, _DEADLOCK, _READ_ONLY):
        return RolledBack(message)
    if code.startswith(_DISK_TROUBLE):
        return DiskTrouble(f"{message}; its disk may be full or read-only")
    if isinstance(error, sa.exc.ProgrammingError) or code.startswith(_DAMAGE):
        return StorageError(message)
    return Unreachable(message)
