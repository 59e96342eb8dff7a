"""What every deployment of the registry must do."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import kvgraft
from kvgraft import codec
from kvgraft.keys import SigningKey
from kvgraft.upload import Upload
from kvgraft.v1 import registry_pb2 as pb
from tests.support.artifacts import Made, key_of, machine, matches, put, search, signed


def test_what_is_published_pulls_whole(registry, tmp_path):
    made = put(registry, range(30), "doc:v1", row=100_000)
    [pulled] = registry.pull("doc:v1", tmp_path / "doc.kvg")
    assert pulled.data == made.artifact.data == registry.verify(tmp_path / "doc.kvg")[0].data
    assert registry.inspect(made.digest[:17])[0].digest == made.digest


def test_a_shared_prefix_is_stored_once(registry):
    short, long = put(registry, range(8), row=1000), Made(range(12), key_of(registry), row=1000)
    loaded, load = [], long.load
    long.load = lambda chunk: (loaded.append(chunk), load(chunk))[1]
    long.publish(registry)
    assert set(loaded) == set(long.artifact.chunks) - set(short.artifact.chunks) and len(loaded) == 2
    first, second = registry.artifacts()
    assert (
        first.stored_bytes - first.reclaimable_bytes
        == second.stored_bytes - second.reclaimable_bytes
        == 2 * 4016
    )
    assert not long.publish(registry).reply.created


def test_lookup_gives_the_longest_prefix_first_in_one_call(registry, monkeypatch):
    made = [put(registry, [*range(length), 99]) for length in (4, 40, 16, 17)]
    assert matches(registry, range(100)) == [
        (made[i].digest, n) for i, n in ((1, 10), (2, 4), (3, 4), (0, 1))
    ]
    for length, steps in ((4, 1), (8, 2), (39, 9), (40, 10), (44, 10)):
        assert matches(registry, range(length))[0][1] == steps
    service, calls = registry._connection.service, []
    honest = service.call
    monkeypatch.setattr(
        service, "call", lambda request, reply: (calls.append(type(request)), honest(request, reply))[1]
    )
    next(iter(search(registry, range(100))))
    assert calls == [pb.LookupPrefixRequest]


def test_an_untrusted_artifact_never_hides_a_trusted_one(registry):
    put(registry, range(40), key=SigningKey())
    trusted = put(registry, range(8))
    assert matches(registry, range(40)) == [(trusted.digest, 2)]


def test_every_miss_is_explained(registry):
    put(registry, range(8), key=SigningKey())
    put(registry, range(10, 18), fingerprint=machine("b"))
    for tokens, kind in (
        (range(8), "untrusted"),
        (range(10, 18), "another fingerprint"),
        (range(1, 9), "nothing stored"),
    ):
        found = search(registry, tokens)
        assert (list(found), found.reason.kind) == ([], kind)


def test_a_tag_holds_one_artifact_for_each_fingerprint(registry):
    _, there = put(registry, range(8), "doc"), put(registry, range(8), "doc", fingerprint=machine("b"))
    here = put(registry, range(9), "doc")
    assert [found.digest for found in registry.inspect("doc")] == [here.digest, there.digest]
    assert registry._connection.resolve_for("doc", machine("b")).artifact.digest == there.digest
    with pytest.raises(kvgraft.FingerprintMismatch, match="machine"):
        registry._connection.resolve_for("doc", machine("c"))
    with pytest.raises(kvgraft.InvalidInput, match="--fingerprint"):
        registry.pull("doc", "doc.kvg")
    assert len(registry.tag("doc", "copy")) == len(registry.inspect("copy")) == 2
    registry.remove("doc", fingerprint=machine("b").digest.hex[:8])
    assert [found.digest for found in registry.inspect("doc")] == [here.digest]


def test_removing_the_last_tag_removes_the_artifact(registry):
    made = put(registry, range(8), "doc:a")
    registry.tag("doc:a", "doc:b")
    assert [row.tags for row in registry.artifacts("doc:b")] == [("doc:a", "doc:b")]
    assert (registry.remove("doc:a"), registry.remove("doc:b")) == ([], [made.digest])
    assert list(registry.artifacts()) == matches(registry, range(8)) == []
    for gone in ("doc:b", made.digest):
        with pytest.raises(kvgraft.NotFound):
            registry.remove(gone)
    assert made.publish(registry, "doc:b").digest == registry.verify("doc:b")[0].digest


def test_writers_that_race_for_chunks_and_a_tag_all_finish(registry):
    with ThreadPoolExecutor(6) as pool:
        made = list(pool.map(lambda n: put(registry, [*range(40), n], "doc"), range(12)))
    assert (
        registry.verify("doc")[0].digest
        in {m.digest for m in made}
        == {r.digest for r in registry.artifacts()}
    )


def test_listing_pages(registry):
    made = [put(registry, [n]).digest for n in range(5)]
    request, seen = pb.ListArtifactsRequest(namespace=registry.namespace, page_size=2), []
    for _ in range(3):
        page = registry._connection.service.call(request, pb.ListArtifactsResponse)
        seen += [row.digest for row in page.artifacts]
        request.page_token = page.next_page_token
    assert (seen, request.page_token) == (made, "")


def test_an_incomplete_artifact_is_never_visible(registry):
    made = Made(range(12), key_of(registry))
    with Upload(registry._connection.service, registry.namespace) as upload:
        upload.send(made.artifact.chunks[:-1], made.load)
        with pytest.raises(kvgraft.Conflict, match="lacks 1"):
            upload.commit(made.artifact)
    assert list(registry.artifacts()) == []


def test_a_body_that_does_not_match_its_digest_never_becomes_live(registry):
    chunk = Made(range(4), key_of(registry)).artifact.chunks[1]
    with Upload(registry._connection.service, registry.namespace) as upload:
        with pytest.raises(kvgraft.IntegrityError, match="SHA-256"):
            upload.send([chunk], lambda c: codec.as_bytes(codec.raw_header(c.size) + bytes(c.size)))
        assert upload.lease([chunk]) == {chunk.digest}


def test_step_keys_that_are_not_those_of_the_tokens_are_refused(registry):
    honest, other = put(registry, range(8)), put(registry, range(1, 9))
    forged = signed(msgspec.structs.replace(honest.manifest, tokens=other.manifest.tokens), key_of(registry))
    with (
        Upload(registry._connection.service, registry.namespace) as upload,
        pytest.raises(kvgraft.IntegrityError),
    ):
        upload.commit(forged)


def test_two_results_for_one_step_are_a_divergence(registry):
    assert (
        put(registry, range(8)).reply.divergent_steps == put(registry, range(12)).reply.divergent_steps == []
    )
    other = put(registry, range(8), salt="other")
    assert other.reply.divergent_steps == [step.key for step in other.steps]


def test_namespaces_can_neither_read_nor_detect_each_other(registry):
    made = put(registry, range(8), f"{registry.namespace}-other/doc")
    found = search(registry, range(8))
    assert (list(found), found.reason.kind, list(registry.artifacts())) == ([], "nothing stored", [])
    with pytest.raises(kvgraft.NotFound):
        registry.inspect(made.digest)
    with pytest.raises(kvgraft.IntegrityError, match="no sound copy"):
        registry._connection.source(registry.namespace).stored(made.artifact.chunks[1])
    with Upload(registry._connection.service, registry.namespace) as upload:
        assert len(upload.lease(made.artifact.chunks)) == len(made.artifact.chunks)


def test_a_false_report_of_damage_changes_nothing(registry):
    made = put(registry, range(8), "doc")
    with Upload(registry._connection.service, registry.namespace) as upload:
        upload.recheck(made.artifact.chunks)
    assert next(registry.artifacts()).damaged_chunks == 0
