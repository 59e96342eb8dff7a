"""Narrowing a listing, and messages that lead somewhere."""

import pytest

import kvgraft
from kvgraft.formats.keys import SigningKey
from tests.support.artifacts import machine, put, sql


def test_ls_filters(cli, registry):
    def listed(*words):
        return [line.split()[0] for line in cli("ls", *words).out.splitlines()[1:]]

    other = SigningKey()
    put(registry, range(4), "docs:hr--pay.md")
    sql(registry, "UPDATE artifacts SET used_at = used_at - 9 * 86400, model = 'Org/Big-Model'")
    put(registry, range(8), "docs:rules.txt", fingerprint=machine("b"))
    put(registry, range(12), "library.sums:index", key=other)
    put(registry, range(16), "library.sums:entry-1")
    shown = ["docs:hr--pay.md", "docs:rules.txt", "library.sums:index"]
    assert listed() == listed("*") == listed("default/") == shown
    assert listed("--all") == [*shown, "library.sums:entry-1"] and len(listed("library.sums")) == 2
    assert listed("library.*") == listed("default/lib*") == ["library.sums:index", "library.sums:entry-1"]
    assert listed("*.sums") == ["library.sums:index"]
    assert listed("d*:hr--*") == listed("--model", "big-") == listed("--unused-since", "7d") == shown[:1]
    assert (
        listed("--fingerprint", machine("b").digest.hex[:6])
        == listed("docs", "--used-since", "7d")
        == shown[1:2]
    )
    assert listed("--signed-by", other.id) == shown[2:]
    assert len(cli("ls", "--json").json) == 4
    assert "pass the filters" in cli("ls", "--model", "absent").err
    cli("ls", "--fingerprint", "xyz").refused(2, "not a digest")


def test_namespaces_are_listed_with_their_use_and_quota(cli, registry):
    put(registry, range(4), "a/doc"), put(registry, range(8), "b/doc")
    stored = registry.quotas.get("b").stored_bytes
    registry.quotas.set(4 * stored, "b")
    assert cli("namespace", "ls", "--json").json[1] == {
        "namespace": "b",
        "stored_bytes": stored,
        "quota_bytes": 4 * stored,
    }
    assert [line.split()[-1] for line in cli("namespace", "ls").out.splitlines()] == ["FULL", "-", "25%"]


def test_copy_explains_a_destination_that_is_only_a_namespace(cli, registry):
    put(registry, range(4), "doc")
    cli("copy", "doc", "--to", "prod").refused(2, "kvgraft tag REF prod/NAME:TAG")
    cli("copy", "doc", "--to", "./other", "-t", "prod/").refused(2, "only a namespace", "prod/NAME:TAG")
    assert cli("tag", "doc", "prod/doc:v1").code == 0


def test_a_token_is_revoked_by_its_owners_name_unless_that_has_several(cli, registry):
    first, second = (registry.tokens.create("ci", read="a") for _ in range(2))
    cli("token", "revoke", "ci").refused(2, first.id, second.id)
    cli("token", "revoke", first.id)
    assert [cli("token", "revoke", "ci", "--json").json["id"] for _ in range(2)] == [second.id] * 2
    assert all(token.revoked for token in registry.tokens.list())
    cli("token", "revoke", "nobody").refused(2, "no token")


def test_a_rebuild_is_suggested_only_where_it_would_work(serve):
    def hint(registry, **options):
        with pytest.raises(kvgraft.FingerprintMismatch) as raised:
            registry.connection.resolver.resolve_for("doc", machine("b"), **options)
        return str(raised.value).splitlines()[-1]

    replica = serve()
    admin, reader = (
        kvgraft.connect(replica.address, token=replica.token({"default": right}))
        for right in ("admin", "read")
    )
    put(admin, range(4), "doc")
    assert "deposit --from doc:latest" in hint(admin)
    assert hint(admin, tokenizer_fits=lambda _: False).startswith("Deposit its source files again")
    assert hint(admin, trusted=False).startswith("Replay it on a machine that matches")
    assert hint(reader).startswith("Ask somebody who may deposit")
    admin.signers.register(SigningKey().id, name="builder")
    assert hint(admin) == hint(reader)
