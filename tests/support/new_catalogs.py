"""Makes a new SQLite catalog cheap, since nearly every test has one. It is a pytest plugin.

Only the first one in a process runs the migrations. The others get a copy of its schema, and all share
their compiled statements. Tests of the migrations ask for the fixture `real_migrations`.
"""

import secrets
from functools import cache

import pytest
import sqlalchemy as sa

import kvgraft_migrations
from kvgraft_migrations import HEAD, upgrade
from kvgraft_registry.catalog.database import sqlite
from kvgraft_registry.catalog.database.sqlite import open_engine

_COMPILED_STATEMENTS = sa.util.LRUCache(5000)


@cache
def _migrated():
    """Return the dialect of a new catalog, and the statements that make a copy of it."""
    engine = sa.create_engine("sqlite://")
    with engine.begin() as db:
        upgrade(db)
        schema = db.exec_driver_sql("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL ORDER BY rowid")
        statements = [sql for sql in schema.scalars() if "sqlite_sequence" not in sql]
        dump = db.connection.driver_connection.iterdump()
        statements += [sql for sql in dump if sql.startswith("INSERT")]
    engine.dispose()
    return engine.dialect, statements


def _copy_or_upgrade(db, target=HEAD):
    if db.dialect.name != "sqlite" or target != HEAD or sa.inspect(db).get_table_names():
        upgrade(db, target)
        return
    _, statements = _migrated()
    for statement in statements:
        db.exec_driver_sql(statement)
    db.exec_driver_sql(
        "UPDATE catalog SET id = ?, log_key = ?", (secrets.token_hex(16), secrets.token_bytes(32))
    )


def _open_with_shared_statements(*arguments, **options):
    engine = open_engine(*arguments, **options)
    engine.dialect, _ = _migrated()  # SQLAlchemy reuses a statement only for the same dialect object.
    engine.update_execution_options(compiled_cache=_COMPILED_STATEMENTS)
    return engine


@pytest.fixture(scope="session", autouse=True)
def cheap_catalogs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kvgraft_migrations, "upgrade", _copy_or_upgrade)
        patch.setattr(sqlite, "open_engine", _open_with_shared_statements)
        yield


@pytest.fixture
def real_migrations(monkeypatch):
    monkeypatch.setattr(kvgraft_migrations, "upgrade", upgrade)
    monkeypatch.setattr(sqlite, "open_engine", open_engine)
