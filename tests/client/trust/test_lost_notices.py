"""Trust that was lost stays lost, whatever happens to the files that remember it."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvgraft
from kvgraft.base import files
from kvgraft.config.clock import Moment
from kvgraft.config.home import Home
from kvgraft.config.log_state import add_checksum
from kvgraft.formats.keys import SigningKey
from tests.support import servers
from tests.support.artifacts import machine, matches, put
from tests.support.damage import DAMAGE, damage, damage_in

MAIN = "log_memory.json"
BACKUP = "log_memory.backup.json"
COPIES = (MAIN, BACKUP)
CLOSED = "notices.json"
MARK = "registries/*/followed"

OWN = {"own"}
SOUND = {"sound", "own"}

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


def known():
    with kvgraft.connect() as registry:
        return registry.connection.verifier.log.known()


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("name", COPIES)
def test_a_damaged_copy_is_rebuilt_from_the_log_and_until_then_no_other_key_counts(grafts, home, name, how):
    damage_in(home, name, how)
    assert grafts(offline=True) == OWN
    assert grafts() == grafts(offline=True) == SOUND
    assert (home / MAIN).read_bytes() == (home / BACKUP).read_bytes()


@pytest.mark.parametrize("how", ["deleted", "emptied"])
@pytest.mark.parametrize("spared", [MAIN, BACKUP])
def test_one_sound_copy_is_enough_to_rebuild_the_rest(grafts, home, spared, how):
    for pattern in {*COPIES, CLOSED} - {spared}:
        damage_in(home, pattern, how)
    assert grafts(offline=True) == OWN
    assert grafts() == grafts(offline=True) == SOUND


@pytest.mark.parametrize("how", ["deleted", "emptied"])
def test_a_home_that_has_lost_all_three_files_is_not_taken_for_a_new_one(grafts, home, how):
    for name in (*COPIES, CLOSED):
        damage_in(home, name, how)
    with pytest.raises(kvgraft.IntegrityError, match="pinned key.*audit --reset"):
        grafts(offline=True)


def test_a_home_that_has_lost_both_copies_and_the_mark_grafts_no_other_keys_state_offline(grafts, home):
    for pattern in (*COPIES, MARK):
        damage_in(home, pattern, "deleted")
    assert grafts(offline=True) == OWN


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("pattern", [CLOSED, MARK])
def test_damage_beside_the_copies_gives_no_trust_back_and_is_mended(grafts, home, pattern, how):
    [path] = home.glob(pattern)
    before = path.read_bytes()
    damage(path, how)
    assert grafts(offline=True) <= SOUND
    kvgraft.connect(namespace="other").log.checkpoint()
    assert grafts() == grafts(offline=True) == SOUND
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_that_is_rolled_back_hides_no_notice_and_no_checkpoint(grafts, history, home, name):
    latest = known().position
    (home / name).write_bytes(history.before_notices)
    assert grafts(offline=True) == SOUND
    assert known().position == latest


@pytest.mark.parametrize(("rolled_back", "lost"), [COPIES, COPIES[::-1]])
def test_a_rolled_back_copy_does_not_stand_in_for_a_lost_one(grafts, history, home, rolled_back, lost):
    (home / rolled_back).write_bytes(history.before_notices)
    (home / lost).unlink()
    assert grafts(offline=True) == OWN
    assert grafts() == grafts(offline=True) == SOUND


def test_a_running_process_keeps_its_notices_when_both_copies_are_rolled_back(grafts, history, home):
    running = Home()
    heard = running.notices()
    for name in COPIES:
        (home / name).write_bytes(history.before_notices)
    assert running.notices() == heard and heard.revoked
    assert grafts() == SOUND


def test_copies_that_pin_different_keys_pin_neither(grafts, home):
    stored = json.loads((home / BACKUP).read_bytes())["content"]
    [position] = stored["logs"].values()
    position["log_key"] = SigningKey().id
    (home / BACKUP).write_bytes(add_checksum(json.dumps(stored).encode()))
    with pytest.raises(kvgraft.IntegrityError, match="pinned key.*audit --reset"):
        grafts()


def test_reading_one_namespace_again_does_not_vouch_for_another(grafts, history, home):
    (home / BACKUP).write_bytes(history.before_notices)
    damage_in(home, MAIN, "emptied")
    kvgraft.connect(namespace="other").log.checkpoint()
    assert grafts(offline=True) == OWN and grafts() == SOUND


@pytest.mark.parametrize("name", COPIES)
def test_a_flipped_format_is_damage(grafts, home, name):
    (home / name).write_text((home / name).read_text().replace('"format":1', '"format":3', 1))
    assert grafts(offline=True) == OWN and grafts() == SOUND


@pytest.mark.parametrize("name", COPIES)
def test_a_later_releases_file_is_left_alone(grafts, home, name):
    later = add_checksum(b'{"format":2}')
    (home / name).write_bytes(later)
    with pytest.raises(kvgraft.InvalidInput, match=f"{name} has format 2.*upgrade"):
        grafts()
    assert (home / name).read_bytes() == later


def test_no_flipped_bit_gives_trust_back(grafts, home):
    chance = random.Random(1)
    saved = {home / name: (home / name).read_bytes() for name in (*COPIES, CLOSED)}
    for _ in range(60):
        damage(chance.choice(list(saved)), "flipped", chance)
        assert grafts(offline=True) <= SOUND
        for path, data in saved.items():
            path.write_bytes(data)


def test_another_registrys_log_does_not_stand_in_for_lost_notices(grafts, home, tmp_path):
    damage_in(home, MAIN, "deleted")
    assert grafts(tmp_path / "embedded") == OWN
    assert grafts(offline=True) == OWN and grafts() == SOUND
    assert grafts(tmp_path / "embedded") == SOUND
    for name in COPIES:
        damage_in(home, name, "emptied")
    grafts(tmp_path / "embedded")
    with pytest.raises(kvgraft.IntegrityError, match="rebuilt after damage.*audit --reset"):
        grafts()


def resolve(archive, address):
    with kvgraft.connect(address) as registry:
        return registry.connection.resolver.resolve_for(archive, machine())


def fail_to_write(patch, name):
    write = files.write

    def write_others(path, data, **options):
        if path.name == name:
            raise kvgraft.StorageError("the disk is full")
        write(path, data, **options)

    patch.setattr(files, "write", write_others)


def test_copies_from_before_a_log_was_first_read_do_not_let_it_be_pinned_again(grafts, home, serve):
    restored = (home / MAIN).read_bytes()
    later = serve("--no-auth").address
    kvgraft.connect(later).log.checkpoint()
    for name in COPIES:
        (home / name).write_bytes(restored)
    with pytest.raises(kvgraft.IntegrityError, match="restored.*pinned key.*audit --reset"):
        kvgraft.connect(later).log.checkpoint()
    assert grafts(offline=True) == SOUND
    kvgraft.connect(later).log.reset()
    kvgraft.connect(later).log.checkpoint()
    assert len(Home().logs.positions()) == 2


@pytest.mark.parametrize("failing", [*COPIES, "followed"])
def test_a_first_save_of_a_log_that_is_cut_short_is_no_damage(grafts, tmp_path, monkeypatch, failing):
    with monkeypatch.context() as patch:
        fail_to_write(patch, failing)
        kvgraft.connect(tmp_path / "embedded").log.checkpoint()
    found = kvgraft.connect(tmp_path / "embedded").connection.verifier.log.known()
    assert not found.damage and not found.pin_lost


def test_a_reset_that_is_cut_short_leaves_no_lost_pin(grafts, monkeypatch):
    def refuse(folder):
        raise PermissionError

    with monkeypatch.context() as patch, pytest.raises(kvgraft.StorageError):
        patch.setattr(shutil, "rmtree", refuse)
        kvgraft.connect().log.reset()
    assert grafts() == SOUND


def test_a_log_that_is_first_saved_during_a_load_has_not_lost_its_pin(grafts, tmp_path, monkeypatch):
    watching = Home()
    read = files.read

    def read_and_be_overtaken(path):
        data = read(path)
        if path.name == BACKUP:
            monkeypatch.setattr(files, "read", read)
            kvgraft.connect(tmp_path / "embedded").log.checkpoint()
        return data

    monkeypatch.setattr(files, "read", read_and_be_overtaken)
    assert [each.pin_lost for each in watching.logs.known_of_all().values()] == [False, False]


@pytest.mark.parametrize("lost", [COPIES, [MAIN]])
def test_an_archive_is_in_doubt_until_another_registrys_lost_log_is_read_again(
    grafts, history, home, tmp_path, cli, lost
):
    for name in lost:
        damage_in(home, name, "deleted")
    other = tmp_path / "embedded"
    assert grafts(other) == OWN
    remedy = f"`KVGRAFT_REGISTRY={history.replica.address} kvgraft audit --reset`"
    with pytest.raises(kvgraft.TrustError, match=f"may be revoked.*{remedy}"):
        resolve(history.folder / "sound.kvg", other)
    cli("audit", *(["--reset"] if lost == COPIES else []))
    assert grafts(other) == SOUND


def test_a_reset_ends_the_doubt_about_a_registry_that_is_gone(grafts, history, home, serve, cli):
    gone = serve("--no-auth")
    kvgraft.connect(gone.address).log.checkpoint()
    gone.stop()
    damage_in(home, MAIN, "deleted")
    # The archive "retired" has no proof from a log that this home follows, and "sound" has.
    assert grafts() == SOUND
    unproven = history.folder / "retired.kvg"
    with pytest.raises(kvgraft.TrustError, match=f"may be revoked.*{gone.address}"):
        resolve(unproven, None)
    ran = cli("audit", "--reset", KVGRAFT_REGISTRY=gone.address)
    forgot, failure = ran.err.splitlines()
    assert forgot.startswith(f"Forgot the log key, checkpoint and tag counters seen from {gone.address}.")
    assert ran.code != 0 and failure.startswith("error: ")
    with pytest.raises(kvgraft.TrustError, match="is retired"):
        resolve(unproven, None)


def test_a_log_whose_address_is_lost_is_named_by_its_folder(grafts, history, home, tmp_path):
    [folder] = home.glob("registries/*")
    (folder / "address").write_text("grpc://127.0.0.1:1")
    damage_in(home, MAIN, "deleted")
    with pytest.raises(kvgraft.TrustError, match=f"{folder.name}.*KVGRAFT_REGISTRY=ADDRESS"):
        resolve(history.folder / "sound.kvg", tmp_path / "embedded")


def test_a_log_that_must_be_read_again_is_not_said_to_be_unread(grafts, home):
    damage_in(home, BACKUP, "emptied")
    with pytest.warns(kvgraft.KvgraftWarning) as caught:
        grafts(offline=True)
    said = " ".join(str(warning.message) for warning in caught)
    assert f"{BACKUP} is damaged" in said and "never been read" not in said


def test_a_failed_reading_of_an_announced_notice_leaves_an_unwritable_home_in_doubt(grafts, monkeypatch):
    def fail(*arguments, **options):
        raise kvgraft.Unreachable("it is down")

    log = kvgraft.connect().connection.verifier.log
    monkeypatch.setattr(Home, "write_failure", lambda home: "the disk is full")
    monkeypatch.setattr(log, "sync", fail)
    log.hear_from_watch("default", 99, has_notices=True, heard_at=Moment.now())
    with pytest.raises(kvgraft.Unreachable):
        log.keep_current("default", None)
    assert "cannot record" in log.doubt("default", log.known())


def test_a_reset_keeps_the_notices(grafts):
    kvgraft.connect().log.reset()
    assert grafts(offline=True) == grafts() == SOUND


def test_a_lookup_a_doctor_and_an_audit_all_know(grafts, home, cli):
    damage_in(home, MAIN, "emptied")
    assert matches(kvgraft.connect(), [0] * 8) == []
    damage_in(home, MAIN, "emptied")
    [log] = [check for check in kvgraft.doctor() if check.name == "log"]
    assert log.status == "warning" and f"{MAIN} is damaged" in log.detail
    damage_in(home, MAIN, "deleted")
    audited = cli("audit")
    assert audited.code == 5 and f"{MAIN} is missing" in audited.err and "revoked" in audited.out


def test_doctor_says_what_damage_means_while_the_registry_is_down(grafts, home):
    damage_in(home, MAIN, "cut")
    [log] = [c for c in kvgraft.doctor(f"grpc://127.0.0.1:{servers.free_port()}") if c.name == "log"]
    assert log.status == "failed" and "own deposits" in log.remedy


def test_a_pinned_key_that_is_lost_is_not_replaced_unasked(grafts, home, cli):
    damage_in(home, MAIN, "deleted")
    damage_in(home, BACKUP, "cut")
    with pytest.raises(kvgraft.IntegrityError, match="json is .*audit --reset"):
        grafts()
    assert any("audit --reset" in check.remedy for check in kvgraft.doctor())
    cli("audit", "--reset")
    assert grafts() == SOUND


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
    damage_in(home, "registries/*/tags/*", how)
    with pytest.raises(kvgraft.IntegrityError, match="tags/.*remove it"):
        registry.pull("doc")
    (home / "logins.json").write_text('{"format": 1}')
    damage_in(home, "logins.json", how)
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
