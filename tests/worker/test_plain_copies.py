"""What comes from an encrypted namespace is not stored plain, unless a flag asks for that."""

import secrets
from pathlib import Path

import pytest

import kvgraft
from kvgraft.formats.attestation import Dispute
from kvgraft.formats.keys import SigningKey
from tests.support.artifacts import attest, files_holding, key_of, put
from tests.support.models import ids


@pytest.fixture
def registry(monkeypatch):
    """The embedded registry, in which `secret` and `vault` are encrypted."""
    Path("master.key").write_text(secrets.token_hex(32))
    monkeypatch.setenv("KVGRAFT_MASTER_KEY", str(Path("master.key").absolute()))
    for namespace in ("secret", "vault"):
        with kvgraft.connect(namespace=namespace) as opened:
            opened.namespaces.encrypt()
    with kvgraft.connect() as opened:
        yield opened


def plain_copies(made):
    return files_holding(".", *(content[0].tobytes()[:16] for content in made.content.values()))


@pytest.mark.parametrize(
    "command",
    [
        ("copy", "secret/doc", "--to", "./other"),
        ("copy", "secret/doc", "--to", "./other", "-t", "renamed"),
        ("tag", "secret/doc", "default/doc"),
        ("pull", "secret/doc", "-o", "doc.kvg"),
    ],
    ids=" ".join,
)
def test_a_plain_copy_is_refused_before_anything_is_stored(registry, cli, command):
    made = put(registry, ids(12), "secret/doc")
    cli(*command).refused(2, "encrypted", "--plain")
    assert plain_copies(made) == []
    assert cli(*command, "--plain").code == 0
    assert plain_copies(made)


def test_an_archive_is_refused_whatever_the_home_remembers(registry, home):
    put(registry, ids(12), "secret/doc")
    registry.verify("secret/doc")
    [mark] = home.glob("registries/*/*.encrypted")
    mark.unlink()
    with pytest.raises(kvgraft.InvalidInput, match="is encrypted, and an archive is not"):
        registry.pull("secret/doc", "doc.kvg")


def test_what_is_in_the_cache_can_be_copied_while_its_registry_is_down(serve, monkeypatch):
    monkeypatch.setenv("KVGRAFT_RETRY_FOR", "0s")
    replica = serve("--no-auth")
    with kvgraft.connect(replica.address) as source, kvgraft.connect("./other") as other:
        made = put(source, ids(12))
        source.pull(made.digest)
        replica.stop()
        source.copy(made.digest, other)
        assert [row.digest for row in other.artifacts()] == [made.digest]


def test_copies_between_encrypted_namespaces_need_no_flag(registry, cli, home):
    made = put(registry, ids(12), "secret/doc")
    with kvgraft.connect("./other", namespace="secret") as other:
        other.namespaces.encrypt()
    assert cli("copy", "secret/doc", "--to", "./other").code == 0
    assert cli("tag", "secret/doc", "vault/doc").code == 0
    assert cli("mirror", home / "registry", "./mirror", "-n", "secret").code == 0
    for address, name in (("./other", "secret/doc"), (None, "vault/doc"), ("./mirror", "secret/doc")):
        with kvgraft.connect(address) as copy:
            assert copy.verify(name)[0].digest == made.digest
    assert plain_copies(made) == []


def test_an_archive_remembers_that_it_came_from_an_encrypted_namespace(registry, cli):
    made = put(registry, ids(12), "secret/doc")
    registry.pull("secret/doc", "doc.kvg", plain=True)
    cli("publish", "doc.kvg").refused(2, "encrypted", "--plain")
    cli("tag", "doc.kvg", "doc").refused(2, "encrypted", "--plain")
    cli("copy", "doc.kvg", "--to", "./other", "-t", "doc").refused(2, "encrypted", "--plain")
    assert cli("publish", "doc.kvg", "-t", "vault/doc").code == 0
    assert plain_copies(made) == [Path("doc.kvg")]
    assert cli("publish", "doc.kvg", "--plain").code == 0
    assert [row.digest for row in registry.artifacts()] == [made.digest]


def test_a_rebuild_stays_encrypted(registry, worker):
    stored = worker.deposit([ids(40)], "secret/doc")
    for target, name in (("secret/doc", "default/doc"), (f"secret/{stored.digest}", None)):
        with pytest.raises(kvgraft.InvalidInput, match="comes from an encrypted namespace"):
            worker.rebuild(target, name)
    assert worker.rebuild("secret/doc").digest == worker.rebuild("secret/doc", "vault/doc").digest
    assert list(registry.artifacts()) == []
    assert worker.rebuild("secret/doc", "doc", plain=True).digest == stored.digest


def test_deposit_from_takes_the_flag(registry, cli, model_folder):
    Path("a.txt").write_text("The vault opens with quokka.")
    assert cli("deposit", "a.txt", "-t", "secret/doc", "--model", model_folder).code == 0
    again = ("deposit", "--from", "secret/doc", "-t", "doc", "--model", model_folder)
    cli(*again).refused(2, "encrypted", "--plain")
    assert cli(*again, "--plain").code == 0


def test_a_copy_does_not_shed_a_dispute(registry):
    made = put(registry, ids(12), "doc")
    witness = SigningKey()
    registry.keys.trust(witness.id.pem())
    attest(registry, made, witness, Dispute(step=0, key=made.steps[0].key, tensor="x"))
    with kvgraft.connect("./other") as other:
        other.signers.register(key_of(registry).id, "builder")
        with pytest.raises(kvgraft.Denied, match="would lose the dispute"):
            registry.copy("doc", other)
        assert list(other.artifacts()) == []
