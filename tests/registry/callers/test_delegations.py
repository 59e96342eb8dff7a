"""A reader who trusts one root key, and has done nothing else."""

import time
from datetime import timedelta
from pathlib import Path

import pytest

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.connection import verifier
from kvgraft.formats import attestation
from kvgraft.formats.attestation import DelegationClaim, Dispute, Replay
from kvgraft.formats.keys import SigningKey
from kvgraft.trust import freshness
from kvgraft.v1 import registry_pb2 as pb
from tests.support.artifacts import attest, key_of, machine, matches, put, search, set_policy


@pytest.fixture
def admin(any_registry, monkeypatch):
    monkeypatch.setattr(freshness, "POLL_SECONDS", 0)
    monkeypatch.setattr(verifier, "_FRESH_AFTER_REFUSAL_SECONDS", 0)
    return any_registry


def reader_of(admin, home, root, **scope):
    token = None if "://" not in admin.address else admin.tokens.create("reader", read=admin.namespace).secret
    reader = kvgraft.connect(admin.address, token=token, namespace=admin.namespace, home=home)
    kvgraft.Keys(home).trust(root, root=True, name="team", **scope)
    return reader


@pytest.fixture
def reader(admin, tmp_path):
    with reader_of(admin, tmp_path / "reader", key_of(admin).id) as opened:
        yield opened


def graftable(registry, target):
    return registry.connection.resolver.resolve_for(target, machine())


def refused(registry, made, words):
    with pytest.raises(kvgraft.TrustError, match=words):
        graftable(registry, made.digest)
    assert list(search(registry, made.tokens)) == []


def signed(root, builder, namespace, seconds=600):
    claim = DelegationClaim(builder.id, "builder", namespace, round(time.time() + seconds), "0" * 32)
    return attestation.sign(root, Digest.of(bytes.fromhex(builder.id)), claim).envelope


def test_a_new_builder_counts_at_once_and_until_its_delegation_ends(admin, reader):
    made = put(admin, range(8), "doc", key=(builder := SigningKey()))
    refused(reader, made, "no root that is trusted here has delegated")
    added = admin.delegations.add(builder.id, "gpu-1", lifetime=timedelta(seconds=4))
    assert matches(reader, range(8)) == [(made.digest, 2)] and graftable(reader, made.digest)
    assert [(d.name, d.status, d.trusted) for d in reader.delegations.list()] == [("gpu-1", "active", True)]
    time.sleep(max(added.expires_at.timestamp() - time.time(), 0))
    refused(reader, made, "gpu-1 .* whose delegation expired")

    assert admin.delegations.add(builder.id).name == "gpu-1"
    assert graftable(reader, made.digest) and matches(reader, range(8))
    reader.pull(made.digest, "doc.kvg")
    assert [each.status for each in admin.delegations.revoke(builder.id)] == ["revoked"]
    refused(reader, made, "whose delegation was revoked")
    with pytest.raises(kvgraft.TrustError, match="was revoked"):
        graftable(reader, "doc.kvg")
    admin.delegations.add(builder.id)
    assert graftable(reader, made.digest)
    assert not admin.audit().findings


@pytest.mark.parametrize("any_registry", ["embedded"], indirect=True)
def test_a_registry_that_hands_out_anything_adds_no_trust(admin, reader, monkeypatch):
    root, builder, friend, here = key_of(admin), SigningKey(), SigningKey(), admin.namespace
    made, good = put(admin, range(8), key=builder), signed(root, builder, here)
    service = reader.connection.catalog.service
    call = service.call

    def carry(*envelopes):
        reply = pb.ListDelegationsResponse(attestations=envelopes)
        monkeypatch.setattr(
            service, "call", lambda r, kind, **more: reply if kind is type(reply) else call(r, kind, **more)
        )

    carry(
        signed(builder, builder, here),
        signed(root, builder, "elsewhere"),
        signed(SigningKey(), builder, here),
        signed(root, friend, here),
        signed(friend, builder, here),
        *(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(0, len(good), 7)),
        made.artifact.attestations[0].envelope,
    )
    refused(reader, made, "no root that is trusted here has delegated")
    refused(reader, put(admin, range(20, 28)), "no root that is trusted here has delegated")
    carry(signed(root, builder, here, -1))
    refused(reader, made, "expired")
    carry(good)
    assert graftable(reader, made.digest)

    request = pb.AddDelegationRequest(namespace=here, attestation=good)
    admin.connection.catalog.service.call(request, pb.AddDelegationResponse)
    admin.delegations.revoke(builder.id)
    refused(reader, made, "was revoked")
    for envelope in (signed(builder, builder, here), signed(root, builder, "elsewhere"), good[:-9]):
        request.attestation = envelope
        with pytest.raises((kvgraft.InvalidInput, kvgraft.IntegrityError)):
            admin.connection.catalog.service.call(request, pb.AddDelegationResponse)


@pytest.mark.parametrize("any_registry", ["embedded"], indirect=True)
def test_the_readers_own_policy_comes_first(admin, reader, tmp_path):
    made, checker = put(admin, range(8), key=(builder := SigningKey())), SigningKey()
    for key in (builder, checker):
        admin.delegations.add(key.id)
    with reader_of(admin, tmp_path / "narrow", key_of(admin).id, namespaces=["elsewhere"]) as narrow:
        refused(narrow, made, "no root that is trusted here")
    set_policy(tmp_path / "reader", "replays = 1")
    refused(reader, made, "0 of the 1 replays")
    attest(admin, made, checker, Replay())
    assert graftable(reader, made.digest)
    kvgraft.Keys(tmp_path / "reader").distrust(builder.id)
    refused(reader, made, builder.id.short)


@pytest.mark.parametrize("any_registry", ["embedded"], indirect=True)
@pytest.mark.parametrize("ending", ["revoke", "retire"])
def test_ending_a_delegation_lifts_no_dispute_and_ending_the_root_ends_all(admin, reader, ending):
    builder, checker = SigningKey(), SigningKey()
    first, second = (put(admin, range(start, start + 8), key=builder) for start in (0, 20))
    for key in (builder, checker):
        admin.delegations.add(key.id)
    attest(admin, first, checker, Dispute(step=0, key=first.steps[0].key, tensor="k"))
    admin.delegations.revoke(checker.id)
    assert "disput" in str(reader.audit().findings)
    shorter = admin.delegations.add(builder.id, lifetime=timedelta(hours=1))
    active = [each.expires_at for each in reader.delegations.list() if each.status == "active"]
    assert active == [shorter.expires_at]
    refused(reader, first, "disput")
    assert graftable(reader, second.digest)
    getattr(admin.signers, ending)(key_of(admin).id)
    refused(reader, second, f"root that is {ending}d")
    assert {each.status for each in reader.delegations.list()} == {"revoked"}


def test_the_commands_a_list_of_signers_and_a_mirror(cli, serve, tmp_path):
    source, copy = serve("--no-auth"), serve("--no-auth")
    root, builder, reader = (
        {"KVGRAFT_HOME": tmp_path / name, "KVGRAFT_REGISTRY": source.address}
        for name in ("root", "builder", "reader")
    )
    for name, who in (("root", root), ("builder", builder)):
        cli("key", "init", **who)
        Path(f"{name}.pem").write_text(cli("key", "export", **who).out)
    assert "as a root" in cli("key", "trust", "root.pem", "--root", **reader).out
    assert cli("key", "register", "me", "--name", "root", **root).code == 0
    made = cli(
        "key", "delegate", "builder.pem", "--name", "gpu-1", "-n", "default", "-n", "docs", "--json", **root
    )
    assert [(each["name"], each["namespace"]) for each in made.json] == [
        ("gpu-1", "default"),
        ("gpu-1", "docs"),
    ]
    cli("key", "delegate", "root.pem", **root).refused(2, "cannot delegate to itself")
    with kvgraft.connect(source.address, home=builder["KVGRAFT_HOME"]) as registry:
        put(registry, range(8), "doc")

    def mirrored():
        ran = cli("mirror", source.address, copy.address, **root)
        assert ran.code == 0, ran
        return kvgraft.connect(copy.address, home=reader["KVGRAFT_HOME"])

    with mirrored() as registry:
        assert graftable(registry, "doc")
    assert "trusted here" in cli("key", "delegations", **reader).out
    assert cli("key", "undelegate", "gpu-1", "--json", **root).json[0]["status"] == "revoked"
    with mirrored() as registry, pytest.raises(kvgraft.TrustError, match="was revoked"):
        graftable(registry, "doc")
    with kvgraft.connect(source.address, home=builder["KVGRAFT_HOME"]) as registry:
        with pytest.raises(kvgraft.Denied):
            put(registry, range(20, 28))
        assert graftable(registry, "doc")
