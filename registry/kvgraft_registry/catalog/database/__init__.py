"""Transactions on the catalog, alike on SQLite and PostgreSQL."""

from kvgraft_registry.catalog.database.failures import until_done
from kvgraft_registry.catalog.database.locations import sqlite_file
from kvgraft_registry.catalog.database.statements import (
    Condition,
    Query,
    Transaction,
    accumulate,
    batches,
    clock,
    dialect_insert,
    fetch_all,
    fetch_first,
    fetch_one,
    file_system_time,
    has_rows,
    identity,
    insert_many,
    lock_catalog,
    now,
    select_fields,
    upsert,
)
from kvgraft_registry.catalog.database.transactions import Database

__all__ = [
    "Condition",
    "Database",
    "Query",
    "Transaction",
    "accumulate",
    "batches",
    "clock",
    "dialect_insert",
    "fetch_all",
    "fetch_first",
    "fetch_one",
    "file_system_time",
    "has_rows",
    "identity",
    "insert_many",
    "lock_catalog",
    "now",
    "select_fields",
    "sqlite_file",
    "until_done",
    "upsert",
]
