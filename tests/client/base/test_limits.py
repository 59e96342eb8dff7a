"""Input past a limit is refused from its size, and what a kill leaves is cleared by the next run."""

import io
import os
import subprocess
import sys
import tarfile
import tracemalloc
import unicodedata
from pathlib import Path

import pytest

import kvgraft
from kvgraft.base import files, limits, text
from tests.support.artifacts import put


def test_runs_of_carriage_returns_are_line_ends():
    """In quadratic time, this would take hours."""
    assert text.decode(b"a" + b"\r" * 3_000_000 + b"b\r\r\nc\rd", "f") == "a" + "\n" * 3_000_000 + "b\nc\nd"


@pytest.mark.parametrize("marks", ["\u0301\u0323", "\u0f73\u0f71", "\U0001d16d\U0001d165"])
def test_a_run_of_combining_marks_has_a_limit(marks):
    most = f"a{marks * (limits.COMBINING_MARKS // 2)}"
    assert text.decode(f"{most} {most}".encode(), "f") == unicodedata.normalize("NFC", f"{most} {most}")
    for run in (most + marks[0], "a" + marks * 1_000_000):
        with pytest.raises(kvgraft.LimitExceeded, match="notes.txt .* 256 combining marks"):
            text.decode(run.encode(), "notes.txt")


def test_long_runs_of_other_symbols_are_text():
    ruled = "─" * 100_000 + "❤\ufe0f" * 1000
    assert text.decode(ruled.encode(), "f") == ruled


def test_an_archives_attestations_are_refused_by_their_sizes(registry):
    put(registry, range(8), "doc")
    registry.pull("doc", "doc.kvg")
    with tarfile.open("doc.kvg", "a", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(40):
            member = tarfile.TarInfo(f"attestations/{number}.json")
            member.size = 1_000_000
            archive.addfile(member, io.BytesIO(bytes([number]) * member.size))
    tracemalloc.start()
    with pytest.raises(kvgraft.LimitExceeded, match="bytes of attestations in doc.kvg"):
        registry.verify("doc.kvg")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize(
    "value", ["[" * 5000 + "]" * 5000, "{a=" * 5000, "9" * 5000, f'"{"x" * 5_000_000}"'], ids=len
)
def test_a_policy_that_would_exhaust_the_parser_is_named(registry, home, value):
    (home / "trust.toml").write_text(f"replays = {value}\n")
    with pytest.raises(kvgraft.InvalidInput, match="trust.toml"):
        registry.keys.list()


def test_what_a_killed_pull_leaves_is_removed_by_the_next(registry):
    put(registry, range(8), "doc")
    Path("out").mkdir()
    killed = (
        "import os, kvgraft; kvgraft.connect().pull('doc', 'out/doc.kvg', progress=lambda *_: os._exit(9))"
    )
    for _ in range(3):
        assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
        assert len(os.listdir("out")) == 1  # noqa: PTH208
    registry.pull("doc", "out/doc.kvg")
    assert [path.name for path in Path("out").iterdir()] == ["doc.kvg"]


def test_writers_of_one_file_leave_each_other_alone(tmp_path):
    path = tmp_path / "out/file"
    path.parent.mkdir()
    with files.replacing(path) as first:
        first.write(b"first")
        with files.replacing(path) as second:
            second.write(b"second")
        assert path.read_bytes() == b"second"
    assert [found.read_bytes() for found in path.parent.iterdir()] == [b"first"]
