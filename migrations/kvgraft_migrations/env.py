"""Alembic runs this file for `kvgraft_migrations.upgrade`."""

from alembic import context

given = context.config.attributes
context.configure(connection=given["connection"], version_table=given["table"], transactional_ddl=True)
context.run_migrations()
