"""Encrypted namespaces and their keys, delegations, and the replies to calls that may be sent again.

The triggers refuse plain data in an encrypted namespace. A call that began before the namespace was encrypted
would otherwise write some. They also refuse to doom an encrypted object except as `key_versions.DOOMED` does.
An encrypted object's key ends in `.k` and the key's version.
"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_IS_ENCRYPTED = "EXISTS (SELECT 1 FROM encrypted WHERE namespace = NEW.namespace)"
_REFUSAL = "the namespace is encrypted: upgrade kvgraft"
_GUARDS = {
    "no_plain_objects": ("INSERT ON objects", "NEW.key NOT LIKE '%.k%'"),
    "no_plain_prefixes": ("INSERT ON wanted", "substr(NEW.prefix, 1, 4) <> {magic}"),
    # The registry sets the stored size to zero as it dooms an encrypted object.
    "no_blind_quarantine": (
        "UPDATE OF state ON objects",
        "OLD.state = 'live' AND NEW.state = 'doomed' AND NEW.key LIKE '%.k%' AND NEW.stored_size <> 0",
    ),
}


def _guards() -> None:
    if op.get_bind().dialect.name == "sqlite":
        for name, (event, condition) in _GUARDS.items():
            when = condition.format(magic="X'4b564745'")
            op.execute(
                f"CREATE TRIGGER {name} BEFORE {event} WHEN {when} AND {_IS_ENCRYPTED} "
                f"BEGIN SELECT RAISE(ABORT, '{_REFUSAL}'); END"
            )
        return
    op.execute(
        "CREATE FUNCTION kvgraft_guard_encrypted() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"IF {_IS_ENCRYPTED} THEN RAISE '{_REFUSAL}' USING ERRCODE = 'check_violation'; END IF; "
        "RETURN NEW; END $$"
    )
    for name, (event, condition) in _GUARDS.items():
        when = condition.format(magic="decode('4b564745', 'hex')")
        op.execute(
            f"CREATE TRIGGER {name} BEFORE {event} FOR EACH ROW WHEN ({when}) "
            "EXECUTE FUNCTION kvgraft_guard_encrypted()"
        )


def upgrade() -> None:
    op.create_table(
        "encrypted",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("change", sa.Text(), nullable=False),
        sa.Column("settled", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", name=op.f("pk_encrypted")),
    )
    op.create_table(
        "data_keys",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("master", sa.Text(), nullable=False),
        sa.Column("wrapped", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "version", "master", name=op.f("pk_data_keys")),
    )
    op.create_table(
        "delegations",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("namespace", "key", "id", "root")),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("envelope", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "key", "id", name=op.f("pk_delegations")),
    )
    op.create_table(
        "replies",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("reply", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_replies")),
    )
    _guards()
