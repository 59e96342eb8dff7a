"""What makes a change last: tombstones' marks, sign-outs, the store's proof, and the order of master keys."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    _add_safeguards()
    _add_erasure()
    op.create_table(
        "ended_sessions",
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_ended_sessions")),
    )
    op.create_index("ended_sessions_by_time", "ended_sessions", ["time"])


def _add_safeguards() -> None:
    op.create_table(
        "store_locations",
        sa.Column("location", sa.Text(), nullable=False),
        sa.Column("proof", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("location", name=op.f("pk_store_locations")),
    )
    artifact_id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "used_after",
        sa.Column("artifact", artifact_id, autoincrement=False, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["artifact"], ["artifacts.id"], name=op.f("fk_used_after_artifact"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("artifact", "time", name=op.f("pk_used_after")),
    )
    op.create_table(
        "master_keys",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("retired", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_master_keys")),
    )


def _add_erasure() -> None:
    op.create_table(
        "removed",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("object", sa.Text(), nullable=False),
        sa.Column("description", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["object"],
            ["objects.key"],
            name=op.f("fk_removed_object"),
            ondelete="CASCADE",
            onupdate="CASCADE",
        ),
        sa.PrimaryKeyConstraint("namespace", "digest", name=op.f("pk_removed")),
    )
    op.create_index("removed_by_object", "removed", ["object"])
    op.create_table(
        "marks",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("artifact", sa.LargeBinary(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("mark", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "artifact", "digest", name=op.f("pk_marks")),
    )
    op.create_table(
        "open_erasures",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "id", name=op.f("pk_open_erasures")),
    )
