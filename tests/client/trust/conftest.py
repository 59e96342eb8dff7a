import secrets
import shutil
from functools import partial
from types import SimpleNamespace

import pytest

import kvgraft
from kvgraft.formats.attestation import Dispute
from kvgraft.formats.keys import SigningKey
from tests.support import servers
from tests.support.artifacts import Made, attest, machine, put
from tests.support.homes import Cable


@pytest.fixture(scope="package")
def guarded_replica(tmp_path_factory):
    with servers.Replica(tmp_path_factory.mktemp("guarded")) as replica:
        replica.admin_token = replica.token({"*": "admin"})
        yield replica


@pytest.fixture
def team(guarded_replica, tmp_path, monkeypatch):
    """A new namespace with its `admin`, and a reader whose every `connect` is like a new process's."""
    monkeypatch.setenv("KVGRAFT_RETRY_FOR", "0s")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    namespace = f"team-{secrets.token_hex(4)}"
    address, secret = guarded_replica.address, guarded_replica.admin_token
    with (
        Cable(guarded_replica) as cable,
        kvgraft.connect(address, token=secret, namespace=namespace, home=tmp_path / "admin") as admin,
    ):
        token = admin.tokens.create("reader", read=namespace)
        connect = partial(kvgraft.connect, cable.address, token=token.secret, namespace=namespace)
        yield SimpleNamespace(admin=admin, cable=cable, token=token, connect=connect, namespace=namespace)


@pytest.fixture(scope="package")
def history(tmp_path_factory):
    """A home that has heard of a revocation, a retirement and a dispute, with an archive for each."""
    folder = tmp_path_factory.mktemp("history")
    with (
        servers.Replica(folder / "replica", "--no-auth") as replica,
        kvgraft.connect(replica.address, home=folder / "home") as registry,
    ):
        keys = {name: SigningKey() for name in ("revoked", "retired", "disputed", "sound", "witness")}
        for key in keys.values():
            registry.keys.trust(key.id.pem())
        made = {name: put(registry, [n] * 8, key=keys.get(name)) for n, name in enumerate([*keys, "own"])}
        for name in made:
            registry.pull(made[name].digest, folder / f"{name}.kvg")
        before_notices = (folder / "home/log_memory.json").read_bytes()
        # Signed after its key's retirement, and so in no log before it.
        elsewhere = kvgraft.connect(folder / "elsewhere", home=folder / "other")
        elsewhere.pull(Made([9] * 8, keys["retired"]).publish(elsewhere).digest, folder / "retired.kvg")
        attest(
            registry,
            made["disputed"],
            keys["witness"],
            Dispute(step=0, key=made["disputed"].steps[0].key, tensor="x"),
        )
        registry.signers.revoke(keys["revoked"].id)
        registry.signers.retire(keys["retired"].id)
        yield SimpleNamespace(folder=folder, replica=replica, before_notices=before_notices)


@pytest.fixture
def grafts(history, home, monkeypatch):
    """Makes `home` a copy of that one. Returns a function that says which archives it would graft."""
    shutil.copytree(history.folder / "home", home)
    monkeypatch.setenv("KVGRAFT_REGISTRY", history.replica.address)
    monkeypatch.setenv("KVGRAFT_RETRY_FOR", "0s")

    def graftable(address=None, offline=False, home=home):
        with kvgraft.connect(address, home=home) as registry:
            if offline:
                registry.connection.catalog.service.call = _unreachable
            found = set()
            for name in ("revoked", "retired", "disputed", "sound", "own"):
                try:
                    registry.connection.resolver.resolve_for(history.folder / f"{name}.kvg", machine())
                    found.add(name)
                except (kvgraft.TrustError, kvgraft.Unreachable):  # A retired key needs the log.
                    pass
            return found

    assert graftable(offline=True) == {"sound", "own"}
    return graftable


def _unreachable(*arguments, **options):
    raise kvgraft.Unreachable("it is down")
