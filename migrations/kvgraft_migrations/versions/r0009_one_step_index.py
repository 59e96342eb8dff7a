"""Index the steps of every manifest format under their own keys, and count the daily totals once more."""

import hashlib
import json
import time

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

# A manifest is canonical JSON, so the database can pick out those that are worth parsing.
_FORMAT_2 = b'"format":2,'
_HAS_FORMAT_2 = {"sqlite": "instr(data, :text) > 0", "postgresql": "position(:text IN data) > 0"}
_MANIFEST = sa.text("SELECT namespace, data FROM artifacts JOIN manifests ON artifact = id WHERE id = :id")
_REINDEX = sa.text(
    "UPDATE steps SET key = :step_key WHERE namespace = :namespace AND key = :hashed_key AND artifact = :id"
)

# A stored catalog can have changes that are not in its totals. Today gets what each total lacks.
_RECOUNT = """
INSERT INTO daily_totals (namespace, day, name, amount)
SELECT namespace, {today}, name, sum(amount) FROM (
    SELECT namespace, name, -amount AS amount FROM daily_totals
        WHERE name IN ('artifacts', 'stored_bytes', 'needed_bytes')
    UNION ALL SELECT namespace, 'artifacts', 1 FROM artifacts
    UNION ALL SELECT namespace, 'stored_bytes', stored_size FROM objects WHERE state = 'live'
    UNION ALL SELECT namespace, 'needed_bytes', stored_size FROM objects WHERE state = 'live' AND EXISTS (
        SELECT 1 FROM artifact_chunks held
        WHERE held.namespace = objects.namespace AND held.digest = objects.digest
    )
) changes GROUP BY namespace, name HAVING sum(amount) <> 0
ON CONFLICT (namespace, day, name) DO UPDATE SET amount = daily_totals.amount + excluded.amount
"""


def upgrade() -> None:
    db = op.get_bind()
    _reindex_format_2(db)
    op.execute(_RECOUNT.format(today=int(time.time() // 86_400)))
    if db.dialect.name == "postgresql":
        # The lookup that searched the hashed keys. The registry installs its own, from catalog/lookup.sql.
        op.execute("DROP FUNCTION IF EXISTS kvgraft_lookup_1(text, json)")


def _reindex_format_2(db: sa.Connection) -> None:
    """Replace the hashes under which the steps of format 2 were indexed with the step keys themselves."""
    query = sa.text(f"SELECT artifact FROM manifests WHERE {_HAS_FORMAT_2[db.dialect.name]}")
    for number in db.execute(query, {"text": _FORMAT_2}).scalars().all():
        namespace, manifest = db.execute(_MANIFEST, {"id": number}).one()
        changes = [
            {"id": number, "namespace": namespace, "step_key": key, "hashed_key": _hashed(key)}
            for key in _step_keys(manifest)
        ]
        if changes:
            db.execute(_REINDEX, changes)


def _step_keys(manifest: bytes) -> list[bytes]:
    try:
        steps = json.loads(manifest)["steps"]
        return [bytes.fromhex(step["key"].removeprefix("sha256:")) for step in steps]
    except (ValueError, KeyError, TypeError, AttributeError):
        return []  # A damaged manifest must not stop the upgrade. It is for an audit to report.


def _hashed(step_key: bytes) -> bytes:
    return hashlib.sha256(b"kvgraft.index.v2\0" + step_key).digest()
