"""An index of the log's notices and, on PostgreSQL, a lookup that is one statement."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# catalog/lookup.py explains the search, and has the same one for SQLite. A function keeps its plans in each
# server process, which a prepared statement does not do behind a pooler. They must suit any size of table.
_LOOKUP = """
CREATE FUNCTION kvgraft_lookup_1(
    space text, keys bytea, formats int, depositor_list text, replayer_list text, replays int,
    accept_replayed boolean, prompt_opening bytea, held_list text,
    OUT depth int, OUT found_signer text, OUT found_artifact bigint, OUT found_digest bytea,
    OUT manifest bytea, OUT envelopes bytea[], OUT other_signers text[], OUT other_fingerprints bytea[]
)
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    depositors text[] := string_to_array(depositor_list, ',');
    replayers text[] := string_to_array(replayer_list, ',');
    total int := length(keys) / 32 / formats;
    high int := total;
    probe int := total;
    wanted bytea;
    hit record;
    last_fingerprint bytea := '';
BEGIN
    depth := 0;
    WHILE depth < high LOOP
        FOR format IN 0 .. formats - 1 LOOP
            wanted := substr(keys, ((probe - 1) * formats + format) * 32 + 1, 32);
            SELECT s.signer, s.artifact INTO hit FROM steps s
            WHERE s.namespace = space AND s.key = wanted AND s.signer = ANY (depositors)
                AND (s.deposited OR accept_replayed)
                AND (
                    SELECT count(*) FILTER (WHERE a.kind = 'dispute') = 0
                        AND count(*) FILTER (WHERE a.kind = 'replay' AND a.signer <> s.signer) >= replays
                    FROM attestations a WHERE a.artifact = s.artifact AND a.signer = ANY (replayers)
                )
            ORDER BY s.signer, s.artifact LIMIT 1;
            IF FOUND AND (depth < probe OR (hit.signer, hit.artifact) < (found_signer, found_artifact)) THEN
                depth := probe;
                found_signer := hit.signer;
                found_artifact := hit.artifact;
            END IF;
        END LOOP;
        IF depth < probe THEN
            high := probe - 1;
        END IF;
        probe := CASE WHEN depth = 0 THEN 1 ELSE (depth + high + 1) / 2 END;
    END LOOP;

    IF depth > 0 THEN
        SELECT a.digest,
            (
                SELECT m.data FROM manifests m
                WHERE m.artifact = a.id AND strpos(held_list, encode(a.digest, 'hex')) = 0
            ),
            ARRAY(
                SELECT t.envelope FROM attestations t
                WHERE t.artifact = a.id AND t.signer = ANY (depositors || replayers) ORDER BY t.kind, t.signer
            )
        INTO found_digest, manifest, envelopes FROM artifacts a WHERE a.id = found_artifact;
        RETURN;
    END IF;

    other_signers := '{}';
    other_fingerprints := '{}';
    FOR format IN 0 .. least(total, 1) * formats - 1 LOOP
        wanted := substr(keys, format * 32 + 1, 32);
        SELECT s.signer INTO hit FROM steps s
        WHERE s.namespace = space AND s.key = wanted AND s.deposited ORDER BY s.signer LIMIT 1;
        IF FOUND THEN
            other_signers := ARRAY(
                SELECT s.signer FROM steps s
                WHERE s.namespace = space AND s.key = wanted AND s.deposited AND s.signer = ANY (depositors)
                ORDER BY s.signer LIMIT 1
            ) || other_signers || hit.signer;
        END IF;
    END LOOP;
    WHILE prompt_opening IS NOT NULL AND cardinality(other_fingerprints) < 8 LOOP
        SELECT a.fingerprint, a.fingerprint_fields INTO hit FROM artifacts a
        WHERE a.namespace = space AND a.opening = prompt_opening AND a.fingerprint > last_fingerprint
        ORDER BY a.fingerprint LIMIT 1;
        EXIT WHEN NOT FOUND;
        last_fingerprint := hit.fingerprint;
        other_fingerprints := other_fingerprints || hit.fingerprint_fields;
    END LOOP;
END
$$
"""


def upgrade() -> None:
    notice = sa.text("event IN ('key-retire', 'key-revoke', 'dispute')")
    op.create_index("log_notices", "log_entries", ["number"], sqlite_where=notice, postgresql_where=notice)
    if op.get_bind().dialect.name == "postgresql":
        op.get_bind().exec_driver_sql(_LOOKUP)
