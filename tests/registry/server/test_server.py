"""The server as an operator and other programs meet it."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import typer

import kvgraft
from benchmarks import faults
from kvgraft.formats import codec
from kvgraft.rpc.grpc_service import SERVICE
from kvgraft_cli import main
from kvgraft_registry.catalog import schema
from kvgraft_registry.catalog.database import Database
from tests.support import servers
from tests.support.artifacts import Made, key_of, machine, put, search
from tests.support.catalogs import schema_differences


def test_grpcurl_can_list_and_call_the_service(grpc_sqlite):
    def grpcurl(*arguments, before=()):
        command = [servers.program("grpcurl"), "-plaintext", *before, grpc_sqlite.address[7:], *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    token = grpc_sqlite.token({"curl": "write"})
    made = put(kvgraft.connect(grpc_sqlite.address, token=token), range(8), "curl/doc")
    assert SERVICE in grpcurl("list") and f"{SERVICE}.LookupPrefix" in grpcurl("list", SERVICE)
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check")
    listed = grpcurl(
        f"{SERVICE}/ListArtifacts",
        before=["-H", f"authorization: Bearer {token}", "-d", '{"namespace": "curl"}'],
    )
    assert json.loads(listed)["artifacts"][0]["digest"] == made.digest


def test_every_flag_of_serve_is_a_variable():
    for parameter in typer.main.get_command(main.build_app()).commands["serve"].params:
        assert parameter.envvar == "KVGRAFT_" + parameter.opts[0][2:].upper().replace("-", "_")


def test_migrations_can_start_at_once_and_a_newer_schema_is_refused(cli, postgres):
    url = postgres.new_database()
    command = [sys.executable, "-m", "kvgraft_cli", "migrate", "--database", url, "--json"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert [json.loads(run.communicate()[0])["from"] for run in runs].count(None) == 1
    with Database(url, 1).read() as db:
        assert schema_differences(db) == []
    with psycopg.connect(url) as db:
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    for name in ("serve", "migrate"):
        cli(name, "--database", url).refused(2, "schema 9999", "upgrade kvgraft")


def test_trouble_at_start_up_is_one_line_without_the_password(cli, process, grpc_sqlite):
    refused = cli("serve", "--database", f"postgresql://me:hunter2@127.0.0.1:{servers.free_port()}/db")
    refused.refused(7, "cannot use the catalog")
    assert "hunter2" not in refused.err + cli("migrate", "--database", "mysql://me:hunter2@127.0.0.1/db").err
    for mistake in (
        "host=db password=hunter2",
        "postgresql:/me:hunter2@db/x",
        "postgresql://me:x@hunter2@127.0.0.1/x",
    ):
        refused = cli("migrate", "--database", mistake)
        assert refused.code == 2 and "hunter2" not in refused.err
    cli("ls", KVGRAFT_REGISTRY="~nobody-here/x").refused(2, "no home folder")
    cli("token", "create", "\udcff", "--read", "*").refused(2, "UTF-8")
    process("serve", "--listen", grpc_sqlite.address[7:]).refused(1, "in use")
    cli("ls", KVGRAFT_REGISTRY=f"grpc://127.0.0.1:{servers.free_port()}").refused(7, "does not answer")
    cli("ls", KVGRAFT_REGISTRY="127.0.0.1:7443").refused(2, "needs a scheme")


def test_more_clients_than_connections_wait_and_finish(grpc_postgres):
    token = grpc_postgres.token({"crowd": "write"})

    def client(number):
        with kvgraft.connect(grpc_postgres.address, token=token, namespace="crowd") as registry:
            return len(registry.verify(put(registry, [*range(8), number]).digest))

    with ThreadPoolExecutor(60) as pool:  # The replica has 3 connections.
        assert list(pool.map(client, range(60))) == [1] * 60


def test_a_stop_lets_a_call_finish_and_another_replica_takes_over(serve, postgres, minio):
    url = postgres.new_database()
    flags = ["--no-auth", "--database", url, *servers.on_s3(minio)]
    first, second = serve(*flags), serve(*flags)
    alone, both = kvgraft.connect(first.address), kvgraft.connect(f"{first.address},{second.address[7:]}")
    made = put(both, range(8), "doc:a")
    with psycopg.connect(url) as db, ThreadPoolExecutor(1) as pool:
        db.execute("SELECT * FROM catalog FOR UPDATE")
        waiting = pool.submit(alone.tag, made.digest, "doc:b")
        servers.wait_until(lambda: db.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        first.process.send_signal(signal.SIGTERM)
        servers.wait_until(lambda: "stopping" in first.log.read_text())
        time.sleep(0.3)
        db.commit()
        assert waiting.result()[0].digest == made.digest
    assert first.process.wait(30) == 0 and both.verify("doc:b")


@pytest.mark.slow
def test_calls_ride_out_a_restart_of_the_database(serve, tmp_path):
    with servers.Postgres(tmp_path / "postgres") as postgres:
        replica = serve("--no-auth", "--database", postgres.url())
        registry = kvgraft.connect(replica.address)
        made = put(registry, range(8))
        postgres.stop()
        servers.wait_until(lambda: "need the database will fail" in replica.log.read_text())
        restart = threading.Timer(1, postgres.start)
        restart.start()
        assert registry.verify(made.digest)
        restart.join()
        servers.wait_until(lambda: "answers again" in replica.log.read_text())


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
def test_an_artifact_of_70_000_chunks(serve, request, catalog, tmp_path):
    """Its rows and files are laid down directly: uploading them one by one would take minutes."""
    url = (
        request.getfixturevalue("postgres").new_database() if catalog == "postgres" else str(tmp_path / "db")
    )
    registry = kvgraft.connect(serve("--no-auth", "--database", url, "--store", tmp_path / "store").address)
    made = Made(range(70_000), key_of(registry), machine(step=1))
    assert len(made.artifact.chunks) > 70_000 and len(made.artifact.data) > 4 << 20
    (tmp_path / "store/chunks").mkdir()
    rows = []
    for chunk in made.artifact.chunks[1500:]:
        rows.append({"key": f"chunks/{chunk.digest.hex}", "digest": chunk.digest, "size": chunk.size})
        (tmp_path / "store" / rows[-1]["key"]).write_bytes(
            codec.raw_header(chunk.size) + made.content[chunk][0].tobytes()
        )
    with Database(url, 1).write() as db:
        db.execute(schema.objects.insert().values(namespace="default", state="live", stored_size=32), rows)
    made.publish(registry, "big")
    assert next(iter(search(registry, range(70_001), machine(step=1)))).steps == 70_000
    assert next(registry.artifacts()).damaged_chunks == 0
    [found] = registry.connection.resolver.resolve("big")
    found.source.check_all(found.artifact.chunks[-1200:])
    registry.remove("big")
    assert registry.collect().chunks == len(made.artifact.chunks)


@pytest.mark.slow
@pytest.mark.long
def test_a_short_fault_run_loses_nothing(tmp_path):
    figures = faults.run(tmp_path / "run", faults=150, seed=1)
    assert figures["violations"] == [] and figures["published"] > 20 and figures["checked"] > 0
    assert figures["swept"] < 3  # Only an upload that outlives its killed client can leave an orphan.
    assert set(figures["faults"]) == set(faults.KINDS) and figures["reader"]["grafted"] > 5
