"""The embedded registry under several processes, kills and tampering."""

import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import kvgraft
import kvgraft_migrations
from kvgraft_registry import schema
from tests.support.artifacts import put

WRITER = """
import sys, kvgraft
from tests.support.artifacts import put
registry, first = kvgraft.connect(), int(sys.argv[1])
for n in range(first, first + int(sys.argv[2])):
    print(put(registry, [*range(20), *[n] * 20], f"doc:{n % 3}", row=2000).digest, flush=True)
"""


def writer(first, count):
    command = [sys.executable, "-c", WRITER, str(first), str(count)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


def sql(registry, statement, *values):
    with closing(sqlite3.connect(Path(registry.address, "catalog.db"))) as db, db:
        return db.execute(statement, values).fetchall()


def test_processes_that_start_together_on_a_new_home_all_succeed():
    writers = [writer(100 * n, 5) for n in range(5)]
    acknowledged = {digest for process in writers for digest in process.communicate()[0].split()}
    assert [process.returncode for process in writers] == [0] * 5
    registry = kvgraft.connect()
    assert len(acknowledged) == 25 and all(registry.verify(digest) for digest in acknowledged)


@pytest.mark.slow
def test_a_kill_at_any_moment_loses_nothing_and_shows_nothing_half_made():
    chance, acknowledged = random.Random(0), set()
    for round_ in range(8):
        writers = [writer(10_000 * (2 * round_ + n), 10_000) for n in range(2)]
        for process in writers:
            acknowledged.add(process.stdout.readline().strip())
        for process in writers:
            time.sleep(chance.uniform(0, 0.15))
            process.kill()
            acknowledged.update(line for line in process.communicate()[0].split() if len(line) == 71)
    registry = kvgraft.connect()
    visible = {row.digest for row in registry.artifacts()}
    assert acknowledged <= visible and all(registry.verify(name) for name in [*visible, "doc:0", "doc:1"])


def test_a_tag_cannot_be_repointed_or_rolled_back(registry):
    put(registry, range(4), "doc")
    [old] = sql(registry, "SELECT artifact, envelope FROM tags")
    put(registry, range(5), "doc")
    put(registry, range(6), "other")
    sql(registry, "UPDATE tags SET artifact = ?, envelope = ? WHERE name = 'doc'", *old)
    with pytest.raises(kvgraft.IntegrityError, match="rolled back"):
        registry.verify("doc")
    sql(registry, "UPDATE tags SET envelope = (SELECT envelope FROM tags WHERE name = 'other')")
    with pytest.raises(kvgraft.IntegrityError, match="repointed"):
        registry.verify("doc")


def test_a_newer_schema_is_refused(registry):
    sql(registry, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(kvgraft.InvalidInput, match="upgrade kvgraft"):
        kvgraft.connect()


def test_a_catalog_that_is_no_database_gets_a_clear_error(tmp_path):
    (tmp_path / "catalog.db").write_bytes(b"not a database" * 100)
    with pytest.raises(kvgraft.Unreachable, match="not a database"):
        kvgraft.connect(tmp_path)


def test_migrations_and_tables_agree(registry):
    with registry._connection.service._call.database.read() as db:
        assert compare_metadata(MigrationContext.configure(db), schema.metadata) == []
    scripts = ScriptDirectory(str(Path(kvgraft_migrations.__file__).parent)).walk_revisions()
    assert [script.revision for script in scripts][::-1] == list(kvgraft_migrations.REVISIONS)
