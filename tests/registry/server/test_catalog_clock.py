"""PostgreSQL's clock is wrong, and the store's is right."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest

import kvgraft
from tests.support import servers
from tests.support.artifacts import put, removed_by
from tests.support.catalog_clock import CatalogClock

MONTH = timedelta(days=30)


@pytest.fixture(params=["bucket", "folder"])
def served(request, postgres, minio, serve, tmp_path):
    """A registry, and its catalog's clock."""
    if request.config.getoption("--postgres") == "pooled":
        pytest.skip("a pooler's sessions outlive the setting that moves the clock")
    url = postgres.new_database()
    clock = CatalogClock(url)
    store = servers.on_s3(minio) if request.param == "bucket" else ["--store", tmp_path / "store"]
    with kvgraft.connect(serve("--no-auth", "--database", url, *store).address) as registry:
        yield registry, clock


def test_a_deposit_is_kept_when_a_slow_clock_becomes_less_slow(served):
    registry, clock = served
    put(registry, range(8))
    clock.be_wrong_by(-400)
    put(registry, range(10, 18))
    assert min(row.created_at for row in registry.artifacts()) < datetime.now(UTC) - MONTH
    clock.be_wrong_by(-60)
    assert removed_by(registry.collect(unused_for=MONTH)) == []


def test_uses_are_kept_in_a_catalog_that_has_never_seen_the_right_time(served):
    registry, clock = served
    clock.be_wrong_by(-60)
    unused = put(registry, range(8))
    put(registry, range(10, 18), "read")
    clock.sql("DELETE FROM used_after")  # As if those two were really 60 days old.
    registry.pull("read")
    put(registry, range(20, 28))
    registry.collect()  # It writes the read.
    clock.be_wrong_by(0)
    assert removed_by(registry.collect(unused_for=MONTH)) == [unused.digest]


def test_no_two_errors_of_the_clock_make_a_new_deposit_look_unused(served):
    registry, clock = served
    for number, (before, after) in enumerate(itertools.permutations((-400, -60, 0, 60, 400), 2)):
        clock.be_wrong_by(before)
        made = put(registry, [number] * 8)
        clock.be_wrong_by(after)
        assert removed_by(registry.collect(unused_for=MONTH)) == [], (before, after)
        registry.remove(made.digest)
