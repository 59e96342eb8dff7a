"""The chain of revisions, and the catalogs that earlier releases left."""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.script import ScriptDirectory

import kvgraft
import kvgraft_migrations
from kvgraft.formats import manifest
from kvgraft_registry.catalog import schema
from kvgraft_registry.catalog.database import Database
from tests.support import servers
from tests.support.artifacts import sql
from tests.support.catalogs import schema_differences

FIXTURES = servers.ROOT / "tests/compat/fixtures"

pytestmark = pytest.mark.usefixtures("real_migrations")


def unpack_home(fixture, folder):
    """Returns the folder of its embedded registry."""
    with tarfile.open(FIXTURES / fixture / "home.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return Path(folder, "home/registry")


def test_the_revisions_are_one_chain_and_are_all_listed():
    scripts = ScriptDirectory(Path(kvgraft_migrations.__file__).parent)
    chain = [script.revision for script in scripts.walk_revisions()]
    assert scripts.get_heads() == [kvgraft_migrations.HEAD]
    assert chain[::-1] == list(kvgraft_migrations.REVISIONS)


def test_a_newer_schema_is_refused(registry):
    sql(registry, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(kvgraft.InvalidInput, match="upgrade kvgraft"):
        kvgraft.connect()


@pytest.mark.parametrize("revision", kvgraft_migrations.REVISIONS[:8])
def test_a_catalog_with_two_version_tables_gets_the_tables_that_the_code_expects(revision, tmp_path):
    file = tmp_path / "catalog.db"
    with sa.create_engine(f"sqlite:///{file}", poolclass=sa.NullPool).begin() as db:
        kvgraft_migrations.upgrade(db, revision)
        if revision != "0001":
            db.exec_driver_sql("CREATE TABLE alembic_addition AS SELECT * FROM alembic_version")
            db.exec_driver_sql("UPDATE alembic_version SET version_num = '0001'")
    with closing(Database(str(file), 1)) as database:
        assert database.migrate() == revision
        assert database.migrate() == kvgraft_migrations.HEAD
        with database.read() as db:
            assert schema_differences(db) == []


@pytest.mark.parametrize("on_postgres", [False, True], ids=["sqlite", "postgres"])
def test_the_steps_of_format_2_are_indexed_under_their_own_keys(on_postgres, request, tmp_path):
    if on_postgres:
        url = request.getfixturevalue("postgres").new_database()
        dump = gzip.decompress((FIXTURES / "v2-tombstones/catalog.sql.gz").read_bytes())
        subprocess.run([servers.program("psql"), "-qv", "ON_ERROR_STOP=1", url], input=dump, check=True)
    else:
        url = str(unpack_home("v2-tombstones", tmp_path) / "catalog.db")

    def wrongly_indexed_formats(database):
        formats = set()
        with database.read() as db:
            for number, data in db.execute(sa.select(schema.manifests)).all():
                parsed = manifest.parse(data)
                indexed = sa.select(schema.steps.c.key).where(schema.steps.c.artifact == number)
                if set(db.execute(indexed).scalars()) != {step.key for step in getattr(parsed, "steps", ())}:
                    formats.add(parsed.format)
        return formats

    with closing(Database(url, 1)) as database:
        assert wrongly_indexed_formats(database) == {2}
        database.migrate()
        assert not wrongly_indexed_formats(database)


@pytest.mark.parametrize("fixture", sorted(folder.name for folder in FIXTURES.iterdir()))
def test_no_retention_takes_a_library_that_an_earlier_release_stored(fixture, tmp_path):
    with kvgraft.connect(unpack_home(fixture, tmp_path), home=tmp_path / "home") as registry:
        sql(registry, "UPDATE artifacts SET used_at = 0")
        rows = registry.artifacts(library_parts=True)
        of_libraries = {row.digest for row in rows if row.kind == "state" and "library." in str(row.tags)}
        removals = registry.collect(dry_run=True, unused_for=timedelta(seconds=1)).removals
    assert of_libraries and removals
    assert of_libraries.isdisjoint(row.digest for row in removals)


def test_a_damaged_manifest_does_not_stop_the_upgrade(tmp_path):
    file = unpack_home("v2-tombstones", tmp_path) / "catalog.db"
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("UPDATE manifests SET data = substr(data, 1, length(data) - 9)")
    with closing(Database(str(file), 1)) as database:
        database.migrate()
        assert database.revision() == kvgraft_migrations.HEAD


@pytest.mark.parametrize("fixture", ["v1", "v2-tombstones"])
def test_an_old_catalog_opens_on_a_disk_that_is_read_only_or_full(fixture, tmp_path):
    """The disk is real, in a mount namespace, where this file runs as a program."""
    done = subprocess.run(
        ["unshare", "--map-root-user", "--mount", sys.executable, __file__, fixture],
        env=os.environ | {"PYTHONPATH": str(servers.ROOT)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


class OldRegistry:
    """A fixture's registry on a small disk, and the home that trusts it on another."""

    def __init__(self, fixture, name):
        self.disk = Path(name, "disk").absolute()
        self.disk.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", self.disk], check=True)
        self.folder = Path(shutil.move(unpack_home(fixture, name), self.disk))
        self.home = Path(name, "home")
        self.tags = json.loads((FIXTURES / fixture / "facts.json").read_text())["embedded"]

    def connect(self):
        return kvgraft.connect(self.folder, home=self.home)

    def revision(self):
        with closing(Database(str(self.folder / "catalog.db"), 1)) as database:
            return database.revision()

    def assert_readable(self, registry):
        assert {tag: registry.verify(tag)[0].digest for tag in self.tags} == self.tags
        assert not registry.audit(read_data=1).findings
        assert registry.stats()[0].artifacts

    def fill(self):
        with suppress(OSError), (self.disk / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))


def on_a_read_only_disk(old):
    # A second mount of the disk can still be written, as a file server's own can.
    writable = old.disk.with_name("writable")
    writable.mkdir()
    subprocess.run(["mount", "--bind", old.disk, writable], check=True)
    subprocess.run(["mount", "-o", "remount,bind,ro", old.disk], check=True)
    with old.connect() as registry:
        old.assert_readable(registry)
        with pytest.raises(kvgraft.StorageError, match="read-only"):
            registry.quotas.set(10**9)
        assert old.revision() != kvgraft_migrations.HEAD
        with closing(sqlite3.connect(writable / "registry/catalog.db")) as db, db:
            db.execute("UPDATE artifacts SET model = 'changed elsewhere'")
        assert {row.model for row in registry.artifacts()} == {"changed elsewhere"}


def on_a_full_disk_with_a_reserve(old):
    (old.folder / "catalog.db.reserve").write_bytes(bytes(1 << 20))
    old.fill()
    with old.connect() as registry:
        assert old.revision() == kvgraft_migrations.HEAD
        registry.remove("replayed")
        assert registry.collect().chunks


def on_a_full_disk_without_one(old):
    (old.folder / "catalog.db.reserve").unlink(missing_ok=True)
    old.fill()
    with old.connect() as registry:
        old.assert_readable(registry)
        with pytest.raises(kvgraft.StorageError, match="full"):
            registry.remove("replayed")
        (old.disk / "filler").unlink()
        registry.remove("replayed")
        assert old.revision() == kvgraft_migrations.HEAD
        assert not list(registry.artifacts("replayed"))


if __name__ == "__main__":
    for check in (on_a_read_only_disk, on_a_full_disk_with_a_reserve, on_a_full_disk_without_one):
        check(OldRegistry(sys.argv[1], check.__name__))
