"""PostgreSQL as people run it: behind a pooler, with a standby, and with replicas that stop."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

import kvgraft
from tests.support import servers
from tests.support.artifacts import matches, put, writers


def test_it_works_through_pgbouncer_and_leaves_nothing_in_a_session(serve, tmp_path):
    with (
        servers.Postgres(tmp_path / "db") as postgres,
        servers.PgBouncer(tmp_path / "pooler", postgres) as pooler,
    ):
        replica = serve("--database", url := pooler.new_database())
        registry = kvgraft.connect(replica.address, token=replica.token({"*": "admin"}))
        with writers(registry, 4) as acknowledged:
            servers.wait_until(lambda: len(acknowledged) > 30)
        assert all(matches(registry, made.tokens) for made in acknowledged)
        assert registry.collect(keep_last=1).artifacts and not registry.audit(read_data=1).findings
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as db:
            query = "SELECT current_setting('lock_timeout'), (SELECT count(*) FROM pg_prepared_statements)"
            assert {db.execute(query).fetchone() for _ in range(20)} == {("0", 0)}
        assert "UNAVAILABLE" not in replica.log.read_text()


@pytest.mark.slow
def test_nothing_acknowledged_is_lost_across_a_crash_or_a_switchover(serve, tmp_path):
    with ExitStack() as stack:
        pair = servers.Pair(tmp_path, stack)
        registry = kvgraft.connect(serve("--no-auth", "--database", pair.new_database()).address)

        def more():
            count = len(acknowledged)
            servers.wait_until(lambda: len(acknowledged) > count + 8)

        with writers(registry, 3) as acknowledged:
            more()
            pair.fail_over()
            more()
        assert not registry.audit(read_data=1).findings
        # The old primary stays up with its connections open, and only refuses to write.
        old, new = pair.servers
        old.wait_for_standby()
        old.sql("ALTER SYSTEM SET default_transaction_read_only = on")
        old.sql("SELECT pg_reload_conf()")
        new.sql("ALTER SYSTEM RESET synchronous_standby_names")
        new.sql("SELECT pg_reload_conf(), pg_promote()")
        acknowledged.append(put(registry, range(8)))
        old.stop()
        assert all(registry.verify(made.digest) for made in acknowledged) and not registry.audit().findings


@pytest.mark.slow
def test_the_others_write_again_after_a_replica_stops_in_a_commit(serve, postgres, tmp_path):
    url = postgres.new_database()
    flags = ["--no-auth", "--database", url, "--store", tmp_path / "store"]
    stopped = serve(*flags)
    doomed, other = kvgraft.connect(stopped.address), kvgraft.connect(serve(*flags).address)
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with (
        psycopg.connect(url) as db,
        psycopg.connect(url, autocommit=True) as look,
        ThreadPoolExecutor(3) as pool,
    ):
        db.execute("SELECT * FROM catalog FOR UPDATE")
        queued = 3
        commits = [pool.submit(put, doomed, range(n, n + 8)) for n in range(queued)]
        servers.wait_until(lambda: look.execute(waiting).fetchone()[0] == queued)
        with stopped.frozen():
            db.commit()  # The stopped replica's session now takes the lock.
            started = time.monotonic()
            made = put(other, range(100, 108))
            assert 5 < time.monotonic() - started < 15
        assert all(other.verify(done.digest) for done in (made, *(commit.result() for commit in commits)))
    assert not other.audit().findings


def test_lookups_and_reads_go_on_while_every_writer_waits_for_the_lock(serve, postgres):
    url = postgres.new_database()
    replica = serve("--database", url, "--connections", "6")
    registry = kvgraft.connect(replica.address, token=replica.token({"*": "admin"}))
    made = put(registry, range(8))
    with psycopg.connect(url) as db, ThreadPoolExecutor(20) as pool:
        db.execute("SELECT * FROM catalog FOR UPDATE")
        tags = [pool.submit(registry.tag, made.digest, f"doc:{n}") for n in range(20)]
        servers.wait_until(lambda: db.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        threading.Event().wait(0.5)
        assert matches(registry, range(8)) and registry.verify(made.digest)
        assert not any(tag.done() for tag in tags)
        db.commit()
        assert all(tag.result() for tag in tags)
