"""The policy, on every path, and the end of a key."""

import time
import warnings
from dataclasses import replace

import pytest

import kvgraft
from kvgraft.formats.attestation import Dispute, Replay
from kvgraft.formats.keys import SigningKey
from kvgraft.trust import freshness
from tests.support.artifacts import Made, attest, key_of, machine, matches, put, search, set_policy


@pytest.fixture
def replica(serve):
    return serve("--no-auth")


@pytest.fixture
def registry(replica, monkeypatch):
    monkeypatch.setenv("KVGRAFT_REGISTRY", replica.address)
    monkeypatch.setattr(freshness, "POLL_SECONDS", 0)
    return kvgraft.connect()


@pytest.fixture
def unwatched(replica, monkeypatch):
    """A client that hears of a notice only when its next poll is due."""
    monkeypatch.setenv("KVGRAFT_REGISTRY", replica.address)
    monkeypatch.setenv("KVGRAFT_WATCH", "off")
    monkeypatch.setattr(freshness, "POLL_SECONDS", 3600)
    with kvgraft.connect() as opened:
        yield opened


def colleague(registry, **options):
    key = SigningKey()
    registry.keys.trust(key.id.pem(), **options)
    return key


def dispute_from_elsewhere(made, key):
    with kvgraft.connect(home="elsewhere") as elsewhere:
        attest(elsewhere, made, key, Dispute(step=0, key=made.steps[0].key, tensor="state"))


def graftable(registry, target):
    return registry.connection.resolver.resolve_for(target, machine())


def refused(registry, target, words):
    with pytest.raises(kvgraft.TrustError, match=words):
        graftable(registry, target)


def test_the_policy_applies_by_name_by_lookup_from_an_archive_and_from_the_cache(registry, replica, home):
    made = put(registry, range(8), "doc")
    attest(registry, made, key_of(registry), Replay())
    attest(registry, made, SigningKey(), Replay())
    registry.pull("doc", "doc.kvg")
    set_policy(home, "replays = 1")  # Picked up with no restart.
    for target in ("doc", made.digest, "doc.kvg"):
        refused(registry, target, "0 of the 1 replays.*its own deposit does not count")
    assert list(lookup := search(registry, range(8))) == [] and "lacks the 1 replays" in lookup.reason

    attest(registry, made, colleague(registry), Replay())
    registry.pull("doc", "doc.kvg")
    assert graftable(registry, "doc") and graftable(registry, "doc.kvg") and matches(registry, range(8))
    replica.stop()
    with pytest.warns(kvgraft.KvgraftWarning, match="last checkpoint .* old"):
        assert graftable(registry, made.digest)
        set_policy(home, "replays = 2")
        refused(registry, made.digest, "1 of the 2 replays")
        set_policy(home, 'replays = 0\nmax_checkpoint_age = "1s"')
        time.sleep(1.1)
        for target in (made.digest, "doc.kvg"):
            refused(registry, target, "max_checkpoint_age")


def test_keys_and_replays_are_set_for_each_namespace(registry, home):
    docs_only, checker = colleague(registry, namespaces=("docs",)), colleague(registry, name="checker")
    policy = home / "trust.toml"
    policy.write_text(
        policy.read_text().replace("[keys.checker]", "[keys.checker]\ndeposit = false")
        + "\n[namespaces.prod]\nreplays = 1\n"
    )
    for name in ("docs/a", "default/a"):
        put(registry, range(8), name, key=docs_only)
    put(registry, range(9), "default/b", key=checker)
    made = put(registry, range(8), "prod/a")
    assert graftable(registry, "docs/a")
    for target in ("default/a", "default/b"):
        refused(registry, target, "does not let deposit in the namespace default")
    prod = kvgraft.connect(namespace="prod")
    attest(prod, made, docs_only, Replay())
    refused(registry, "prod/a", "0 of the 1")
    attest(prod, made, checker, Replay())
    assert graftable(registry, "prod/a")


def test_a_dispute_reaches_what_shares_the_bytes_and_outlives_its_artifact(cli, registry):
    short, long = put(registry, range(8), salt="bad"), put(registry, range(16), salt="bad")
    honest, before = put(registry, range(12)), put(registry, range(4), salt="bad")
    registry.pull(long.digest, "long.kvg")
    step = short.manifest.steps[1]
    dispute = Dispute(step=1, key=step.key, chunks=(step.parts[0][0].digest,), tensor="state")
    attest(registry, short, SigningKey(), dispute)
    assert graftable(registry, short.digest)
    attest(registry, short, (witness := colleague(registry)), dispute)
    registry.remove(short.digest)
    for target in (long.digest, "long.kvg"):
        refused(registry, target, "is disputed.*at step 1, which it shares with")
    assert matches(registry, range(16)) == [(honest.digest, 3), (before.digest, 1)]
    assert cli("key", "revoke", witness.id).code == 0
    refused(registry, long.digest, "is disputed")
    assert cli("key", "distrust", witness.id).code == 0 and graftable(registry, long.digest)


def test_a_retired_keys_earlier_signatures_stay_good(cli, registry, replica, tmp_path):
    old, made = key_of(registry), put(registry, range(8), "doc")
    registry.pull("doc", "before.kvg")
    assert cli("key", "generate", "--rotate").code == cli("key", "retire", f"me-{old.id.short}").code == 0
    assert graftable(registry, "doc") and matches(registry, range(8))
    with pytest.raises(kvgraft.Denied, match="is retired"):
        put(registry, range(9), key=old)
    registry.remove("doc")
    assert (
        registry.publish("before.kvg", "doc").digest
        == made.digest
        == graftable(registry, "doc").artifact.digest
    )

    # Signed later, where the key was never retired.
    elsewhere = kvgraft.connect(tmp_path / "elsewhere")
    late = Made(range(9), old).publish(elsewhere)
    with warnings.catch_warnings(action="ignore"):
        elsewhere.pull(late.digest, "after.kvg")
        refused(elsewhere, late.digest, "retired, and no log shows")
        refused(registry, "after.kvg", "retired, and no log shows")
        replica.stop()
        assert graftable(registry, "before.kvg")


def test_a_revoked_key_counts_for_nothing_and_is_remembered_offline(cli, registry, replica, home):
    leaked = colleague(registry, name="leaked")
    theirs, ours = put(registry, range(8), "theirs", key=leaked), put(registry, range(1, 9), "ours")
    attest(registry, ours, leaked, Replay())
    registry.pull("theirs", "theirs.kvg")
    affected = cli("key", "revoke", "leaked", "--dry-run", "--json").json["affected"]
    assert [row["digest"] for row in affected] == [theirs.digest, ours.digest] and graftable(
        registry, "theirs"
    )
    assert cli("key", "revoke", "leaked", KVGRAFT_HOME=home).code == 0
    assert cli("key", "retire", "leaked", "--json").json["status"] == "revoked"
    refused(registry, "theirs", "leaked .* is revoked")
    assert [(f.kind, f.subject) for f in registry.audit().findings] == [
        ("revoked", f"default/{theirs.digest}")
    ]
    set_policy(home, "replays = 1")
    refused(registry, "ours", "0 of the 1")
    assert len(registry.audit().findings) == 2
    replica.stop()
    with warnings.catch_warnings(action="ignore"):
        for target in (theirs.digest, "theirs.kvg"):
            refused(kvgraft.connect(), target, "is revoked")


def test_a_strangers_dispute_comes_by_the_log_and_not_with_a_lookup(unwatched, monkeypatch):
    made = put(unwatched, range(8))
    stranger = SigningKey()
    notices = unwatched.connection.home.notices
    assert matches(unwatched, range(8)) == [(made.digest, 2)]
    dispute_from_elsewhere(made, stranger)
    assert matches(unwatched, range(8)) == [(made.digest, 2)]
    assert not notices().disputes

    monkeypatch.setattr(freshness, "POLL_SECONDS", 0)
    assert matches(unwatched, range(8)) == [(made.digest, 2)]
    assert [dispute.signer for dispute in notices().disputes] == [stranger.id]
    unwatched.keys.trust(stranger.id.pem())
    assert matches(unwatched, range(8)) == []


def test_a_dispute_that_comes_with_a_lookup_outlasts_that_copy(unwatched, monkeypatch):
    made = put(unwatched, range(8))
    witness = colleague(unwatched)
    assert matches(unwatched, range(8)) == [(made.digest, 2)]
    dispute_from_elsewhere(made, witness)
    lookups = unwatched.connection.catalog.lookups
    find = lookups.find

    def answer_as_if_asked(**changes):
        monkeypatch.setattr(
            lookups, "find", lambda query, *rest, **options: find(replace(query, **changes), *rest, **options)
        )

    # A registry offers nothing that a named replayer disputes, and sends only the named keys' attestations.
    without_dispute = {"replayers": [], "depositors": [key_of(unwatched).id]}
    answer_as_if_asked(**without_dispute)
    assert matches(unwatched, range(8)) == [(made.digest, 2)]
    answer_as_if_asked(replayers=[])
    assert matches(unwatched, range(8)) == []
    answer_as_if_asked(**without_dispute)
    assert matches(unwatched, range(8)) == []
    assert [dispute.signer for dispute in unwatched.connection.home.notices().disputes] == [witness.id]


def test_an_archive_is_judged_as_in_its_own_namespace_too(registry, home):
    made, witness = put(registry, range(8), "prod/doc"), colleague(registry)
    registry.pull("prod/doc", "doc.kvg")
    assert graftable(registry, "doc.kvg")
    step = made.manifest.steps[0]
    attest(kvgraft.connect(namespace="prod"), made, witness, Dispute(step=0, key=step.key, tensor="state"))
    refused(registry, "doc.kvg", "is disputed")


def test_an_archive_meets_revocations_with_no_right_in_the_current_namespace(cli, serve, tmp_path):
    replica = serve()
    remote = {"KVGRAFT_REGISTRY": replica.address, "KVGRAFT_TOKEN": replica.token({"*": "admin"})}
    elsewhere, leaked = kvgraft.connect(tmp_path / "elsewhere"), SigningKey()
    elsewhere.keys.trust(leaked.id.pem())
    elsewhere.pull(put(elsewhere, range(8), key=leaked).digest, "doc.kvg")
    put(kvgraft.connect(replica.address, token=remote["KVGRAFT_TOKEN"], home="admin"), [1], "a/doc")
    assert cli("key", "revoke", leaked.id, **remote, KVGRAFT_HOME="admin").code == 0
    assert "never been read" in cli("verify", "doc.kvg", KVGRAFT_REGISTRY=replica.address).err
    cli("verify", "doc.kvg", **remote | {"KVGRAFT_TOKEN": replica.token({"a": "read"})}).refused(5, "revoked")


def test_an_artifact_that_is_full_of_attestations_can_still_be_disputed(monkeypatch, tmp_path):
    monkeypatch.setattr("kvgraft.base.limits.ATTESTATIONS", 2)
    registry = kvgraft.connect(tmp_path / "embedded")
    made = put(registry, range(8))
    attest(registry, made, SigningKey(), Replay())
    attest(registry, made, colleague(registry), Dispute(step=0, key=made.steps[0].key, tensor="state"))
    refused(registry, made.digest, "is disputed")


def test_a_tag_that_this_home_moves_during_a_read_is_no_rollback(registry, monkeypatch):
    first, tags = put(registry, range(8), "doc"), registry.connection.verifier.tags
    read = tags.entries

    def overtaken(reference):
        entries = read(reference)
        put(registry, range(1, 9), "doc")
        return entries

    monkeypatch.setattr(tags, "entries", overtaken)
    assert registry.verify("doc")[0].digest == first.digest
