"""Comparing a catalog with the tables that the code expects."""

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from kvgraft_registry.catalog import schema


def schema_differences(db):
    return compare_metadata(MigrationContext.configure(db), schema.metadata)
