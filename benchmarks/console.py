"""The console's pages, with 100,000 artifacts and with 1,000, on PostgreSQL."""

import time
from contextlib import ExitStack

import psycopg
import urllib3

from benchmarks import catalogs
from benchmarks.report import ratio
from kvgraft.base.digest import Digest
from kvgraft_worker.bench import interleave
from tests.support import servers

TRIALS = 15

# Each artifact has three log entries, a reader, and hits on three days.
_HISTORY = """
INSERT INTO log_entries
    SELECT 1000 + 3 * id + n, event, e.namespace, sha256(('e' || id || ' ' || n)::bytea), leaf, body
    FROM log_entries e, artifacts, generate_series(0, 2) n WHERE event = 'tag';
INSERT INTO log_subjects SELECT namespace, digest, 1000 + 3 * id + n FROM artifacts, generate_series(0, 2) n;
INSERT INTO reads (namespace, artifact, actor, purpose, time) SELECT namespace, digest, 'a', 'graft', used_at
    FROM artifacts;
INSERT INTO daily_use
    SELECT namespace, digest, (created_at / 86400)::int - 1 - n, fingerprint, 'hit', 1, 4, 900000
    FROM artifacts, generate_series(0, 2) n;
INSERT INTO daily_totals SELECT namespace, day, 'hit', count(*) FROM daily_use GROUP BY namespace, day;
ANALYZE;
"""


def _paths(count, artifact):
    within, middle = "/namespaces/default", count // 2
    return {
        "overview": "/",
        "namespaces": "/namespaces",
        "a namespace": within,
        "tags": f"{within}/tags?after=model:v5:{Digest.of(b'')}",
        "a search of tags": f"{within}/tags?q=model:v9",
        "a search that finds nothing": f"{within}/tags?q=nothing",
        "artifacts": f"{within}/artifacts?before={middle}",
        "an artifact": f"{within}/artifacts/{artifact}",
        "signers": f"{within}/signers",
        "log": f"{within}/log?before={3 * middle}",
        "disputes": f"{within}/disputes",
        "inside": f"{within}/tags?q=nothing&inside=1",
    }


def _trial(pool, url):
    def timed():
        started = time.perf_counter()
        if (status := pool.request("GET", url).status) != 200:
            raise AssertionError(f"{url} gave {status}")
        return 1000 * (time.perf_counter() - started)

    return timed


def run(folder, rounds):
    with ExitStack() as stack:
        postgres, trials = stack.enter_context(servers.Postgres(folder / "postgres")), {}
        for count in (1000, 100_000):
            flags = ["--database", postgres.new_database(), "--web", "127.0.0.1:0"]
            replica = stack.enter_context(servers.Replica(folder / f"replica-{count}", *flags))
            catalogs.fill(registry := catalogs.connect(replica), replica.database, count, steps=1, whole=True)
            paths = _paths(count, registry.inspect("model")[0].digest)
            with psycopg.connect(replica.database, autocommit=True) as db:
                db.execute(_HISTORY)
            pool = urllib3.PoolManager(headers={"Authorization": f"Bearer {replica.token({'*': 'admin'})}"})
            trials |= {
                (name, count): _trial(pool, replica.facts["web"] + path) for name, path in paths.items()
            }
        batches = [interleave(trials, TRIALS) for _ in range(rounds)]
    times = {name: [sorted(batch[name])[TRIALS // 2] for batch in batches] for name in trials}

    def compared(name, said, **target):
        return ratio(
            f"{said}, at 100,000 artifacts ÷ at 1,000",
            times[name, 100_000],
            times[name, 1000],
            "ms",
            **target,
        )

    pages = {name: compared(name, name) for name in paths if name != "inside"}
    print({name: page["behind"] for name, page in pages.items()})
    worst = max(pages, key=lambda name: pages[name]["median"])
    return [
        compared(worst, f"Of the console's {len(pages)} pages, the one that slows most ({worst})", at_most=2),
        compared("inside", "A search inside every tag, which the visitor asks for"),
    ]
