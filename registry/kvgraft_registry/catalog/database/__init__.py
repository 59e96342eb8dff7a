"""Transactions on the catalog, alike on SQLite and PostgreSQL."""

from kvgraft_registry.catalog.database.failures import until_done
from kvgraft_registry.catalog.database.locations import sqlite_file
from kvgraft_registry.catalog.database.statements import (
    Transaction,
    batches,
    file_system_time,
    has_table,
    identity,
    insert_many,
    lock_catalog,
    now,
    upsert,
)
from kvgraft_registry.catalog.database.transactions import Database

__all__ = [
    "Database",
    "Transaction",
    "batches",
    "file_system_time",
    "has_table",
    "identity",
    "insert_many",
    "lock_catalog",
    "now",
    "sqlite_file",
    "until_done",
    "upsert",
]
