"""An index of the log's notices and, on PostgreSQL, a lookup that is one statement."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# catalog/lookup.py explains the search, and has the same one for SQLite. A function keeps its plans in each
# server process, which a prepared statement does not do behind a pooler. They must suit any size of table.
# It answers several lookups in order, and stops early once it has 4 MB to send.
_LOOKUP = """
CREATE FUNCTION kvgraft_lookup_1(space text, questions json) RETURNS TABLE (
    depth int, found_signer text, found_artifact bigint, found_digest bytea,
    manifest bytea, envelopes bytea[], other_signers text[], other_fingerprints bytea[]
)
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET lock_timeout = '3s'
AS $$
DECLARE
    keys bytea;
    formats int;
    depositors text[];
    replayers text[];
    replays int;
    accept_replayed boolean;
    prompt_opening bytea;
    held text[];
    total int;
    high int;
    probe int;
    wanted bytea;
    hit record;
    last_fingerprint bytea;
    sent bigint := 0;
BEGIN
    FOR keys, formats, depositors, replayers, replays, accept_replayed, prompt_opening, held IN
        SELECT decode(q.keys, 'hex'), q.formats, q.depositors, q.replayers, q.replays, q.accept_replayed,
            decode(q.opening, 'hex'), q.held
        FROM json_to_recordset(questions) AS q(
            keys text, formats int, depositors text[], replayers text[], replays int,
            accept_replayed boolean, opening text, held text[]
        )
    LOOP
        total := length(keys) / 32 / formats;
        high := total;
        probe := total;
        depth := 0;
        -- First by the index alone, which costs half as much. Nearly always, trust then changes nothing.
        WHILE formats = 1 AND depth < high LOOP
            wanted := substr(keys, probe * 32 - 31, 32);
            PERFORM FROM steps s WHERE s.namespace = space AND s.key = wanted LIMIT 1;
            IF FOUND THEN
                depth := probe;
            ELSE
                high := probe - 1;
            END IF;
            probe := CASE WHEN depth = 0 THEN 1 ELSE (depth + high + 1) / 2 END;
        END LOOP;
        probe := high;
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
                IF FOUND AND (depth < probe OR (hit.signer, hit.artifact) < (found_signer, found_artifact))
                THEN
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

        other_signers := '{}';
        other_fingerprints := '{}';
        IF depth > 0 THEN
            SELECT a.digest,
                (
                    SELECT m.data FROM manifests m
                    WHERE m.artifact = a.id AND encode(a.digest, 'hex') <> ALL (held)
                ),
                ARRAY(
                    SELECT t.envelope FROM attestations t
                    WHERE t.artifact = a.id AND t.signer = ANY (depositors || replayers)
                    ORDER BY t.kind, t.signer
                )
            INTO found_digest, manifest, envelopes FROM artifacts a WHERE a.id = found_artifact;
        ELSE
            manifest := NULL;
            envelopes := '{}';
            FOR format IN 0 .. least(total, 1) * formats - 1 LOOP
                wanted := substr(keys, format * 32 + 1, 32);
                SELECT s.signer INTO hit FROM steps s
                WHERE s.namespace = space AND s.key = wanted AND s.deposited ORDER BY s.signer LIMIT 1;
                IF FOUND THEN
                    other_signers := ARRAY(
                        SELECT s.signer FROM steps s
                        WHERE s.namespace = space AND s.key = wanted AND s.deposited
                            AND s.signer = ANY (depositors)
                        ORDER BY s.signer LIMIT 1
                    ) || other_signers || hit.signer;
                END IF;
            END LOOP;
            last_fingerprint := '';
            WHILE prompt_opening IS NOT NULL AND cardinality(other_fingerprints) < 8 LOOP
                SELECT a.fingerprint, a.fingerprint_fields INTO hit FROM artifacts a
                WHERE a.namespace = space AND a.opening = prompt_opening AND a.fingerprint > last_fingerprint
                ORDER BY a.fingerprint LIMIT 1;
                EXIT WHEN NOT FOUND;
                last_fingerprint := hit.fingerprint;
                other_fingerprints := other_fingerprints || hit.fingerprint_fields;
            END LOOP;
        END IF;
        RETURN NEXT;
        sent := sent + coalesce(length(manifest), 0) + pg_column_size(envelopes || other_fingerprints);
        EXIT WHEN sent > 4000000;
    END LOOP;
END
$$
"""


def upgrade() -> None:
    notice = sa.text("event IN ('key-retire', 'key-revoke', 'dispute', 'notice')")
    op.create_index("log_notices", "log_entries", ["number"], sqlite_where=notice, postgresql_where=notice)
    if op.get_bind().dialect.name == "postgresql":
        op.get_bind().exec_driver_sql(_LOOKUP)
