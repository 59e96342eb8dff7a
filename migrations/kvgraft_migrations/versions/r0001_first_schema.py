"""The first schema."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "artifacts",
        sa.Column("id", _ID, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        sa.Column("opening", sa.LargeBinary(), nullable=True),
        sa.Column("prompt", sa.LargeBinary(), nullable=True),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.Column("fingerprint_fields", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_artifacts")),
        sa.UniqueConstraint("namespace", "digest", name=op.f("uq_artifacts_namespace_digest")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "artifacts_by_opening", "artifacts", ["namespace", "opening", "fingerprint"], unique=False
    )
    op.create_index("artifacts_in_order", "artifacts", ["namespace", "id"], unique=False)
    op.create_table(
        "catalog",
        sa.Column("id", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("changes", sa.BigInteger(), nullable=False),
        sa.Column("log_size", sa.BigInteger(), nullable=False),
        sa.Column("log_key", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_catalog")),
    )
    op.create_table(
        "ended_keys",
        sa.Column("key", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_ended_keys")),
    )
    op.create_table(
        "immutable_tags",
        sa.Column("namespace", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("tag", sa.Text(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("namespace", "name", "tag", name=op.f("pk_immutable_tags")),
    )
    op.create_table(
        "log_entries",
        sa.Column("number", _ID, autoincrement=False, nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("attestation", sa.LargeBinary(), nullable=True),
        sa.Column("leaf", sa.LargeBinary(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_log_entries")),
    )
    op.create_index("log_by_attestation", "log_entries", ["attestation"], unique=False)
    op.create_index("log_by_namespace", "log_entries", ["namespace", "number"], unique=False)
    op.create_table(
        "log_nodes",
        sa.Column("place", _ID, autoincrement=False, nullable=False),
        sa.Column("hash", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("place", name=op.f("pk_log_nodes")),
    )
    op.create_table(
        "objects",
        sa.Column("key", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("stored_size", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_objects")),
    )
    op.create_index("objects_by_chunk", "objects", ["namespace", "digest", "key"], unique=False)
    op.create_index(
        "one_live_object_per_chunk",
        "objects",
        ["namespace", "digest"],
        unique=True,
        sqlite_where=sa.text("state = 'live'"),
        postgresql_where=sa.text("state = 'live'"),
    )
    op.create_table(
        "quotas",
        sa.Column("namespace", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", name=op.f("pk_quotas")),
    )
    op.create_table(
        "reads",
        sa.Column("number", _ID, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("artifact", sa.LargeBinary(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("purpose", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_reads")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "reads_by_artifact", "reads", ["namespace", "artifact", "actor", "purpose", "time"], unique=False
    )
    op.create_index("reads_by_time", "reads", ["time"], unique=False)
    op.create_table(
        "sessions",
        sa.Column("id", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_sessions")),
    )
    op.create_table(
        "signers",
        sa.Column("namespace", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("key", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("active", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "key", name=op.f("pk_signers")),
    )
    op.create_table(
        "tokens",
        sa.Column("number", _ID, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("secret_digest", sa.LargeBinary(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("grants", sa.Text(), nullable=False),
        sa.Column("made_by", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("revoked", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_tokens")),
        sa.UniqueConstraint("id", name=op.f("uq_tokens_id")),
    )
    op.create_table(
        "artifact_chunks",
        sa.Column("artifact", _ID, autoincrement=False, nullable=False),
        sa.Column("digest", sa.LargeBinary(), autoincrement=False, nullable=False),
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["artifact"], ["artifacts.id"], name=op.f("fk_artifact_chunks_artifact"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("artifact", "digest", name=op.f("pk_artifact_chunks")),
    )
    op.create_index(
        "artifacts_by_chunk", "artifact_chunks", ["namespace", "digest", "artifact"], unique=False
    )
    op.create_table(
        "attestations",
        sa.Column("artifact", _ID, autoincrement=False, nullable=False),
        sa.Column("kind", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("signer", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("envelope", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["artifact"], ["artifacts.id"], name=op.f("fk_attestations_artifact"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("artifact", "kind", "signer", name=op.f("pk_attestations")),
    )
    op.create_table(
        "leases",
        sa.Column("session", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("key", sa.Text(), autoincrement=False, nullable=False),
        sa.ForeignKeyConstraint(
            ["session"], ["sessions.id"], name=op.f("fk_leases_session"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("session", "key", name=op.f("pk_leases")),
    )
    op.create_index("leases_by_object", "leases", ["key"], unique=False)
    op.create_table(
        "manifests",
        sa.Column("artifact", _ID, autoincrement=False, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["artifact"], ["artifacts.id"], name=op.f("fk_manifests_artifact"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("artifact", name=op.f("pk_manifests")),
    )
    op.create_table(
        "names",
        sa.Column("artifact", _ID, autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("change", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["artifact"], ["artifacts.id"], name=op.f("fk_names_artifact"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("artifact", "name", name=op.f("pk_names")),
    )
    op.create_table(
        "step_results",
        sa.Column("namespace", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("key", sa.LargeBinary(), autoincrement=False, nullable=False),
        sa.Column("part", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("result", sa.LargeBinary(), autoincrement=False, nullable=False),
        sa.Column("artifact", _ID, autoincrement=False, nullable=False),
        sa.ForeignKeyConstraint(
            ["artifact"], ["artifacts.id"], name=op.f("fk_step_results_artifact"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint(
            "namespace", "key", "part", "result", "artifact", name=op.f("pk_step_results")
        ),
        sqlite_with_rowid=False,
    )
    op.create_index("step_results_by_artifact", "step_results", ["artifact"], unique=False)
    op.create_table(
        "steps",
        sa.Column("namespace", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("key", sa.LargeBinary(), autoincrement=False, nullable=False),
        sa.Column("signer", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("artifact", _ID, autoincrement=False, nullable=False),
        sa.Column("deposited", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["artifact"], ["artifacts.id"], name=op.f("fk_steps_artifact"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("namespace", "key", "signer", "artifact", name=op.f("pk_steps")),
        sqlite_with_rowid=False,
    )
    op.create_index("steps_by_artifact", "steps", ["artifact"], unique=False)
    op.create_table(
        "tags",
        sa.Column("namespace", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("tag", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), autoincrement=False, nullable=False),
        sa.Column("artifact", _ID, nullable=True),
        sa.Column("counter", sa.BigInteger(), nullable=False),
        sa.Column("signer", sa.Text(), nullable=False),
        sa.Column("envelope", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["artifact"], ["artifacts.id"], name=op.f("fk_tags_artifact")),
        sa.PrimaryKeyConstraint("namespace", "name", "tag", "fingerprint", name=op.f("pk_tags")),
    )
    op.create_index("tags_by_artifact", "tags", ["artifact"], unique=False)
    first_row = sa.text("INSERT INTO catalog (id, changes, log_size, log_key) VALUES (:id, 0, 0, :key)")
    op.execute(first_row.bindparams(id=secrets.token_hex(16), key=secrets.token_bytes(32)))
