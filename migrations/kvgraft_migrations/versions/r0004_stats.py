"""Statistics: each day's hits and misses, and the reports that have been counted."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "daily_use",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("artifact", sa.LargeBinary(), nullable=False),
        sa.Column("day", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        sa.Column("result", sa.Text(), nullable=False),
        *(
            sa.Column(name, sa.BigInteger(), nullable=False)
            for name in ("requests", "tokens", "microseconds")
        ),
        sa.PrimaryKeyConstraint(
            "namespace", "artifact", "day", "fingerprint", "result", name=op.f("pk_daily_use")
        ),
    )
    op.create_index("daily_use_by_day", "daily_use", ["day"])
    op.create_table(
        "use_reports",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_use_reports")),
    )
    op.create_index("use_reports_by_time", "use_reports", ["time"])
