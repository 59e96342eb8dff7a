"""The embedded registry under several processes, kills and tampering."""

import os
import random
import shutil
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

import kvgraft
from tests.support.artifacts import chunk_file, flip_bit, matches, put, removed_by, sql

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


def test_a_catalog_that_is_no_database_gets_a_clear_error(tmp_path):
    (tmp_path / "catalog.db").write_bytes(b"not a database" * 100)
    with pytest.raises(kvgraft.StorageError, match="not a database"):
        kvgraft.connect(tmp_path)


def test_unused_for_goes_by_pulls_and_grafts_and_not_by_looks(registry):
    looked, pulled, grafted = (put(registry, [n] * 8, f"doc{n}") for n in range(3))
    sql(registry, "UPDATE artifacts SET used_at = used_at - 31 * 86400")
    assert registry.collect(unused_for=timedelta(days=32)).artifacts == 0
    registry.verify(looked.digest)
    registry.pull(pulled.digest)
    assert matches(registry, grafted.tokens)
    assert removed_by(registry.collect(unused_for=timedelta(days=30))) == [looked.digest]


def test_the_sweep_has_a_grace_period_and_spares_a_store_that_is_not_its_own(registry, tmp_path):
    def sweep(registry, **options):
        return registry.collect(sweep=True, **{"grace": timedelta(0)} | options).orphans

    folder, backup = Path(registry.address), tmp_path / "backup.db"
    put(registry, range(8), "doc")
    stray, unrelated = next(folder.glob("chunks/*/*")) / ("0" * 32), folder / "chunks/thesis.txt"
    for path in (stray, unrelated):
        path.write_bytes(b"x")
        os.utime(path, (time.time() - 60,) * 2)
    assert (registry.collect().orphans, sweep(registry, grace=timedelta(hours=1))) == (0, 0)
    assert (sweep(registry, dry_run=True), sweep(registry), sweep(registry)) == (1, 1, 0)

    sql(registry, "VACUUM INTO ?", str(backup))
    put(registry, range(20, 28), "later")
    registry.close()
    shutil.copy(backup, folder / "catalog.db")
    restored = kvgraft.connect(folder, home=tmp_path / "newcomer")
    for n in range(3):  # It catches up in number, and is still not trusted to sweep.
        put(restored, [n])
    with pytest.raises(kvgraft.Conflict, match="newer than this catalog"):
        sweep(restored)
    assert (sweep(restored, adopt_store=True), sweep(restored)) == (3, 0) and unrelated.exists()

    restored.close()
    (folder / "catalog.db").unlink()
    with pytest.raises(kvgraft.Conflict, match="another catalog"):
        sweep(kvgraft.connect(folder, home=tmp_path / "another"))


def test_publishing_repairs_what_no_reader_has_met(registry):
    made = put(registry, range(12), "doc")
    registry.pull("doc", "doc.kvg")
    flip_bit(chunk_file(registry, made.artifact.chunks[1]))
    assert registry.verify(registry.publish("doc.kvg", "doc").digest)
    chunk_file(registry, made.artifact.chunks[2]).unlink()
    registry.remove("doc")
    assert registry.verify(registry.publish("doc.kvg").digest)
