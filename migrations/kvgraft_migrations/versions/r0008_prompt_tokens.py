"""Where prompts' tokens came from, when artifacts were read, and a total of the bytes that they need."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

# Nothing says what awaited a collection on earlier days. So they get all that was stored, and today gets
# the difference from what is needed now.
_NEEDED_SO_FAR = """
INSERT INTO daily_totals (namespace, day, name, amount)
SELECT namespace, day, 'needed_bytes', sum(amount) FROM (
    SELECT namespace, day, amount FROM daily_totals WHERE name = 'stored_bytes'
    UNION ALL SELECT namespace, {today}, -amount FROM daily_totals WHERE name = 'stored_bytes'
    UNION ALL SELECT namespace, {today}, stored_size FROM objects WHERE state = 'live' AND EXISTS (
        SELECT 1 FROM artifact_chunks held
        WHERE held.namespace = objects.namespace AND held.digest = objects.digest
    )
) changes GROUP BY namespace, day
"""

# A deposit sets the time of last use too. So where the reads have expired, a later deposit counts as one.
_READ_SO_FAR = """
INSERT INTO read_artifacts (artifact, time) SELECT id, coalesce(read_at, used_at) FROM (
    SELECT id, created_at, used_at, (
        SELECT max(reads.time) FROM reads
        WHERE reads.namespace = artifacts.namespace AND reads.artifact = artifacts.digest
    ) AS read_at FROM artifacts
) dated WHERE read_at IS NOT NULL OR used_at >= created_at + 60
"""


def upgrade() -> None:
    op.create_table(
        "daily_prompts",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("artifact", sa.LargeBinary(), nullable=False),
        sa.Column("day", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        *(
            sa.Column(name, sa.BigInteger(), nullable=False)
            for name in ("total", "from_memory", "from_registry")
        ),
        sa.PrimaryKeyConstraint("namespace", "artifact", "day", "fingerprint", name=op.f("pk_daily_prompts")),
    )
    op.create_index("daily_prompts_by_day", "daily_prompts", ["day"])
    op.create_table(
        "read_artifacts",
        sa.Column(
            "artifact",
            sa.BigInteger().with_variant(sa.Integer, "sqlite"),
            autoincrement=False,
            nullable=False,
        ),
        sa.Column("time", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["artifact"], ["artifacts.id"], name=op.f("fk_read_artifacts_artifact"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("artifact", name=op.f("pk_read_artifacts")),
    )
    op.execute(_READ_SO_FAR)
    op.create_index("artifacts_by_prompt", "artifacts", ["namespace", "prompt", "fingerprint"])
    # A catalog that was served on a full disk, without this revision, may have begun that total already.
    op.execute("DELETE FROM daily_totals WHERE name = 'needed_bytes'")
    op.execute(_NEEDED_SO_FAR.format(today=int(time.time() // 86_400)))
