"""A mirror ends equal to its source, and at no moment adds trust."""

import itertools
import json
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

import pytest

import kvgraft
from kvgraft.catalog.artifacts import to_message
from kvgraft.formats.attestation import Dispute, Replay
from kvgraft.formats.keys import SigningKey
from kvgraft.types import Mirrored
from kvgraft.v1 import registry_pb2 as pb
from tests.support.artifacts import attest, chunk_file, flip_bit, machine, matches, put
from tests.support.servers import on_s3, wait_until


def contents(registry):
    rows = list(registry.artifacts())
    signed = {r.digest: {a.digest for a in registry.inspect(r.digest)[0].attestations} for r in rows}
    signers = [(signer.name, signer.key, signer.status) for signer in registry.signers.list().signers]
    return {row.digest: (row.tags, row.immutable_tags, signed[row.digest]) for row in rows}, signers


def reader_of(mirror, keys, home):
    """A machine that has never seen the source."""
    for key in keys:
        kvgraft.Keys(home).trust(key.id.pem())
    return kvgraft.connect(mirror.address, home=home)


@pytest.fixture
def mirror():
    with kvgraft.connect("./mirror") as opened:
        yield opened


def test_it_carries_everything_and_follows_each_kind_of_change(registry, mirror):
    former, checker = SigningKey(), SigningKey()
    registry.signers.register("me", name="builder")
    first = put(registry, range(8), "doc:v1")
    put(registry, range(8), "doc:v1", fingerprint=machine("b"))
    put(registry, range(20, 24), "frozen")
    put(registry, range(30, 34), "gone")
    registry.set_immutable("frozen")
    assert registry.mirror(mirror).artifacts == 4 and contents(mirror) == contents(registry)

    for key in (former, checker):
        registry.signers.register(key.id, name=key.id[:8])
    put(registry, range(40, 44), "by-a-former-signer", key=former)
    registry.signers.unregister(former.id)
    attest(registry, first, checker, Replay())
    registry.set_immutable("frozen", False)
    put(registry, range(20, 28), "frozen")
    registry.set_immutable("frozen")
    registry.remove("gone")
    registry.remove("doc:v1", fingerprint=machine("b").digest)
    done = registry.mirror(mirror)
    assert (done.chunks, done.removed, done.problems) == (4, 2, ()) and contents(mirror) == contents(registry)
    assert not mirror.audit(read_data=1).findings
    size = mirror.log.checkpoint().size
    with kvgraft.connect() as anew, kvgraft.connect(mirror.address) as again:
        assert anew.mirror(again) == registry.mirror(mirror) == Mirrored()
    assert mirror.log.checkpoint().size == size


def test_an_artifact_that_the_source_keeps_without_a_tag_is_kept(registry, mirror):
    old = put(registry, range(4), "a")
    registry.mirror(mirror)
    put(registry, range(8), "a")
    registry.tag(old.digest, "b")
    registry.remove("a")
    put(registry, range(12), "b")
    assert not registry.mirror(mirror).problems and contents(mirror) == contents(registry)


def test_what_is_the_destinations_own_goes_only_with_prune(registry, mirror):
    put(registry, range(4), "doc")
    registry.mirror(mirror)
    put(mirror, range(4), "doc", fingerprint=machine("b"))
    put(mirror, range(8), "local")
    assert registry.mirror(mirror) == Mirrored()
    mirror.remove("doc", fingerprint=machine().digest)
    assert registry.mirror(mirror, prune=True).removed == 2 and contents(mirror) == contents(registry)


def test_a_tag_that_has_moved_at_the_destination_is_reported_and_not_signed_again(registry, mirror):
    put(registry, range(4), "doc")
    put(registry, range(20, 24), "other")
    own = put(mirror, range(8), "doc")
    [problem] = registry.mirror(mirror).problems
    assert "default/doc:latest" in problem and "moved on" in problem
    assert mirror.inspect("doc")[0].digest == own.digest and mirror.verify("other")


def test_damage_at_the_source_stays_there_and_damage_at_the_mirror_is_repaired(registry, mirror):
    bad, good = put(registry, range(4), "bad"), put(registry, range(20, 24), "good")
    flip_bit(chunk_file(registry, bad.artifact.chunks[1]))
    assert [bad.digest[:19] in problem for problem in registry.mirror(mirror).problems] == [True]
    flip_bit(chunk_file(mirror, good.artifact.chunks[1]))
    assert mirror.audit(read_data=1).findings
    assert (
        registry.mirror(kvgraft.connect(mirror.address)).chunks == 1
        and not mirror.audit(read_data=1).findings
    )


def test_cut_short_at_any_call_it_has_added_no_trust_and_the_next_run_finishes(registry, monkeypatch):
    keys = honest, thief, retired, checker = [SigningKey() for _ in range(4)]
    put(registry, range(4), key=thief)
    put(registry, range(10, 14), key=retired)
    wrong = put(registry, range(20, 24), key=honest)
    put(registry, range(20, 28), "shares-wrong-bytes", key=honest)
    chunks = (wrong.artifact.chunks[1].digest,)
    attest(registry, wrong, checker, Dispute(step=0, key=wrong.steps[0].key, tensor="state", chunks=chunks))
    registry.remove(wrong.digest)
    registry.signers.retire(retired.id)
    for key in (thief, checker):
        registry.signers.revoke(key.id)
    changes = (pb.EndKeyRequest, pb.LogDisputeRequest, pb.CommitArtifactRequest, pb.SetTagRequest)
    for allowed in itertools.count():
        with (
            kvgraft.connect(f"./mirror-{allowed}") as mirror,
            reader_of(mirror, keys, f"r{allowed}") as reader,
        ):
            service, left = mirror.connection.catalog.service, [allowed]

            def call(request, *more, send=service.call, left=left, **options):
                left[0] -= isinstance(request, changes)
                if left[0] < 0:
                    raise KeyboardInterrupt
                return send(request, *more, **options)

            with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
                patch.setattr(service, "call", call)
                registry.mirror(mirror)
            assert not matches(reader, range(4)) and not matches(reader, range(20, 28))
            assert not registry.mirror(mirror).problems
            assert matches(reader, range(10, 14)) and not matches(reader, range(20, 28))
            assert reader.connection.home.notices().status(retired.id) == "retired"
        if left[0] >= 0:
            break
    assert allowed == 7


def test_a_key_that_is_revoked_later_is_refused_by_the_mirrors_clients(registry, mirror):
    put(registry, range(4), key=(key := SigningKey()))
    registry.mirror(mirror)
    reader = reader_of(mirror, [key], "reader")
    assert matches(reader, range(4))
    registry.signers.revoke(key.id)
    assert registry.mirror(mirror).notices == 1 and not matches(reader, range(4))


def test_a_retirement_waits_for_every_namespace_of_the_run(registry, mirror):
    key = SigningKey()
    for name in ("a", "b"):
        put(registry, range(4), f"{name}/doc", key=key)
    registry.signers.retire(key.id)
    assert registry.mirror(mirror, namespaces=["a", "b"]) == Mirrored(
        2, 4, pytest.approx(150, abs=100), 2, notices=1
    )


def test_a_retirement_waits_for_what_could_not_be_carried(registry, mirror):
    made = put(registry, range(4), "doc", key=(key := SigningKey()))
    registry.signers.retire(key.id)
    mirror.quotas.set(1)
    assert "waits until all that the key signed" in registry.mirror(mirror).problems[-1]
    mirror.quotas.set(None)
    assert registry.mirror(mirror).notices == 1
    assert matches(reader_of(mirror, [key], "reader"), range(4)) == [(made.digest, 1)]


def test_what_a_key_signed_after_its_retirement_is_left_out(registry, mirror):
    registry.signers.retire((key := SigningKey()).id)
    with patch("kvgraft_registry.catalog.callers.signers.refusal", return_value=None):
        put(registry, range(4), key=key)
    assert registry.mirror(mirror) == Mirrored(notices=1)


def test_nothing_is_added_where_a_dispute_is_refused(registry, mirror):
    made = put(registry, range(4))
    attest(registry, made, SigningKey(), Dispute(step=0, key=made.steps[0].key, tensor="state"))
    with patch("kvgraft_registry.catalog.publishing.log_dispute", side_effect=kvgraft.StorageError("full")):
        assert "nothing is added to default" in registry.mirror(mirror).problems[-1]
    assert not list(mirror.artifacts())


def test_retention_at_the_mirror_knows_the_newest_and_the_sites_own_tags_hold(registry, mirror):
    old, new = put(registry, range(4), "m:v9"), put(registry, range(8), "m:v10")
    registry.mirror(mirror)
    assert [row.digest for row in mirror.collect(keep_last=1, dry_run=True).removals] == [old.digest]
    mirror.tag("m:v9", "pinned")
    put(mirror, range(4), "m:v9", fingerprint=machine("b"))
    registry.remove("m:v9")
    registry.mirror(mirror)
    assert {row.digest: row.tags for row in mirror.artifacts()} == {
        old.digest: ("pinned:latest",),
        new.digest: ("m:v10",),
    }


def test_a_site_that_made_the_same_artifact_itself_still_gets_edits(registry, mirror):
    put(registry, range(4), "doc")
    registry.mirror(mirror)
    for where in (mirror, mirror, registry):
        put(where, range(4), "doc", fingerprint=machine("b"))
    edited = put(registry, range(8), "doc")
    assert not registry.mirror(mirror).problems
    assert mirror.inspect("doc", fingerprint=machine().digest)[0].digest == edited.digest


def test_only_an_admin_can_pass_the_signers_by(registry, serve):
    replica, made = serve(), put(registry, range(4))
    writer = kvgraft.connect(replica.address, token=replica.token({"default": "write"}))
    with pytest.raises(kvgraft.Denied, match="needs the admin right in default"):
        registry.mirror(writer)
    put(writer, range(4), "doc")
    [entry] = writer.connection.verifier.tags.entries(
        kvgraft.formats.reference.Reference("default", "doc", "latest")
    )
    for request, reply in (
        (pb.CommitArtifactRequest(artifact=to_message(made.artifact)), pb.CommitArtifactResponse),
        (pb.SetTagRequest(attestation=entry.envelope), pb.SetTagResponse),
    ):
        request.namespace, request.mirrored = "default", True
        with pytest.raises(kvgraft.Denied, match="lacks the admin right"):
            writer.connection.catalog.service.call(request, reply)


def test_the_command_refuses_what_cannot_be_meant(cli, registry):
    put(registry, range(4))
    cli("mirror", "./absent", "./copy").refused(3, "no registry in the folder")
    cli("mirror", registry.address, registry.address).refused(2, "the same registry")
    cli("mirror", registry.address, "prod").refused(2, "chosen with -n")
    cli("mirror", registry.address, "./copy", "-n", "typo", "--prune").refused(3, "no namespace typo")


@pytest.mark.slow
def test_killed_and_run_again_through_an_air_gap_and_then_following(registry, serve, postgres, minio, cli):
    for number in range(30):
        put(registry, range(10 * number, 10 * number + 8), f"docs:{number}")
    assert cli("mirror", registry.address, "./disk", "--json").json["artifacts"] == 30
    replica = serve("--no-auth", "--database", postgres.new_database(), *on_s3(minio))
    far = kvgraft.connect(replica.address)
    command = [sys.executable, "-m", "kvgraft_cli", "mirror", "./disk", replica.address, "--follow", "--json"]
    with subprocess.Popen(command) as first:
        wait_until(lambda: len(list(far.artifacts())) > 2)
        first.kill()
    assert (arrived := len(list(far.artifacts()))) < 30
    with subprocess.Popen(command, stdout=subprocess.PIPE) as second:
        try:
            assert json.loads(second.stdout.readline())["artifacts"] <= 30 - arrived
            assert contents(far) == contents(registry)
            registry.remove("docs:7")
            cli("mirror", registry.address, "./disk")
            wait_until(lambda: len(list(far.artifacts())) == 29)
        finally:
            second.terminate()
    assert second.returncode == 0 and not far.audit(read_data=1).findings
    assert cli("mirror", "./disk", replica.address, "--json").json["chunks"] == 0
