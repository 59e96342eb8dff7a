"""Conversations: each namespace's settings, the turns, their index and their packs."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _of_turn(table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(["turn"], ["turns.id"], name=op.f(f"fk_{table}_turn"), ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "conversation_settings",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("enabled", sa.Boolean(), nullable=False),
        sa.Column("keep_seconds", sa.Double(), nullable=False),
        sa.Column("one_user", sa.Boolean(), nullable=False),
        sa.Column("era", sa.BigInteger(), nullable=False),
        sa.Column("secret", sa.LargeBinary(), nullable=False),
        sa.Column("cleared_to", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", name=op.f("pk_conversation_settings")),
    )
    op.create_table(
        "turns",
        sa.Column("id", _ID, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("caller", sa.LargeBinary(), nullable=False),
        sa.Column("signer", sa.Text(), nullable=False),
        sa.Column("parent", sa.LargeBinary(), nullable=True),
        sa.Column("children", sa.Integer(), nullable=False),
        sa.Column("depth", sa.Integer(), nullable=False),
        sa.Column("chain_bytes", sa.BigInteger(), nullable=False),
        sa.Column("stored_at", sa.Double(), nullable=False),
        sa.Column("manifest", sa.LargeBinary(), nullable=False),
        sa.Column("envelope", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_turns")),
        sa.UniqueConstraint("namespace", "digest", name=op.f("uq_turns_namespace_digest")),
        sqlite_autoincrement=True,
    )
    op.create_index("turns_by_age", "turns", ["namespace", "children", "stored_at"])
    op.create_index("turns_by_caller", "turns", ["namespace", "caller"])
    op.create_index("turns_in_order", "turns", ["namespace", "id"])
    op.create_table(
        "turn_index",
        sa.Column("name", sa.LargeBinary(), nullable=False),
        sa.Column("turn", _ID, autoincrement=False, nullable=False),
        _of_turn("turn_index"),
        sa.PrimaryKeyConstraint("name", "turn", name=op.f("pk_turn_index")),
        sqlite_with_rowid=False,
    )
    op.create_index("turn_index_by_turn", "turn_index", ["turn"])
    op.create_table(
        "turn_packs",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("turn", _ID, nullable=False),
        _of_turn("turn_packs"),
        sa.PrimaryKeyConstraint("namespace", "digest", name=op.f("pk_turn_packs")),
    )
    op.create_index("turn_packs_by_turn", "turn_packs", ["turn"])
