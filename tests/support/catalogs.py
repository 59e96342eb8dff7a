"""Comparing a catalog with the tables that the code expects."""

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from kvgraft_migrations import ADDITION_TABLE
from kvgraft_registry.catalog import schema


def schema_differences(db):
    options = {"include_name": lambda name, kind, parents: name != ADDITION_TABLE}
    return compare_metadata(MigrationContext.configure(db, opts=options), schema.metadata)
