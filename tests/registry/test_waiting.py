"""A command that has to wait says what it waits for."""

import secrets
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.artifacts import Made, key_of, machine, put, sql


@contextmanager
def waiting(*arguments):
    """Start a command, and yield its first line about waiting. It must then end well."""
    command = [sys.executable, "-m", "kvgraft_cli", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as running:
        try:
            yield next(line for line in running.stderr if "waiting" in line)
            assert running.wait(100) == 0
        finally:
            running.kill()


def test_encrypting_names_the_upload_that_it_waits_for(registry, monkeypatch):
    Path("master.key").write_text(secrets.token_hex(32))
    monkeypatch.setenv("KVGRAFT_MASTER_KEY", "master.key")
    put(registry, range(8))
    made = Made(range(10, 18), key_of(registry))
    with registry.connection.publisher.upload("default") as silent:
        registry.connection.catalog.uploads.offer(silent._session, made.artifact.chunks)
        with waiting("namespace", "encrypt", "default") as line:
            assert "waiting for 1 upload to default" in line
            assert 0 < int(line.partition("at most ")[2].split()[0]) <= 600
            sql(registry, "UPDATE sessions SET expires_at = 0")
    assert not registry.namespaces.encryption().converting


def test_erasing_waits_for_a_killed_upload_and_destroys_its_chunks(registry):
    put(registry, range(8), "secret")
    twin = Made(range(8), key_of(registry), machine("b"))
    with registry.connection.publisher.upload("default") as killed:
        killed.send(twin.artifact.chunks, twin.load)
        with waiting("erase", "secret", "--yes") as line:
            assert "waiting for unfinished uploads to default" in line
            sql(registry, "UPDATE sessions SET expires_at = 0")
        assert not [path for path in Path(registry.address).rglob("*") if holds(path, twin)]


def holds(path, made):
    pieces = (content[0].tobytes()[:16] for content in made.content.values())
    return path.is_file() and any(piece in path.read_bytes() for piece in pieces)


def test_a_writer_names_the_catalog_that_another_program_holds(registry):
    put(registry, range(8), "doc")
    with closing(sqlite3.connect(Path(registry.address, "catalog.db"))) as other:
        other.execute("BEGIN IMMEDIATE")
        with waiting("rm", "doc") as line:
            assert "another program that is writing to the catalog" in line
            other.rollback()
    assert not list(registry.artifacts())
