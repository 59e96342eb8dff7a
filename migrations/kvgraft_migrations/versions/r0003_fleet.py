"""An index of the log's notices."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    notice = sa.text("event IN ('key-retire', 'key-revoke', 'dispute', 'notice')")
    op.create_index("log_notices", "log_entries", ["number"], sqlite_where=notice, postgresql_where=notice)
