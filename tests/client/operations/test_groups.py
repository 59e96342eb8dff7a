"""What the commands do, done through the SDK's public names alone."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import kvgraft
from tests.support.artifacts import machine, put


def test_tokens_from_the_first_one_to_a_revoked_one(serve):
    replica = serve()
    with kvgraft.Tokens.in_database(str(replica.folder / "home/registry/catalog.db")) as tokens:
        root = tokens.create("root", admin="*", lifetime=None)
    assert root.expires_at is None and root.secret not in repr(root)
    with kvgraft.connect(replica.address, token=root.secret) as admin:
        made = admin.tokens.create("ci", read=["a", "docs"], write="docs", lifetime=timedelta(hours=1))
        assert made.grants == {"a": "read", "docs": "write"} and made.made_by == f"root ({root.id})"
        assert timedelta(minutes=50) < made.expires_at - datetime.now(UTC) <= timedelta(hours=1)
        assert [(token.id, token.secret) for token in admin.tokens.list()] == [
            (root.id, None),
            (made.id, None),
        ]
        with kvgraft.connect(replica.address, token=made.secret, namespace="a") as job:
            assert job.tokens.current().owner == "ci"
            job.require_write("docs/x")
            with pytest.raises(kvgraft.Denied, match="write right"):
                job.require_write()
            assert admin.tokens.revoke(made.id).revoked
            with pytest.raises(kvgraft.Unauthenticated, match="revoked"):
                job.tokens.current()


def test_a_login_is_remembered_and_a_failed_one_is_not(serve, home):
    replica, embedded = serve(), str(home / "registry")
    with pytest.raises(kvgraft.Unauthenticated):
        kvgraft.login(replica.address)
    assert kvgraft.default_address() == embedded
    kvgraft.login(replica.address, token=replica.token({"docs": "read"})).close()
    with kvgraft.connect() as registry:
        assert (registry.address, registry.namespace) == (replica.address, "docs")
    assert {check.name: check.status for check in kvgraft.doctor()}["token"] == "ok"
    assert kvgraft.logout() == replica.address and kvgraft.default_address() == embedded
    assert [check.name for check in kvgraft.doctor(replica.address) if check.status == "failed"] == ["token"]


def test_keys_need_no_registry(home):
    mine, theirs = kvgraft.Keys(), kvgraft.Keys("other").generate("them")
    Path("them.pem").write_text(theirs.pem)
    assert theirs.created and not kvgraft.Keys("other").generate().created
    for given in (theirs.key, theirs.pem, Path("them.pem")):
        assert mine.trust(given, name="them", namespaces="docs") == theirs.key
        assert [(key.name, key.namespaces) for key in mine.list() if not key.own] == [("them", ("docs",))]
        assert mine.distrust(theirs.key[:8]) == theirs.key and mine.name_of(theirs.key) is None
    assert not (home / "registry").exists()


def test_signers_are_registered_trusted_and_ended(registry):
    made, own = put(registry, range(8), "doc"), registry.signers.register("me", name="builder")
    with kvgraft.connect(registry.address, home="reader") as reader:
        listed = reader.signers.list()
        assert [signer.key for signer in listed.new] == [own] and reader.keys.own().key in listed.approval
        assert "not trusted here" in reader.provenance("doc")[0].refusal
        reader.signers.trust(listed)
        [found] = reader.provenance("doc", verify=True)
        assert [(s.kind, s.key_name, s.claim["model"]) for s in found.signatures] == [
            ("deposit", "builder", "test")
        ]
        assert (found.refusal, found.segments, found.log.pinned) == (None, (8,), True)
        assert [row.digest for row in reader.artifacts(signed_by=own)] == [made.digest]
        assert not list(reader.artifacts(fingerprint=machine("b").digest))
        assert registry.signers.retire("builder") == "retired" and reader.verify("doc")
        assert registry.signers.revoke("builder") == "revoked"
        with pytest.raises(kvgraft.TrustError, match="revoked"):
            reader.verify("doc")


def test_quotas_namespaces_and_the_log(registry):
    first, second = put(registry, range(8), "doc"), put(registry, range(9, 20), "other/doc")
    assert registry.namespaces.list() == ["default", "other"]
    usage = registry.quotas.set(10, "other")
    assert usage.stored_bytes > usage.quota_bytes == 10 and registry.quotas.get().quota_bytes is None
    with pytest.raises(kvgraft.QuotaExceeded):
        put(registry, range(30, 40), "other/more")
    registry.pull("doc")
    assert [(e.event, e.tag) for e in registry.log.entries(artifact="doc")] == [
        ("publish", None),
        ("deposit", None),
        ("tag", "doc:latest"),
    ]
    everywhere = registry.log.entries(all_namespaces=True)
    assert [entry.index for entry in everywhere] == list(range(registry.log.checkpoint().size))
    assert {entry.artifact for entry in everywhere} == {first.digest, second.digest, None}
    assert not registry.log.entries(since=datetime.now(UTC) + timedelta(minutes=1))
    assert [(read.event, read.artifact) for read in registry.log.reads()] == [("pull", first.digest)]


def test_a_tag_can_be_made_immutable_as_it_is_set(registry):
    put(registry, range(8), "other/doc")
    registry.tag("other/doc", "doc:kept", immutable=True)
    with pytest.raises(kvgraft.ImmutableTag):
        registry.remove("other/doc:kept")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda r: r.tokens.create("x", read="a", lifetime=30), "timedelta"),
        (lambda r: r.tokens.create("x"), "needs a right"),
        (lambda r: r.quotas.set("1GB"), "whole number"),
        (lambda r: r.quotas.set(-1), "whole number"),
        (lambda r: r.log.entries(since="7d"), "datetimes"),
        (lambda r: r.keys.trust(r.keys.own().path), "private key"),
    ],
)
def test_a_wrong_argument_is_named(registry, call, words):
    with pytest.raises(kvgraft.InvalidInput, match=words):
        call(registry)
