"""The released main goes on serving while this version migrates, and after it."""

import pytest
import sqlalchemy as sa

import kvgraft
from kvgraft.formats.keys import SigningKey
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.database import Database
from tests.support import released, servers
from tests.support.artifacts import matches, put, writers

pytestmark = pytest.mark.slow


def shape(url):
    """Each column, key and index."""
    with Database(url, 1).read() as db:
        tables, kinds = sa.inspect(db), ("columns", "indexes", "foreign_keys", "unique_constraints")
        return {
            (table, kind, found["name"]): found | {"type": str(found.get("type")), "dialect_options": None}
            for table in tables.get_table_names()
            for kind in kinds
            for found in getattr(tables, f"get_{kind}")(table)
        }


NEWCOMER = """
import json, kvgraft
with kvgraft.connect(%r, home="newcomer") as registry:
    print(json.dumps(len(registry.audit().findings)))
"""


def test_it_serves_through_a_migration_under_load_and_starts_again_after_it(
    serve, postgres, release, cli, tmp_path
):
    url = postgres.new_database()
    flags = ["--no-auth", "--database", url, "--store", tmp_path / "store"]
    old, revoked = serve(*flags, **release), [SigningKey().id for _ in range(3)]
    on_old, before = kvgraft.connect(old.address), shape(url)

    def more(registry):
        registry._connection.service.call(
            pb.EndKeyRequest(key=revoked[len(ended)], revoke=True), pb.EndKeyResponse
        )
        ended.append(registry)
        count = len(acknowledged)
        servers.wait_until(lambda: len(acknowledged) > count + 12)

    ended = []
    with writers(on_old, 3) as acknowledged:
        more(on_old)
        assert cli("migrate", "--database", url, "--json").json["from"] == "0001"
        on_new = kvgraft.connect(serve(*flags).address)
        with writers(on_new, 1, first=10**6) as also:
            more(on_new)
            more(on_old)
    assert "UNAVAILABLE" not in old.log.read_text() and "INTERNAL" not in old.log.read_text()

    after = shape(url)
    assert all(after.get(key) == value for key, value in before.items())
    tables = {table for table, _, _ in before}
    for (table, kind, name), added in after.items():
        if table in tables and (table, kind, name) not in before:
            harmless = {
                "columns": added.get("nullable") or added.get("default"),
                "indexes": not added.get("unique"),
            }
            assert harmless.get(kind), f"the previous release cannot ignore {name}"

    with old.killed():
        pass
    made = put(on_old, range(8))
    assert all(on_new.verify(each.digest) for each in (made, *acknowledged, *also))
    assert matches(on_old, also[-1].tokens) and not on_new.audit().findings
    assert released.run(release, NEWCOMER % on_new.address) == 0
    newcomer = kvgraft.connect(on_new.address, home=tmp_path / "today")
    assert newcomer.log.checkpoint().size > 100 and newcomer._connection.home.notices().revoked == {*revoked}
