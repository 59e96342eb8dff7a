"""Overload, several processes, and what is kept off a request's path."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest

import kvgraft
from kvgraft.errors import RateLimited
from kvgraft.v1 import registry_pb2 as pb
from tests.support.artifacts import matches, put
from tests.support.proxy import Proxy
from tests.support.servers import on_s3, scrape, wait_until


def test_lookups_at_once_get_their_own_answers_and_a_bad_one_fails_alone(serve, postgres, monkeypatch):
    monkeypatch.setenv("KVGRAFT_WATCH", "off")
    registry = kvgraft.connect(serve("--no-auth", "--database", postgres.new_database()).address)
    made = [put(registry, range(100 * n, 100 * n + 4 * (n + 1))).digest for n in range(6)]
    bad = pb.LookupPrefixRequest(namespace="default", step_keys=["sha256:\0"])

    def look_up(n):
        if n == 7:
            with pytest.raises(kvgraft.InvalidInput, match="not a digest"):
                registry.connection.catalog.service.call(bad, pb.LookupPrefixResponse)
            return []
        return matches(registry, range(100 * n, 100 * n + 40), most=1)

    with ThreadPoolExecutor(24) as pool:
        found = list(pool.map(look_up, [*range(8)] * 30))
    assert found == [*([(digest, n + 1)] for n, digest in enumerate(made)), [], []] * 30


def test_one_tenants_hanging_downloads_are_shed_and_leave_room_for_anothers(serve, minio, monkeypatch):
    monkeypatch.setenv("KVGRAFT_RETRY_FOR", "0s")
    with Proxy(minio) as proxy, ThreadPoolExecutor(40) as pool:
        replica, release = (
            serve("--no-auth", "--no-presign", *on_s3(minio, endpoint=proxy.endpoint)),
            threading.Event(),
        )
        noisy, quiet = (kvgraft.connect(replica.address, namespace=name) for name in ("noisy", "quiet"))
        chunk, made = put(noisy, range(4)).artifact.chunks[0], put(quiet, range(8))
        request = pb.ReadChunkRequest(namespace="noisy", digest=chunk.digest)
        noisy.connection.catalog.service.read_chunk(request)
        stuck = [path for _, path in proxy.requests if "/chunks/" in path][-1]
        proxy.fault = lambda r: None if r.path != stuck or release.wait(60) else 503
        reads = [pool.submit(noisy.connection.catalog.service.read_chunk, request) for _ in range(40)]
        wait_until(lambda: sum(read.done() for read in reads) == 22)
        assert quiet.verify(made.digest)
        release.set()
    assert sum(isinstance(read.exception(), RateLimited) for read in reads) == 22


def test_a_lookup_writes_nothing_on_its_path_and_is_recorded_afterwards(serve, postgres):
    url = postgres.new_database()
    registry = kvgraft.connect(serve("--no-auth", "--database", url).address)
    made = put(registry, range(8))
    with psycopg.connect(url) as db:
        db.execute("UPDATE artifacts SET used_at = 0")
        db.commit()
        db.execute("LOCK reads, artifacts IN EXCLUSIVE MODE")
        assert matches(registry, range(8)) == matches(registry, range(8)) == [(made.digest, 2)]
    wait_until(lambda: next(registry.artifacts()).used_at.timestamp() > 0, 10)
    assert [read.event for read in registry.log.reads()] == ["graft"]


def test_a_read_is_recorded_though_its_artifact_is_removed_before_that(serve):
    registry = kvgraft.connect(serve("--no-auth").address)
    made = put(registry, range(8))
    registry.pull(made.digest)
    registry.remove(made.digest)
    assert [(read.event, read.artifact) for read in registry.log.reads()] == [("pull", made.digest)]


def test_workers_share_a_port_and_their_metrics_add_up(serve, cli):
    replica = serve("--no-auth", "--workers", "2", "--metrics-listen", "127.0.0.1:0", "--verbose")
    cli("serve", "--workers", "2", "--listen", replica.address[7:]).refused(1, "in use")
    workers = [psutil.Process(replica.pid), *psutil.Process(replica.pid).children()]
    port, clients = (
        int(replica.address.rpartition(":")[2]),
        [kvgraft.connect(replica.address) for _ in range(24)],
    )
    made = put(clients[0], range(8))
    assert all(matches(client, range(8), most=1) == [(made.digest, 2)] for client in clients)
    serving = [w for w in workers if any(c.laddr.port == port and c.raddr for c in w.net_connections("tcp"))]
    expected = {"lookups_total hit": 24, "call_seconds_count LookupPrefix": 24, "dependency_up database": 1}
    assert len(serving) == 2 and expected.items() <= scrape(replica).items()
    assert replica.stop(signal.SIGTERM) == 0 and not psutil.wait_procs(workers[1:], 10)[1]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["first", "second"])
def test_workers_end_together(serve, victim):
    replica = serve("--no-auth", "--workers", "2")
    [second] = [p for p in psutil.Process(replica.pid).children() if "spawn_main" in str(p.cmdline())]
    (replica.process if victim == "first" else second).kill()
    wait_until(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)
    assert replica.process.wait(30) == (-9 if victim == "first" else 1)
