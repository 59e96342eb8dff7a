"""The catalog's Alembic revisions. A released revision is never edited: add the next one.

A release refuses a catalog with a revision from `versions` that it does not know. Those in `additions` are
recorded apart, so an earlier release still serves the catalog. They may only add what it can ignore: a table,
an index, a function, or a column with a default. What they replace is removed one release later.
"""

import threading
from pathlib import Path

from sqlalchemy import Connection

# Listed here, so that opening a current catalog does not have to import Alembic.
REVISIONS = ("0001",)
ADDITIONS = ("0002", "0003", "0004", "0005", "0006", "0007", "0008")
HEAD = ADDITIONS[-1]

REVISION_TABLE, ADDITION_TABLE = "alembic_version", "alembic_addition"

# Alembic keeps the running migration in module globals.
_lock = threading.Lock()


def upgrade(connection: Connection) -> None:
    """Apply the missing revisions, inside the caller's transaction."""
    from alembic import command
    from alembic.config import Config

    here = str(Path(__file__).parent).replace("%", "%%")
    for folder, table in (("versions", REVISION_TABLE), ("additions", ADDITION_TABLE)):
        config = Config(attributes={"connection": connection, "table": table})
        config.set_main_option("script_location", here)
        config.set_main_option("path_separator", "newline")
        config.set_main_option("version_locations", f"{here}/{folder}")
        with _lock:
            command.upgrade(config, "head")
