"""Large catalogs on PostgreSQL, laid down directly, and the lookups that find what is in them."""

import hashlib
import random
import time

import psycopg

import kvgraft
from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.formats import log_format, merkle
from kvgraft.formats.keys import SigningKey
from kvgraft.v1 import registry_pb2 as pb
from tests.support.artifacts import key_of, put

STEPS = 25

# Each is a copy of one real artifact's rows, under other keys.
_ARTIFACTS = """
CREATE TEMPORARY TABLE numbers AS SELECT {first} + n AS n FROM generate_series(1, {count}) n;
INSERT INTO artifacts SELECT n, namespace, sha256(('a' || n)::bytea), kind, fingerprint,
    sha256(('o' || n)::bytea), prompt, model, tokens, size, created_at, used_at, fingerprint_fields
    FROM artifacts, numbers WHERE id = {first};
INSERT INTO manifests SELECT n, data FROM manifests, numbers WHERE artifact = {first};
INSERT INTO attestations SELECT n, kind, signer, envelope FROM attestations, numbers WHERE artifact = {first};
INSERT INTO steps SELECT '{namespace}',
    sha256((CASE WHEN s < {shared} THEN 0 ELSE n - {first} END || ' ' || s)::bytea), '{key}', n, true
    FROM numbers, generate_series(0, {steps} - 1) s;
SELECT setval(pg_get_serial_sequence('artifacts', 'id'), {first} + {count});
"""
_THE_REST = """
CREATE TEMPORARY TABLE parts AS SELECT n, sha256((n || ' ' || s)::bytea) AS digest
    FROM numbers, generate_series(0, {steps} - 1) s;
INSERT INTO objects SELECT 'chunks/' || encode(digest, 'hex'), '{namespace}', digest, 64, 64, 'live'
    FROM parts;
INSERT INTO artifact_chunks SELECT n, digest, '{namespace}' FROM parts;
INSERT INTO step_results SELECT '{namespace}', digest, 0, digest, n FROM parts;
INSERT INTO tags SELECT namespace, name, 'v' || n, fingerprint, n, counter, signer, envelope
    FROM tags, numbers WHERE artifact = {first};
INSERT INTO names SELECT n, name, change FROM names, numbers WHERE artifact = {first};
"""


def connect(replica, namespace="default", right="admin", **more):
    token = replica.token({namespace: right})
    return kvgraft.connect(replica.address, token=token, namespace=namespace, **more)


def fill(registry, url, count, *, steps=STEPS, shared=0, whole=False, unused=False):
    """`count` artifacts, whose first `shared` steps are the same. If `whole`, with chunks and a tag each."""
    put(registry, range(4 * steps), "model")
    with psycopg.connect(url, autocommit=True) as db:
        [first] = db.execute("SELECT max(id) FROM artifacts").fetchone()
        values = {"first": first, "count": count, "shared": shared, "steps": steps}
        db.execute(
            (_ARTIFACTS + _THE_REST * whole).format(
                key=key_of(registry).id, namespace=registry.namespace, **values
            )
        )
        if unused:
            db.execute("UPDATE artifacts SET used_at = 0 WHERE id > %s", [first])
        db.execute("VACUUM ANALYZE")
        db.execute("CHECKPOINT")


def lookups(registry, count, number, shared=0, seed=0):
    """Requests for prompts that share from one step to all with a stored one, each with that length."""
    chance, key = random.Random(seed), key_of(registry).id
    for _ in range(number):
        n, held = chance.randint(1, count), chance.randint(1, STEPS)
        keys = [Digest.of(f"{0 if s < shared else n} {s if s < held else -s}".encode()) for s in range(STEPS)]
        yield (
            pb.LookupPrefixRequest(
                namespace=registry.namespace, step_keys=keys, depositors=[key], replayers=[key]
            ),
            held,
        )


def timed_lookup(registry, request, held):
    started = time.perf_counter()
    reply = registry.connection.catalog.service.call(request, pb.LookupPrefixResponse)
    seconds = time.perf_counter() - started
    if reply.matched_steps != held:
        raise AssertionError(f"matched {reply.matched_steps} steps of {held}")
    return seconds


def grow_log(url, size, revocations):
    """To `size` true entries. They are changes of quota in ten namespaces, and some keys' revocations."""
    with psycopg.connect(url) as db:
        edge, chain, nodes = [], log_format.NO_NOTICES, []
        leaves = db.execute("SELECT leaf FROM log_entries ORDER BY number").fetchall()
        for index, (leaf,) in enumerate(leaves):
            merkle.append(edge, index, leaf)
        revoking = set(random.Random(0).sample(range(len(leaves), size), revocations))
        with db.cursor().copy("COPY log_entries (number, event, namespace, leaf, body) FROM STDIN") as rows:
            for index in range(len(leaves), size):
                event, namespace, key = "quota", f"tenant-{index % 10}", None
                if index in revoking:
                    event, namespace, key = log_format.REVOKE, log_format.PUBLIC, SigningKey().id
                salt = hashlib.sha256(b"%d" % index).hexdigest()[:32]
                body = canonical.encode(
                    log_format.Body(salt, 1, namespace, "benchmark", key=key, detail="none")
                )
                leaf = canonical.encode(
                    log_format.Leaf(1, event, log_format.scope(namespace), Digest.of(body), chain)
                )
                chain = log_format.chained(chain, index, leaf) if key else chain
                rows.write_row((index, event, namespace, leaf, body))
                nodes += [
                    ((index >> n) * 64 + n, node) for n, node in enumerate(merkle.append(edge, index, leaf))
                ]
        with db.cursor().copy("COPY log_nodes FROM STDIN") as rows:
            for node in nodes:
                rows.write_row(node)
        db.execute("UPDATE catalog SET log_size = %s", [size])
        db.execute("ANALYZE")
