"""Commands whose clocks are wrong, on one embedded registry. libfaketime moves only their own process's."""

import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.artifacts import Made, key_of, put, removed_by, sql

MONTH = timedelta(days=30)

_PRELUDE = """
import os, kvgraft
from datetime import timedelta
from kvgraft.transfer.upload import Upload
from tests.support.artifacts import Made, key_of, put
registry = kvgraft.connect()
"""


@pytest.fixture
def shifted(process):
    """Runs Python in a process whose clock is wrong by some days, and returns what it prints."""
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    if not library:
        servers.unavailable("libfaketime is not installed")

    def run(days, code):
        faked = {"LD_PRELOAD": library, "FAKETIME": f"{days:+}d", "DONT_FAKE_MONOTONIC": 1}
        # The file system's clock is another matter, as it is on a file server.
        faked["NO_FAKE_STAT"] = 1
        ran = process(_PRELUDE + code, program=(sys.executable, "-c"), PYTHONPATH=servers.ROOT, **faked)
        assert ran.code == 0, ran.err
        return ran.out

    return run


def age(registry, made, days):
    statement = "UPDATE artifacts SET used_at = used_at - ?1, created_at = created_at - ?1 WHERE digest = ?2"
    sql(registry, statement, days * 86_400, made.digest.raw)


def test_what_a_slow_clock_reads_or_deposits_is_not_taken_as_unused(registry, shifted):
    unused, read_late = put(registry, range(8), "unused"), put(registry, range(10, 18), "read-late")
    for made in (unused, read_late):
        age(registry, made, 40)
    put(registry, range(20, 28), "read")
    put(registry, range(30, 38), "deposited-again")
    before = {row.digest: row.used_at for row in registry.artifacts()}
    shifted(
        -60,
        "registry.pull('read'); registry.pull('read-late')\n"
        "put(registry, range(30, 38)); put(registry, range(40, 48), 'new')",
    )
    assert before.items() < {row.digest: row.used_at for row in registry.artifacts()}.items()
    assert removed_by(registry.collect(unused_for=MONTH)) == [unused.digest]


def test_a_slow_clock_is_found_out_in_a_registry_that_has_long_been_quiet(registry, shifted):
    unused = put(registry, range(8), "unused")
    read_late = put(registry, range(10, 18), "read-late")
    for made in (unused, read_late):
        age(registry, made, 90)
    shifted(-60, "registry.pull('read-late'); put(registry, range(20, 28), 'new')")
    assert removed_by(registry.collect(unused_for=MONTH)) == [unused.digest]


def test_a_collection_with_a_fast_clock_takes_nothing_for_its_age(registry, shifted):
    old, new = put(registry, range(8), "old"), put(registry, range(10, 18), "new")
    age(registry, old, 40)
    registry.pull("new")
    orphan = next(Path(registry.address).glob("chunks/*/*")) / ("0" * 32)
    orphan.write_bytes(b"x")
    late = Made(range(20, 28), key_of(registry))
    with registry.connection.publisher.upload("default") as upload:
        upload.send(late.artifact.chunks, late.load)
        shifted(400, "registry.collect(unused_for=timedelta(days=30), sweep=True)")
        upload.commit(late.artifact)
    assert {row.digest for row in registry.artifacts()} == {new.digest, late.digest}
    assert orphan.exists() and sql(registry, "SELECT count(*) FROM reads") == [(1,)]


def test_a_fast_clock_does_not_move_the_times_of_other_commands(registry, shifted):
    put(registry, range(8), "first")
    shifted(
        400,
        "registry.pull('first'); put(registry, range(10, 18))\n"
        "made = Made(range(30, 38), key_of(registry))\n"
        "registry.connection.publisher.upload('default').__enter__().send(made.artifact.chunks, made.load)\n"
        "os._exit(0)",
    )
    later = put(registry, range(20, 28), "later")
    [row] = [row for row in registry.artifacts() if row.digest == later.digest]
    assert row.used_at <= datetime.now(UTC)
    registry.pull("first")
    assert sql(registry, "SELECT count(*) FROM reads") == [(2,)]
    age(registry, later, 40)
    assert removed_by(registry.collect(unused_for=MONTH)) == [later.digest]
    # The killed upload holds its chunks for one more lease, and not for over a year.
    [(end,)] = sql(registry, "SELECT expires_at FROM sessions")
    assert end <= datetime.now(UTC).timestamp() + 600
