"""Learning: which namespaces do it, the queue of wanted prefixes, and the artifacts that came of them."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "learning",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("enabled", sa.Boolean(), nullable=False),
        sa.Column("keep_seconds", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", name=op.f("pk_learning")),
    )
    op.create_table(
        "wanted",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("posts", sa.BigInteger(), nullable=False),
        sa.Column("posted_by", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("lease", sa.Text(), nullable=True),
        sa.Column("free_at", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("failure", sa.Text(), nullable=False),
        sa.Column("prefix", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "key", name=op.f("pk_wanted")),
    )
    op.create_table(
        "learned",
        sa.Column("artifact", _ID, autoincrement=False, nullable=False),
        sa.ForeignKeyConstraint(
            ["artifact"], ["artifacts.id"], name=op.f("fk_learned_artifact"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("artifact", name=op.f("pk_learned")),
    )
