"""What is particular to PostgreSQL.

Nothing here outlives a transaction, neither a setting nor a prepared statement, since a pooler such as
PgBouncer may give each transaction another session.
"""

import warnings
from functools import cache
from importlib import resources
from importlib.util import find_spec
from typing import Any

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import KvgraftError, KvgraftWarning
from kvgraft_registry.catalog import schema

STALLED_SECONDS = 8
"""A writer whose client is silent for so long loses its locks."""
# Well under that, or each waiter of a stopped replica would get the lock in turn, and stall with it.
_LOCK_SECONDS = 3
_STATEMENT_SECONDS = 120
_IDLE_SECONDS = 60
_RECYCLE_SECONDS = 300
_MIGRATION_LOCK = int.from_bytes(b"kvgraft")

# A server that has vanished is noticed in about 20 s. The URL can set other values.
_CONNECTION = {
    "application_name": "kvgraft",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
}


def _limits(**seconds: int) -> str:
    """Return a statement that sets these timeouts until the transaction ends."""
    return "SELECT " + ", ".join(f"set_config('{name}', '{n}s', true)" for name, n in seconds.items())


READ_LIMITS = _limits(statement_timeout=_STATEMENT_SECONDS, idle_in_transaction_session_timeout=_IDLE_SECONDS)
WRITE_LIMITS = _limits(
    statement_timeout=_STATEMENT_SECONDS,
    idle_in_transaction_session_timeout=STALLED_SECONDS,
    lock_timeout=_LOCK_SECONDS,
)
MIGRATION_LIMITS = _limits(
    statement_timeout=0, idle_in_transaction_session_timeout=_IDLE_SECONDS, lock_timeout=0
)

_END_STALLED = sa.text(f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND backend_xid IS NOT NULL
      AND wait_event_type = 'Client' AND state_change < clock_timestamp() - interval '{STALLED_SECONDS} s'
      AND pid IN (
        SELECT pid FROM pg_locks WHERE mode <> 'AccessShareLock'
        AND relation IN (SELECT to_regclass(name) FROM unnest(CAST(:tables AS text[])) name)
      )
""")


def open_engine(url: sa.URL, **options: Any) -> sa.Engine:
    if not find_spec("psycopg"):
        raise KvgraftError(
            "PostgreSQL needs its driver: in a clone of kvgraft, run pip install '.[postgres]'"
        )
    connection = {name: value for name, value in _CONNECTION.items() if name not in url.query}
    return sa.create_engine(
        url, connect_args=connection | {"prepare_threshold": None}, pool_recycle=_RECYCLE_SECONDS, **options
    )


@cache
def _lookup_function() -> tuple[str, str]:
    """Return the name and the definition of the function in lookup.sql."""
    source = resources.files("kvgraft_registry.catalog").joinpath("lookup.sql").read_text()
    name = f"kvgraft_lookup_{Digest.of(source.encode()).hex[:12]}"
    return name, source.replace("{name}", name)


def has_lookup(db: sa.Connection) -> bool:
    name, _ = _lookup_function()
    return db.execute(sa.select(sa.func.to_regproc(name))).scalar() is not None


def install_lookup(db: sa.Connection) -> None:
    if not has_lookup(db):
        _, definition = _lookup_function()
        db.exec_driver_sql(definition)


def call_lookup(db: sa.Connection, namespace: str, questions: str) -> list[tuple[Any, ...]]:
    """Call the function in lookup.sql through the driver, in binary. SQLAlchemy would take as long again."""
    import psycopg

    name, _ = _lookup_function()
    driver: Any = db.connection.driver_connection
    try:
        return list(
            driver.execute(f"SELECT * FROM {name}(%s, %s)", (namespace, questions), binary=True).fetchall()
        )
    except psycopg.Error as error:
        is_lost = driver.broken
        if is_lost:
            db.invalidate()
        raise sa.exc.DBAPIError.instance(
            None, None, error, psycopg.Error, connection_invalidated=is_lost
        ) from error


def end_stalled_writers(db: sa.Connection) -> bool:
    """End the sessions that hold the catalog's locks and whose client has gone silent, if there are any.

    The timeout for idle transactions misses a client that stopped in the middle of a batch of statements.
    """
    return any(db.execute(_END_STALLED, {"tables": list(schema.metadata.tables)}).scalars().all())


def is_standby(db: sa.Connection) -> bool:
    return bool(db.exec_driver_sql("SELECT pg_is_in_recovery()").scalar())


def wait_for_other_migrations(db: sa.Connection) -> None:
    """Take the lock that lets one migration run at a time."""
    if not db.execute(sa.select(sa.func.pg_try_advisory_xact_lock(_MIGRATION_LOCK))).scalar():
        warnings.warn("waiting for another migration of the catalog to end", KvgraftWarning, stacklevel=1)
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    # Calls queue behind a migration that waits for a table, so it soon gives way and tries again.
    db.exec_driver_sql(_limits(lock_timeout=_LOCK_SECONDS))


def wait_for_changes(db: sa.Connection) -> None:
    """Take the catalog's lock before a migration, which could otherwise deadlock with a replica's change."""
    db.execute(sa.select(schema.catalog.c.id).with_for_update())
