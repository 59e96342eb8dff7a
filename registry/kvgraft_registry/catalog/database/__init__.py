"""Transactions on the catalog, alike on SQLite and PostgreSQL."""

from kvgraft_registry.catalog.database.statements import (
    Transaction,
    batches,
    has_table,
    identity,
    insert_many,
    lock_catalog,
    now,
    upsert,
)
from kvgraft_registry.catalog.database.transactions import Database, until_done

__all__ = [
    "Database",
    "Transaction",
    "batches",
    "has_table",
    "identity",
    "insert_many",
    "lock_catalog",
    "now",
    "until_done",
    "upsert",
]
