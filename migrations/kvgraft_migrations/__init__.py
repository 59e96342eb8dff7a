"""The catalog's Alembic revisions. A released revision is never edited: add the next one."""

import threading
from pathlib import Path

from sqlalchemy import Connection

# Listed here, so that opening a current catalog does not have to import Alembic.
REVISIONS = ("0001",)
HEAD = REVISIONS[-1]

# Alembic keeps the running migration in module globals.
_lock = threading.Lock()


def upgrade(connection: Connection) -> None:
    """Apply the missing revisions, inside the caller's transaction."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _lock:
        command.upgrade(config, HEAD)
