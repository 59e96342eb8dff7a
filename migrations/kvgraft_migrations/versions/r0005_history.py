"""Daily totals, the log's entries by artifact, and the objects that an erasure has yet to destroy."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_SO_FAR = """
INSERT INTO daily_totals (namespace, day, name, amount)
SELECT namespace, {today}, 'artifacts', count(*) FROM artifacts GROUP BY namespace
UNION ALL SELECT namespace, {today}, 'stored_bytes', sum(stored_size) FROM objects WHERE state = 'live'
    GROUP BY namespace
UNION ALL SELECT namespace, day, result, sum(requests) FROM daily_use GROUP BY namespace, day, result
UNION ALL SELECT namespace, day, 'tokens', sum(tokens) FROM daily_use GROUP BY namespace, day
UNION ALL SELECT namespace, day, 'microseconds', sum(microseconds) FROM daily_use GROUP BY namespace, day
"""


def upgrade() -> None:
    op.create_table(
        "daily_totals",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("day", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("amount", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "day", "name", name=op.f("pk_daily_totals")),
    )
    op.execute(_SO_FAR.format(today=int(time.time() // 86_400)))
    op.create_table(
        "log_subjects",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("artifact", sa.LargeBinary(), nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("namespace", "artifact", "number", name=op.f("pk_log_subjects")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "erasing",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "key", name=op.f("pk_erasing")),
    )
