"""A source's `gc --unused-for` takes from a mirror only what the mirror has not used either."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

import kvgraft
from kvgraft.v1 import registry_pb2 as pb
from tests.client.operations.test_mirror_upkeep import run_mirror, tags, version
from tests.support.artifacts import machine, put, sql

MONTH = timedelta(days=30)


@pytest.fixture
def source():
    with kvgraft.connect("./source") as opened:
        yield opened


@pytest.fixture
def mirror():
    with kvgraft.connect("./mirror") as opened:
        yield opened


def pass_two_months(*registries):
    for registry in registries:
        sql(registry, "UPDATE artifacts SET used_at = used_at - 60 * 86400")


def use(registry, reference):
    """On a new connection, since one records a repeated read only every ten minutes."""
    with kvgraft.connect(registry.address) as reader:
        reader.pull(reference)


def stored(registry):
    return {row.digest for row in registry.artifacts()}


@pytest.fixture
def spared(source, mirror):
    """An artifact that has expired at the source, and that the mirror's clients use."""
    made = put(source, version(1), "doc")
    run_mirror()
    pass_two_months(source, mirror)
    use(mirror, "doc")
    assert source.collect(unused_for=MONTH).artifacts == 1
    return made


@pytest.mark.parametrize("keep_last", [None, 1])
def test_what_the_mirrors_clients_use_stays_until_they_stop(source, mirror, keep_last):
    for number, tag in enumerate(("doc:used", "doc:idle", "doc:new")):
        put(source, version(number), tag)
    run_mirror()
    pass_two_months(source, mirror)
    use(mirror, "doc:used")
    use(source, "doc:new")
    assert source.collect(unused_for=MONTH, keep_last=keep_last).artifacts == 2

    assert run_mirror() == kvgraft.types.Mirrored(removed=1) and tags(mirror) == ["doc:new", "doc:used"]
    assert source.mirror(mirror, prune=True) == kvgraft.types.Mirrored()
    mirror.collect()
    assert mirror.verify("doc:used") and not mirror.audit().findings and not source.audit().findings
    pass_two_months(mirror)
    assert run_mirror().removed == 1 and tags(mirror) == ["doc:new"]


def test_it_stays_behind_an_air_gap_too(source, mirror):
    for number, tag in enumerate(("used", "idle")):
        put(source, version(number), tag)
    with kvgraft.connect("./disk") as disk:
        source.mirror(disk)
        disk.mirror(mirror)
        pass_two_months(source, disk, mirror)
        use(mirror, "used")
        source.collect(unused_for=MONTH)
        assert source.mirror(disk).removed == 2 and disk.mirror(mirror).removed == 1
    assert tags(mirror) == ["used:latest"]


def test_a_sites_rebuild_and_its_own_tags_outlive_the_sources_disuse(source, mirror):
    put(source, version(1), "doc")
    pinned = put(source, version(2), "other")
    run_mirror()
    rebuilt = put(mirror, version(1), "doc", fingerprint=machine("b"))
    mirror.tag("other", "pinned")
    pass_two_months(source, mirror)
    source.collect(unused_for=MONTH)
    for _ in range(2):
        assert not run_mirror().problems and stored(mirror) == {rebuilt.digest, pinned.digest}
    assert mirror.inspect("doc")[0].digest == rebuilt.digest


def test_a_learned_artifact_stays_while_the_mirrors_clients_use_it(source, mirror):
    source.namespaces.set_learning(True)
    used = put(source, version(1))
    put(source, version(2))
    sql(source, "INSERT INTO learned (artifact) SELECT id FROM artifacts")
    run_mirror()
    pass_two_months(source, mirror)
    use(mirror, used.digest)
    assert source.collect().artifacts == 2
    assert run_mirror().removed == 1 and stored(mirror) == {used.digest}


def test_a_tag_that_moved_before_it_expired_does_not_keep_its_old_value(source, mirror):
    old = put(source, version(1), "doc")
    run_mirror()
    put(source, version(2), "doc")
    pass_two_months(source)
    source.collect(unused_for=MONTH)
    assert not run_mirror().problems and not tags(mirror) and stored(mirror) == {old.digest}


def test_a_spared_tag_follows_its_next_value(source, mirror, spared):
    run_mirror()
    new = put(source, version(2), "doc")
    assert not run_mirror().problems and mirror.inspect("doc")[0].digest == new.digest


@pytest.mark.parametrize("how", ["erase", "deposit and rm", "rm of the tag's other fingerprint"])
def test_a_deliberate_removal_takes_what_was_spared(source, mirror, spared, how):
    run_mirror()
    if how == "erase":
        source.erase("doc")
    else:
        put(source, version(1), "doc", fingerprint=machine("a" if how == "deposit and rm" else "b"))
        source.remove("doc")
    assert not run_mirror().problems and not stored(mirror)


def test_an_erasure_takes_a_spared_earlier_version_that_has_part_of_the_prompt(source, mirror, spared):
    put(source, [*version(1)[:6], 7, 7, 7], "doc")
    run_mirror()
    source.erase("doc")
    assert not run_mirror().problems and not stored(mirror)


def test_destroying_the_namespace_takes_what_was_spared(tmp_path, monkeypatch):
    (tmp_path / "key").write_text("ab" * 32)
    monkeypatch.setenv("KVGRAFT_MASTER_KEY", str(tmp_path / "key"))
    with kvgraft.connect("./source") as source, kvgraft.connect("./mirror") as mirror:
        source.namespaces.encrypt("default")
        put(source, version(1), "doc")
        run_mirror()
        pass_two_months(source)
        source.collect(unused_for=MONTH)
        assert not run_mirror().problems and stored(mirror)
        source.namespaces.destroy("default")
        assert not run_mirror().problems and not stored(mirror)


def test_a_server_spares_alike_and_takes_more_than_one_batch(source, serve, postgres):
    for number in range(30):
        put(source, version(number), f"doc:{number}")
    database = postgres.new_database()
    with kvgraft.connect(serve("--no-auth", "--database", database).address) as far:
        source.mirror(far)
        pass_two_months(source)
        source.collect(unused_for=MONTH)
        assert source.mirror(far) == kvgraft.types.Mirrored()
        engine = sa.create_engine(sa.make_url(database).set(drivername="postgresql+psycopg"))
        with engine.begin() as db:
            db.exec_driver_sql("UPDATE artifacts SET used_at = used_at - 60 * 86400")
        engine.dispose()
        far.pull("doc:7")
        assert run_mirror(destination=far.address).removed == 29 and tags(far) == ["doc:7"]
        with pytest.raises(kvgraft.InvalidInput, match="above zero"):
            request = pb.ExpireArtifactsRequest(namespace="default", digests=stored(far))
            far.connection.catalog.service.call(request, pb.ExpireArtifactsResponse)
