"""A mirror keeps the source's order of versions, and does no work twice."""

from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvgraft
from kvgraft.formats.keys import SigningKey
from kvgraft.formats.reference import Reference
from kvgraft_registry.stores.folder import FolderStore
from tests.client.operations.test_erasing import PROMPT, traces
from tests.support.artifacts import Made, files_holding, key_of, put


def run_mirror(source="./source", destination="./mirror"):
    """On new connections, as each command is."""
    with kvgraft.connect(source) as ours, kvgraft.connect(destination) as theirs:
        return ours.mirror(theirs)


def tags(registry):
    return sorted(tag for row in registry.artifacts() for tag in row.tags)


def version(number):
    return range(10 * number, 10 * number + 8)


@pytest.fixture
def source():
    with kvgraft.connect("./source") as opened:
        yield opened


@pytest.fixture
def mirror():
    with kvgraft.connect("./mirror") as opened:
        yield opened


def test_keep_last_keeps_the_sources_newest_however_often_the_rest_comes_back(source, mirror):
    for number in range(1, 5):
        put(source, version(number), f"doc:v{number}")
    for _ in range(3):
        assert not run_mirror().problems and len(tags(mirror)) == 4
        mirror.collect(keep_last=2)
        assert tags(mirror) == ["doc:v3", "doc:v4"]

    run_mirror()
    run_mirror("./mirror", "./further")
    with kvgraft.connect("./further") as further:
        further.collect(keep_last=2)
        assert tags(further) == ["doc:v3", "doc:v4"]


def store_data(registry, tag, content):
    reference = Reference.parse_tag(tag, registry.namespace)
    registry.connection.publisher.store_data(reference, "application/json", content)


def after_each_tag(mirror, monkeypatch, action):
    calls = mirror.connection.catalog.tags
    set_tag = calls.set

    def set_and_act(*arguments, **options):
        set_tag(*arguments, **options)
        action()

    monkeypatch.setattr(calls, "set", set_and_act)


@pytest.mark.parametrize("had_stand_in", [False, True])
def test_keep_last_during_a_librarys_first_mirroring_takes_no_page(source, mirror, monkeypatch, had_stand_in):
    store_data(source, "library.faq:pin", b"{}")
    if had_stand_in:
        source.mirror(mirror)
    for number in range(3):
        put(source, version(number), f"library.faq:page-{number}")
    store_data(source, "library.faq:index", b"[1]")
    source.remove("library.faq:pin")

    removed = []
    after_each_tag(mirror, monkeypatch, lambda: removed.append(mirror.collect(keep_last=1).artifacts))
    assert not source.mirror(mirror).problems
    assert removed == [0] * 4 and tags(mirror) == tags(source)


def test_a_mirrored_librarys_next_index_comes_after_its_pages(source, mirror, monkeypatch):
    store_data(source, "library.faq:index", b"[1]")
    source.mirror(mirror)
    put(source, version(0), "library.faq:page-0")
    store_data(source, "library.faq:index", b"[2]")

    seen = []
    after_each_tag(mirror, monkeypatch, lambda: seen.append(tags(mirror)))
    source.mirror(mirror)
    assert seen == [["library.faq:index", "library.faq:page-0"]] * 2


def test_versions_whose_tag_has_moved_on_count_at_the_mirror_and_beyond_it(source, mirror):
    made = [put(source, version(number), "doc") for number in range(4)]
    newest = {each.digest for each in made[2:]}
    for _ in range(2):
        assert not run_mirror().problems and run_mirror() == kvgraft.types.Mirrored()
        assert mirror.collect(keep_last=2).artifacts == 2
        assert {row.digest for row in mirror.artifacts()} == newest

    run_mirror()
    run_mirror("./mirror", "./further")
    with kvgraft.connect("./further") as further:
        further.collect(keep_last=2)
        assert {row.digest for row in further.artifacts()} == newest
        assert not further.audit().findings and not mirror.audit().findings


@pytest.mark.parametrize("end", ["unregister", "retire", "revoke"])
def test_a_mirror_takes_no_key_if_the_source_has_no_signer_left(source, end):
    key = SigningKey()
    source.signers.register(key.id, name="builder")
    put(source, version(1), key=key)
    getattr(source.signers, end)(key.id)
    for ends in (("./source", "./mirror"), ("./mirror", "./further")):
        assert not run_mirror(*ends).problems and run_mirror(*ends) == kvgraft.types.Mirrored()
        with kvgraft.connect(ends[1]) as there, pytest.raises(kvgraft.Denied, match="is not a signer"):
            put(there, version(2))


def test_a_version_that_arrives_late_is_still_old(source, mirror):
    old = put(source, range(400), "doc:v1")
    put(source, range(500, 508), "doc:v2")
    mirror.quotas.set(old.artifact.size // 2)
    assert run_mirror().problems and tags(mirror) == ["doc:v2"]
    mirror.quotas.set(None)
    assert not run_mirror().problems
    mirror.collect(keep_last=1)
    assert tags(mirror) == ["doc:v2"]


@settings(max_examples=12)
@given(
    st.lists(st.integers(0, 3) | st.sampled_from(["mirror", "gc"]), min_size=6, max_size=12),
    st.sampled_from([1, 2, 100]),
)
def test_both_ends_retain_alike_after_any_history(tmp_path_factory, steps, tag_count):
    folder = tmp_path_factory.mktemp("ends")
    with kvgraft.connect(folder / "a") as source, kvgraft.connect(folder / "b") as mirror:
        for count, step in enumerate([0, *steps, "mirror"]):
            if step == "mirror":
                assert not source.mirror(mirror).problems
            elif step == "gc":
                mirror.collect(keep_last=1)
            else:
                put(source, version(step), f"doc:t{count % tag_count}")
        for each in (source, mirror):
            each.collect(keep_last=2)
        assert tags(mirror) == tags(source)
        assert {row.digest for row in mirror.artifacts()} == {row.digest for row in source.artifacts()}


def test_a_files_tag_comes_back_after_an_erasure_hid_its_name(source, mirror):
    made = Made(version(1), key_of(source)).publish(source)
    source.connection.publisher.set_tag(Reference("default", "docs", "a.txt", is_file=True), made.artifact)
    put(source, PROMPT, "secret")
    run_mirror()
    mirror.remove("docs:a.txt")
    mirror.erase("secret")
    assert not run_mirror().problems and tags(mirror) == ["docs:a.txt"]


@pytest.mark.parametrize("where", ["source", "mirror"])
def test_after_an_erasure_a_run_with_nothing_to_do_writes_nothing(where):
    with kvgraft.connect("./source") as source:
        put(source, PROMPT, "secret")
        put(source, version(1), "other")
    run_mirror()
    with kvgraft.connect(f"./{where}") as registry:
        registry.erase("secret")
    run_mirror()
    catalog = Path("mirror/catalog.db")
    before = catalog.stat().st_mtime_ns, catalog.read_bytes()
    assert run_mirror() == kvgraft.types.Mirrored()
    assert (catalog.stat().st_mtime_ns, catalog.read_bytes()) == before


def test_a_later_run_finishes_an_erasure_that_was_cut_short(source):
    secret = put(source, PROMPT, "secret")
    run_mirror()
    source.erase("secret")
    with (
        patch.object(FolderStore, "erase", side_effect=kvgraft.Unreachable),
        pytest.raises(kvgraft.Unreachable),
    ):
        run_mirror()
    assert files_holding("mirror", *traces(secret))
    assert not run_mirror().problems and not files_holding("mirror", *traces(secret))
