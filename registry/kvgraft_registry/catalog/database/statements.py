"""Statements that every part of the catalog uses. None has RETURNING, which SQLite lacks before 3.35."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import sqlalchemy as sa

from kvgraft_registry.catalog import schema
from kvgraft_registry.catalog.records import Identity

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql, sqlite

T = TypeVar("T")
Transaction: TypeAlias = sa.Connection
Query: TypeAlias = sa.Select[*tuple[Any, ...]]
Condition: TypeAlias = sa.ColumnElement[bool]

_BATCH = 500


def batches(items: Iterable[T]) -> Iterator[Sequence[T]]:
    """Split items into runs that fit in one statement's variables."""
    rest = iter(items)
    while batch := list(islice(rest, _BATCH)):
        yield batch


def _field_names(record: type) -> list[str]:
    return [field.name for field in fields(record)]


def select_fields(record: type, table: sa.Table) -> Query:
    """Select only those of a table's columns that a dataclass has."""
    return sa.select(*(table.c[name] for name in _field_names(record)))


def fetch_all(db: Transaction, record: type[T], query: Query) -> list[T]:
    """Return a query's rows as a dataclass. Each field is filled from the column of its name."""
    names = _field_names(record)
    return [record(*row) for row in db.execute(query).columns(*names)]


def fetch_first(db: Transaction, record: type[T], query: Query) -> T | None:
    """Return a query's first row as a dataclass, if it has one."""
    row = db.execute(query).columns(*_field_names(record)).first()
    return None if row is None else record(*row)


def fetch_one(db: Transaction, record: type[T], query: Query) -> T:
    """Return the row of a query that must have exactly one."""
    return record(*db.execute(query).columns(*_field_names(record)).one())


def has_rows(db: Transaction, query: Query) -> bool:
    return db.execute(query.limit(1)).first() is not None


def clock(db: Transaction) -> str:
    """Return SQL for the database's clock, which is used since replicas' and clients' clocks may disagree."""
    if db.dialect.name == "sqlite":
        return "(julianday('now') - 2440587.5) * 86400.0"
    return "extract(epoch FROM clock_timestamp())::float8"


def now(db: Transaction) -> float:
    """Return the database's time, in seconds since 1970."""
    return float(db.exec_driver_sql(f"SELECT {clock(db)}").scalar_one())


def file_system_time(db: Transaction) -> float | None:
    """Return the time where an SQLite catalog is kept, which on a file server is not this process's own."""
    if db.dialect.name == "sqlite" and db.engine.url.database:
        folder = Path(db.engine.url.database).parent
        with suppress(OSError):
            os.utime(folder)
            return folder.stat().st_ctime
    return None


def lock_catalog(db: Transaction) -> None:
    """Wait for every other change. A transaction that also locks objects must lock those first."""
    db.execute(sa.update(schema.catalog).values(changes=schema.catalog.c.changes + 1))


def identity(db: Transaction) -> Identity:
    return fetch_one(db, Identity, sa.select(schema.catalog))


def insert_many(db: Transaction, insert: sa.Insert, rows: Iterable[Mapping[str, Any]]) -> None:
    """Insert rows in batches, since PostgreSQL ends a transaction that is silent while many are prepared."""
    for batch in batches(rows):
        db.execute(insert, batch)


def dialect_insert(db: Transaction, table: sa.Table) -> "postgresql.Insert | sqlite.Insert":
    """Begin an insert that can have ON CONFLICT. Only the dialect in use is imported."""
    dialect = import_module(f"sqlalchemy.dialects.{db.dialect.name}")
    insert: postgresql.Insert | sqlite.Insert = dialect.insert(table)
    return insert


def upsert(db: Transaction, table: sa.Table, rows: Iterable[Mapping[str, Any]], *update: str) -> None:
    """Insert rows. Where the primary key is taken, set the `update` columns, if any."""
    insert = dialect_insert(db, table)
    if update:
        values = {name: insert.excluded[name] for name in update}
        insert = insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=values)
    else:
        insert = insert.on_conflict_do_nothing()
    insert_many(db, insert, rows)


def accumulate(db: Transaction, table: sa.Table, rows: Iterable[Mapping[str, Any]]) -> None:
    """Insert rows of counts. Where the primary key is taken, add to that row's counts."""
    insert = dialect_insert(db, table)
    sums = {
        column.name: column + insert.excluded[column.name] for column in table.c if not column.primary_key
    }
    insert_many(db, insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=sums), rows)
