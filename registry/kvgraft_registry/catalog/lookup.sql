-- The longest-prefix lookup on PostgreSQL. lookup.py explains the search, and has the same one in Python.
--
-- It answers several questions in order, and stops early once it has 4 MB to send.
--
-- It is a function because a function keeps its plans in each server process, which a prepared statement does
-- not do behind a pooler. Those plans must suit any size of table. `Database.migrate` installs it under a name
-- that ends in this file's hash, so a change here needs no revision.
CREATE FUNCTION {name}(space text, questions json) RETURNS TABLE (
    -- How many steps the best match holds. Zero is a miss.
    depth int,
    -- The match.
    found_signer text, found_artifact bigint, found_digest bytea, manifest bytea, envelopes bytea[],
    -- The reasons for a miss.
    other_signers text[], other_fingerprints bytea[]
)
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET lock_timeout = '3s'
AS $$
DECLARE
    -- One question. `keys` has 32 bytes for each of the prompt's steps.
    keys bytea;
    depositors text[];
    replayers text[];
    replays int;
    accept_replayed boolean;
    prompt_opening bytea;
    held text[];

    -- A bisection knows that `depth` steps are stored, and that no more than `high` are.
    high int;
    probe int;
    step_key bytea;
    hit record;
    last_fingerprint bytea;
    sent_bytes bigint := 0;
BEGIN
    FOR keys, depositors, replayers, replays, accept_replayed, prompt_opening, held IN
        SELECT decode(q.keys, 'hex'), q.depositors, q.replayers, q.replays, q.accept_replayed,
            decode(q.opening, 'hex'), q.held
        FROM json_to_recordset(questions) AS q(
            keys text, depositors text[], replayers text[], replays int,
            accept_replayed boolean, opening text, held text[]
        )
    LOOP
        -- Bisect by the index alone, which costs half as much. Nearly always, trust then changes nothing.
        -- Most prompts are stored whole or not at all, so the last step is probed first, and then the first.
        depth := 0;
        high := length(keys) / 32;
        probe := high;
        WHILE depth < high LOOP
            step_key := substr(keys, probe * 32 - 31, 32);
            PERFORM FROM steps s WHERE s.namespace = space AND s.key = step_key LIMIT 1;
            IF FOUND THEN
                depth := probe;
            ELSE
                high := probe - 1;
            END IF;
            probe := CASE WHEN depth = 0 THEN 1 ELSE (depth + high + 1) / 2 END;
        END LOOP;

        -- Bisect again up to that depth, among the artifacts that the client would trust.
        depth := 0;
        probe := high;
        WHILE depth < high LOOP
            step_key := substr(keys, probe * 32 - 31, 32);
            SELECT s.signer, s.artifact INTO hit FROM steps s
            WHERE s.namespace = space AND s.key = step_key AND s.signer = ANY (depositors)
                AND (s.deposited OR accept_replayed)
                AND (
                    SELECT count(*) FILTER (WHERE a.kind = 'dispute') = 0
                        AND count(*) FILTER (WHERE a.kind = 'replay' AND a.signer <> s.signer) >= replays
                    FROM attestations a WHERE a.artifact = s.artifact AND a.signer = ANY (replayers)
                )
            ORDER BY s.signer, s.artifact LIMIT 1;
            IF FOUND THEN
                depth := probe;
                found_signer := hit.signer;
                found_artifact := hit.artifact;
            ELSE
                high := probe - 1;
            END IF;
            probe := CASE WHEN depth = 0 THEN 1 ELSE (depth + high + 1) / 2 END;
        END LOOP;

        other_signers := '{}';
        other_fingerprints := '{}';
        IF depth > 0 THEN
            -- Load the match, less a manifest that the client holds.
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

            -- Who has deposited the first step? One that the client trusts is the more useful reason.
            step_key := substr(keys, 1, 32);
            SELECT s.signer INTO hit FROM steps s
            WHERE s.namespace = space AND s.key = step_key AND s.deposited ORDER BY s.signer LIMIT 1;
            IF FOUND THEN
                other_signers := ARRAY(
                    SELECT s.signer FROM steps s
                    WHERE s.namespace = space AND s.key = step_key AND s.deposited
                        AND s.signer = ANY (depositors)
                    ORDER BY s.signer LIMIT 1
                ) || hit.signer;
            END IF;

            -- Which fingerprints have a prompt with this opening?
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
        sent_bytes := sent_bytes + coalesce(length(manifest), 0) + pg_column_size(envelopes || other_fingerprints);
        EXIT WHEN sent_bytes > 4000000;
    END LOOP;
END
$$
