"""What `--keep-last` counts as a version, and what a dry run says."""

from datetime import timedelta

import pytest

from kvgraft.base.digest import Digest
from kvgraft.formats import attestation
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit, Source
from kvgraft.formats.reference import Reference
from tests.support.artifacts import Made, key_of, put, sql


def put_file(registry, start, file, tag):
    """As the released main deposits it: only the deposit says that it is a file."""
    made, key = Made(range(start, start + 4), key_of(registry)), key_of(registry)
    claim = Deposit(sources=(Source(file, Digest.of(b"")),))
    made.artifact = Artifact(made.artifact.data, [attestation.sign(key, made.digest, claim).envelope])
    return made.publish(registry, tag).digest


@pytest.mark.parametrize(("keep", "leaving"), [(1, [0, 1, 3]), (2, [0]), (3, [])])
def test_each_file_of_a_corpus_has_versions_of_its_own(registry, keep, leaving):
    files = ["a.txt"] * 3 + ["hr/b.txt"] * 2 + ["c.txt"]
    made = [put_file(registry, n, file, f"docs:{file.replace('/', '--')}") for n, file in enumerate(files)]
    assert [row.digest for row in registry.collect(keep_last=keep).removals] == [made[n] for n in leaving]


def test_files_that_were_all_renamed_are_still_files_and_other_tags_are_still_versions(registry):
    for number in range(3):
        put_file(registry, 10 + number, "handbook.txt", f"handbook:v{number}")
        artifact = registry.inspect(put_file(registry, number, f"old/{number}.txt", None))[0]
        registry.connection.publisher.set_tag(
            Reference("default", "docs", f"{number}.txt", is_file=True), artifact
        )
        registry.tag(artifact.digest, f"docs:{number}.txt")
    removals = registry.collect(keep_last=1).removals
    assert [row.tags for row in removals] == [("handbook:v0",), ("handbook:v1",)]


def test_a_name_is_pinned_while_it_tags_plain_data(registry):
    untagged = put(registry, range(20, 24), "whole:part-0")
    parts = [put(registry, [number] * 4, f"whole:part-{number}") for number in range(3)]
    registry.connection.publisher.store_data(
        Reference("default", "whole", "contents"), "application/json", b"{}"
    )
    sql(registry, "UPDATE artifacts SET used_at = 0")

    def leaving(**rule):
        return [row.digest for row in registry.collect(dry_run=True, **rule).removals]

    assert leaving(keep_last=1) == leaving(unused_for=timedelta(days=1)) == [untagged.digest]
    registry.remove("whole:contents")
    assert leaving(keep_last=1) == [made.digest for made in (untagged, *parts[:2])]


def test_a_dry_run_says_what_would_go_and_why(registry, cli):
    moved, tagged = put(registry, range(4), "doc:v1"), put(registry, range(8), "doc:v1")
    put(registry, range(12), "doc:v2")
    sql(registry, "UPDATE artifacts SET used_at = used_at - 40 * 86400, created_at = created_at - 50 * 86400")
    planned = registry.collect(dry_run=True, keep_last=1, unused_for=timedelta(days=30)).removals
    assert [(row.digest, row.names, row.tags, row.size) for row in planned] == [
        (moved.digest, ("doc",), (), moved.artifact.size),
        (tagged.digest, ("doc",), ("doc:v1",), tagged.artifact.size),
    ]
    rows = cli("gc", "--dry-run", "--keep-last", "1", "--unused-for", "30d").out.splitlines()
    why = "50 days ago 40 days ago {} B not among the last 1 and unused for 30d"
    assert [" ".join(row.split()[1:]) for row in rows[1:3]] == [
        f"(once doc) {why.format(moved.artifact.size)}",
        f"doc:v1 {why.format(tagged.artifact.size)}",
    ]
    assert registry.collect(keep_last=1, unused_for=timedelta(days=30)).removals == planned
