"""An erasure lasts: tombstones refuse the prompt everywhere until they are lifted."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvgraft
from kvgraft.formats import marks, schedule
from tests.client.operations.test_erasing import PROMPT, START, put_file, traces
from tests.support.artifacts import Made, chunk_file, files_holding, flip_bit, key_of, machine, put, sql, want
from tests.support.released import Release


@pytest.fixture(params=["embedded", "postgres"])
def any_registry(request, serve):
    if request.param == "embedded":
        address = None
    else:
        address = serve("--no-auth", "--database", request.getfixturevalue("postgres").new_database()).address
    with kvgraft.connect(address) as opened:
        yield opened


@given(st.text("ab字", min_size=1, max_size=9), st.text("ab字", max_size=40))
def test_a_mark_matches_just_what_contains_its_run(passage, text):
    assert bool(marks.matching([marks.of_text("", [passage])], text=text)) == (passage in text)
    run, tokens = (schedule.pack_tokens([ord(c) << 8 for c in each]) for each in (passage, text))
    assert bool(marks.matching([marks.of_tokens("", marks.TOKENS, run)], tokens=tokens)) == (passage in text)


def test_the_prompt_and_its_file_are_refused_until_one_lift(any_registry):
    registry = any_registry
    secret = put_file(registry, PROMPT, "a.txt")
    twin = put(registry, PROMPT, fingerprint=machine("b"))
    registry.remove("docs:a.txt")
    registry.erase("docs:a.txt")
    cousin = put(registry, [*START, 1, 2], "cousin")
    usage = registry.quotas.get().stored_bytes
    for attempt in (
        lambda: put(registry, PROMPT, "again"),
        lambda: put(registry, PROMPT, fingerprint=machine("c")),
        lambda: put(registry, [7, *PROMPT, 7]),
        lambda: put_file(registry, range(8), "renamed.txt"),
    ):
        with pytest.raises(kvgraft.Erased):
            attempt()
        assert registry.quotas.get().stored_bytes == usage
    assert registry.collect().chunks == 0 and registry.verify(cousin.digest)
    assert [each.digest for each in registry.tombstones.list()] == [twin.digest, secret.digest]

    assert set(registry.tombstones.lift(secret.digest[:19])) == {
        f"default/{m.digest}" for m in (secret, twin)
    }
    assert put_file(registry, PROMPT, "a.txt").digest == secret.digest
    assert not registry.tombstones.list() and not registry.audit().findings


def test_a_lift_spares_the_other_prompts_of_its_erasure_and_takes_an_admin(serve):
    replica = serve()
    admin, writer = (
        kvgraft.connect(replica.address, token=replica.token({"default": right}))
        for right in ("admin", "write")
    )
    with admin, writer:
        put(writer, PROMPT, "secret")
        put(writer, range(8), "mistake")
        admin.erase(["secret", "mistake"])
        with pytest.raises(kvgraft.Denied, match="needs the admin right"):
            writer.tombstones.lift("mistake")
        admin.tombstones.lift("mistake")
        put(writer, range(8), "mistake")
        with pytest.raises(kvgraft.Erased):
            put(writer, PROMPT, "secret")


def test_a_tombstone_of_the_release_refuses_its_artifact_unless_that_stored_it_again(tmp_path_factory):
    Release(tmp_path_factory.mktemp("released")).run(
        "import kvgraft\n"
        "from tests.support.artifacts import put\n"
        "with kvgraft.connect() as registry:\n"
        f"    put(registry, {PROMPT}, 'secret'), put(registry, range(8), 'back')\n"
        "    registry.erase(['secret', 'back'])\n"
        "    put(registry, range(8), 'back')\n"
        "print(0)"
    )
    with kvgraft.connect() as registry, kvgraft.connect("./mirror") as mirror:
        assert not registry.mirror(mirror).problems
        for each in (registry, mirror):
            secret = Made(PROMPT, key_of(each))
            with pytest.raises(kvgraft.Erased):
                secret.publish(each)
            assert not files_holding(each.address, *traces(secret))
            assert [tombstone.digest for tombstone in each.tombstones.list()] == [secret.digest]
            assert put(each, range(8)).digest == each.verify("back")[0].digest


def test_all_namespaces_reaches_a_wanted_queue_and_keeps_the_prompt_out_of_it(registry):
    put(registry, PROMPT, "secret")
    with kvgraft.connect(namespace="other") as other:
        other.namespaces.set_learning(True)
        want(other, [PROMPT])
        registry.erase("secret", all_namespaces=True)
        assert not other.wanted.list() and not files_holding(other.address, schedule.pack_tokens(PROMPT))

        whole_steps = PROMPT[:12]
        for segments in ([PROMPT], [[1], PROMPT, [2]], [whole_steps]):
            want(other, segments)
        innocent = want(other, [START])
        assert [entry.key for entry in other.wanted.list()] == [innocent]
        assert len(registry.tombstones.lift("secret", all_namespaces=True)) == 2
        assert want(other, [PROMPT]) in [entry.key for entry in other.wanted.list()]


@pytest.mark.parametrize("removal", ["tag", "digest", "tag and gc", "earlier erasure"])
def test_only_the_hash_of_a_removed_files_name_outlives_its_erasure(registry, removal):
    made = put_file(registry, PROMPT, "jane-doe.txt")
    with kvgraft.connect("./mirror") as mirror:
        registry.mirror(mirror)
        if removal == "earlier erasure":
            registry.erase(made.digest)
        else:
            registry.remove(made.digest if removal == "digest" else "docs:jane-doe.txt")
        if removal == "tag and gc":
            registry.collect()
        registry.mirror(mirror)
        registry.erase("docs:jane-doe.txt")
        assert not registry.mirror(mirror).problems
        for each in (registry, mirror):
            assert not files_holding(each.address, b"jane-doe") and not each.audit().findings
            assert sql(each, "SELECT counter, length(envelope) FROM tags") == [(1, 32)]
            assert not sql(each, "SELECT * FROM removed")


def test_a_removed_prompt_is_known_until_it_is_collected_also_once_encrypted(monkeypatch):
    Path("master.key").write_text(random.Random(0).randbytes(32).hex())
    monkeypatch.setenv("KVGRAFT_MASTER_KEY", "master.key")
    with kvgraft.connect() as registry:
        put(registry, PROMPT, "secret")
        twin = put(registry, PROMPT, fingerprint=machine("b"))
        put(registry, range(8), "other")
        registry.remove("secret")
        registry.namespaces.encrypt()
        assert twin.digest in [holder.digest for holder in registry.erase("secret").artifacts]
        put(registry, range(10, 18), "bystander")
        registry.remove("other")
        registry.collect()
        with pytest.raises(kvgraft.IncompleteErasure, match="is gone, so give its text"):
            registry.erase("other")


def test_an_artifact_that_cannot_be_read_fails_the_erasure(registry):
    put(registry, PROMPT, "secret")
    damaged = put(registry, random.Random(3).sample(range(1 << 31), 8))
    flip_bit(chunk_file(registry, damaged.artifact.chunks[0]))
    with pytest.raises(kvgraft.IncompleteErasure, match="repair it or name it too"):
        registry.erase("secret")
    assert len(registry.erase(["secret", damaged.digest]).artifacts) == 2


def test_a_mirror_keeps_out_the_sources_rebuild_of_what_was_erased_there(registry):
    put(registry, PROMPT, "secret")
    with kvgraft.connect("./mirror") as mirror:
        registry.mirror(mirror)
        mirror.erase("secret")
        put(registry, PROMPT, "secret", fingerprint=machine("b"))
        assert registry.mirror(mirror) == kvgraft.types.Mirrored() and not list(mirror.artifacts())
        mirror.tombstones.lift("secret")
        assert not registry.mirror(mirror).problems and len(mirror.verify("secret")) == 2


def test_a_mirror_refuses_what_the_source_erased_until_the_source_lifts_it(registry):
    put(registry, PROMPT, "secret")
    registry.erase("secret")
    with kvgraft.connect("./mirror") as mirror:
        registry.mirror(mirror)
        with pytest.raises(kvgraft.Erased):
            put(mirror, PROMPT, fingerprint=machine("b"))
        registry.tombstones.lift("secret")
        assert registry.mirror(mirror) == kvgraft.types.Mirrored(notices=1)
        assert put(mirror, PROMPT, fingerprint=machine("b")).reply.is_new
