"""Trust that was lost stays lost, whatever happens to the files that remember it."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.formats.attestation import Dispute
from kvgraft.formats.keys import SigningKey
from tests.support import servers
from tests.support.artifacts import Made, attest, machine, matches, put
from tests.support.damage import DAMAGE, damage

FILES = ("notices.json", "seal.json", "registries/*/log.json")

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


@pytest.fixture(scope="module")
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
        yield SimpleNamespace(folder=folder, replica=replica)


@pytest.fixture
def reader(history, home, monkeypatch):
    shutil.copytree(history.folder / "home", home)
    monkeypatch.setenv("KVGRAFT_REGISTRY", history.replica.address)
    monkeypatch.setenv("KVGRAFT_RETRY_FOR", "0s")

    def grafts(address=None, offline=False):
        """The archives that a new process would graft."""
        with kvgraft.connect(address) as registry:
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

    assert grafts(offline=True) == {"sound", "own"}
    return grafts


def _unreachable(*arguments, **options):
    raise kvgraft.Unreachable("it is down")


def _hurt(home, pattern, how):
    [path] = home.glob(pattern)
    damage(path, how)


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("pattern", FILES)
def test_a_damaged_file_is_rebuilt_from_the_log_and_until_then_no_other_key_counts(
    reader, home, pattern, how
):
    _hurt(home, pattern, how)
    # A bit may flip in log.json's own copy of the cursors, which nothing relies on.
    assert reader(offline=True) - ({"sound"} if (pattern, how) == (FILES[2], "flipped") else set()) == {"own"}
    assert reader() == reader(offline=True) == {"sound", "own"}


@pytest.mark.parametrize("how", ["deleted", "emptied"])
@pytest.mark.parametrize("spared", FILES[1:])
def test_two_damaged_files_are_rebuilt_too(reader, home, spared, how):
    for pattern in {*FILES} - {spared}:
        _hurt(home, pattern, how)
    assert reader(offline=True) == {"own"}
    assert reader() == reader(offline=True) == {"sound", "own"}


def test_a_home_from_before_seals_works_offline_and_its_lost_notices_are_read_again(reader, home):
    for pattern in ("seal.json", "registries/*/sealed"):
        _hurt(home, pattern, "deleted")
    assert reader(offline=True) == {"sound", "own"}
    _hurt(home, "notices.json", "deleted")
    assert reader() == reader(offline=True) == {"sound", "own"}


def test_reading_one_namespace_again_does_not_vouch_for_another(reader, home):
    for pattern in FILES[:2]:
        _hurt(home, pattern, "emptied")
    kvgraft.connect(namespace="other").log.checkpoint()
    assert reader(offline=True) == {"own"} and reader() == {"sound", "own"}


@pytest.mark.parametrize("pattern", FILES)
def test_a_flipped_format_is_damage(reader, home, pattern):
    [path] = home.glob(pattern)
    path.write_text(path.read_text().replace('"format":1', '"format":3', 1))
    assert reader(offline=True) == {"own"} and reader() == {"sound", "own"}


def test_a_later_releases_seal_is_left_alone(reader, home):
    content = b'{"format":2}'
    (home / "seal.json").write_bytes(b'{"content":%s,"sha256":"%s"}' % (content, Digest.of(content).encode()))
    with pytest.raises(kvgraft.InvalidInput, match="seal.json has format 2.*upgrade"):
        reader()


def test_notices_that_are_valid_but_older_are_damage(reader, home):
    (home / "notices.json").write_text('{"format": 1, "revoked": [], "retired": [], "disputes": []}')
    assert reader(offline=True) == {"own"}
    with pytest.warns(kvgraft.KvgraftWarning, match="notices.json has lost notices"):
        assert reader() == {"sound", "own"}


def test_no_flipped_bit_gives_trust_back(reader, home):
    chance, paths = random.Random(1), [path for pattern in FILES for path in home.glob(pattern)]
    saved = {path: path.read_bytes() for path in paths}
    for _ in range(60):
        damage(chance.choice(paths), "flipped", chance)
        assert reader(offline=True) <= {"sound", "own"}
        for path, data in saved.items():
            path.write_bytes(data)


def test_another_registrys_log_does_not_stand_in_for_lost_notices(reader, home, tmp_path):
    _hurt(home, "notices.json", "deleted")
    assert reader(tmp_path / "embedded") == {"sound", "own"}
    for pattern in FILES[:2]:
        _hurt(home, pattern, "emptied")
    reader(tmp_path / "embedded")
    assert reader(offline=True) == {"own"} and reader() == {"sound", "own"}


def test_a_reset_keeps_the_notices(reader, cli):
    kvgraft.connect().log.reset()
    assert reader(offline=True) == reader() == {"sound", "own"}


def test_a_lookup_a_doctor_and_an_audit_all_know(reader, home, cli):
    _hurt(home, "notices.json", "emptied")
    assert matches(kvgraft.connect(), [0] * 8) == []
    _hurt(home, "notices.json", "emptied")
    [log] = [check for check in kvgraft.doctor() if check.name == "log"]
    assert log.status == "warning" and "notices.json is damaged" in log.detail
    _hurt(home, "notices.json", "deleted")
    audited = cli("audit")
    assert audited.code == 5 and "notices.json is missing" in audited.err and "revoked" in audited.out


def test_doctor_says_what_damage_means_while_the_registry_is_down(reader, home):
    _hurt(home, "notices.json", "cut")
    [log] = [c for c in kvgraft.doctor(f"grpc://127.0.0.1:{servers.free_port()}") if c.name == "log"]
    assert log.status == "failed" and "own deposits" in log.remedy


def test_a_pinned_key_that_is_lost_is_not_replaced_unasked(reader, home, cli):
    _hurt(home, "seal.json", "deleted")
    _hurt(home, FILES[2], "cut")
    with pytest.raises(kvgraft.IntegrityError, match="json is .*audit --reset"):
        reader()
    assert any("audit --reset" in check.remedy for check in kvgraft.doctor())
    cli("audit", "--reset")
    assert reader() == {"sound", "own"}


def test_processes_that_overtake_each_other_lose_no_notice(serve, home):
    address = serve("--no-auth").address

    def revoke(_):
        with kvgraft.connect(address) as registry:
            key = SigningKey().id
            registry.signers.revoke(key)
            return key

    with ThreadPoolExecutor(8) as pool:
        revoked = set(pool.map(revoke, range(40)))
    known = kvgraft.connect(address).connection.verifier.log.known()
    assert known.notices.revoked == revoked and not known.damage


@pytest.mark.parametrize("how", ["emptied", "cut"])
def test_a_damaged_tag_counter_or_login_is_named(registry, home, how):
    put(registry, range(8), "doc")
    _hurt(home, "registries/*/tags/*", how)
    with pytest.raises(kvgraft.IntegrityError, match="tags/.*remove it"):
        registry.pull("doc")
    (home / "logins.json").write_text('{"format": 1}')
    _hurt(home, "logins.json", how)
    with pytest.raises(kvgraft.InvalidInput, match="logins.json.*kvgraft login"):
        kvgraft.connect()


def test_a_policy_that_is_cut_short_never_trusts_a_key_more_widely(registry, home):
    key = SigningKey().id
    registry.keys.trust(key.pem(), namespaces=["docs"])
    whole = (home / "trust.toml").read_text()
    for length in range(len(whole)):
        (home / "trust.toml").write_text(whole[:length])
        try:
            assert key not in registry.connection.home.policy().depositors("prod")
        except kvgraft.InvalidInput as error:
            assert "trust.toml" in str(error)


def test_a_distrusted_signer_stays_out_until_it_is_trusted_by_name(serve, cli, monkeypatch):
    address, key = serve("--no-auth").address, SigningKey().id
    monkeypatch.setenv("KVGRAFT_REGISTRY", address)
    for namespace in ("default", "other"):
        assert cli("key", "register", key, "--name", "bob", "-n", namespace).code == 0
    shown = kvgraft.connect().signers.list()
    assert cli("key", "sync", "--yes", "--json").json["added"] == ["bob"]
    assert cli("key", "distrust", "bob").code == 0
    for command in (("key", "sync"), ("key", "sync", "-n", "other"), ("login", address)):
        ran = cli(*command, "--yes", "--json")
        assert ran.json["added"] == [] and "distrusted" in ran.err
    kvgraft.connect().signers.trust(shown)
    assert kvgraft.Keys().name_of(key) is None and "key sync" not in cli("doctor").out
    assert cli("key", "trust", key, "--name", "bob", "-n", "default").code == 0
    assert cli("key", "sync", "-n", "other", "--yes", "--json").json["added"] == ["bob"]


def test_an_audit_of_a_namespace_that_never_existed_is_not_found(registry, cli):
    assert cli("audit").code == cli("audit", "-n", "default").code == 0
    cli("audit", "-n", "prdo").refused(3, "no namespace prdo")
    registry.remove(f"prod/{put(registry, range(8), 'prod/doc').digest}")
    assert cli("audit", "-n", "prod").code == 0
