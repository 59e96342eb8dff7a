"""A home of an earlier release is imported once, with all its notices, and is then closed to that release."""

import json
import random
import shutil
import tarfile
from contextlib import closing

import pytest

import kvgraft
from kvgraft.base import canonical, files
from kvgraft.config.home import Home
from kvgraft.config.log_state import add_checksum
from kvgraft.formats.keys import SigningKey
from kvgraft.trust.notices import Notices
from tests.support.damage import DAMAGE, damage, damage_in
from tests.support.homes import Disk, make_older
from tests.support.released import Release
from tests.support.servers import ROOT

NOTICES = "notices.json"
CHECKSUMMED = "seal.json"
POSITION = "registries/*/log.json"
MARK = "registries/*/sealed"
FILES = (NOTICES, CHECKSUMMED, POSITION)

OWN = {"own"}
SOUND = {"sound", "own"}

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


@pytest.fixture
def grafts(grafts, home):
    make_older(home)
    return grafts


def save(home=None):
    """Have a new process record a notice that is in no log, which is a reason to import. Returns its key."""
    key = SigningKey().id
    Home(home).record_notices(revoked=[key])
    return key


def is_imported(home):
    left = [path for pattern in (CHECKSUMMED, POSITION, MARK) for path in home.glob(pattern)]
    return not left and json.loads((home / NOTICES).read_bytes())["format"] == 2


@pytest.mark.parametrize("fixture", sorted(ROOT.glob("tests/compat/fixtures/*")), ids=lambda path: path.name)
def test_each_fixture_keeps_its_notices_pins_and_checkpoints(fixture, tmp_path, home):
    with tarfile.open(fixture / "home.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    notices = Home().notices()
    positions = Home().logs.positions()
    assert notices.retired and len(positions) == 2
    if (home / "log_memory.json").exists():
        return
    assert notices == canonical.decode((home / NOTICES).read_bytes(), Notices, NOTICES)
    for path in home.glob(POSITION):
        assert positions[path.parent.name].checkpoint == json.loads(path.read_bytes())["checkpoint"]

    key = save()
    assert is_imported(home)
    assert Home().notices() == notices.merged(Notices(revoked=frozenset([key])))
    assert Home().logs.positions() == positions
    assert not any(Home().logs.known(name).damage for name in positions)


def test_it_works_offline_before_and_after_the_import(grafts, home):
    assert grafts(offline=True) == SOUND and not is_imported(home)
    save()
    assert grafts(offline=True) == SOUND and is_imported(home)


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("pattern", FILES)
def test_with_a_damaged_file_every_notice_is_imported_and_the_log_is_read_again(grafts, home, pattern, how):
    unlogged = SigningKey().id
    content = json.loads((home / CHECKSUMMED).read_bytes())["content"]
    content["notices"]["revoked"].append(unlogged)
    (home / NOTICES).write_bytes(canonical.encode(content["notices"]))
    (home / CHECKSUMMED).write_bytes(add_checksum(canonical.encode(content)))
    before = Home().notices()

    damage_in(home, pattern, how)
    # A bit may flip in log.json's own copy of the cursors, which nothing relies on.
    allowed = [OWN, SOUND] if (pattern, how) == (POSITION, "flipped") else [OWN]
    assert grafts(offline=True) in allowed
    save()
    assert is_imported(home) and Home().notices().covers(before) and unlogged in before.revoked
    assert grafts(offline=True) in allowed
    assert grafts() == grafts(offline=True) == SOUND


@pytest.mark.parametrize("how", ["deleted", "emptied"])
@pytest.mark.parametrize("spared", [CHECKSUMMED, POSITION])
def test_two_damaged_files_are_rebuilt_too(grafts, home, spared, how):
    for pattern in {*FILES} - {spared}:
        damage_in(home, pattern, how)
    assert grafts(offline=True) == OWN
    assert grafts() == grafts(offline=True) == SOUND and is_imported(home)


def test_a_home_with_no_checksums_works_offline_and_its_lost_notices_are_read_again(grafts, home):
    for pattern in (CHECKSUMMED, MARK):
        damage_in(home, pattern, "deleted")
    assert grafts(offline=True) == SOUND
    damage_in(home, NOTICES, "deleted")
    assert grafts() == grafts(offline=True) == SOUND and is_imported(home)


def test_a_log_that_was_still_to_be_read_again_stays_so(grafts, home):
    content = json.loads((home / CHECKSUMMED).read_bytes())["content"]
    content["logs"] = dict.fromkeys(content["logs"])
    (home / CHECKSUMMED).write_bytes(add_checksum(canonical.encode(content)))
    save()
    assert grafts(offline=True) == OWN and grafts() == SOUND


def test_neither_another_namespace_nor_another_registry_vouches_for_lost_notices(grafts, home, tmp_path):
    for pattern in (NOTICES, CHECKSUMMED):
        damage_in(home, pattern, "emptied")
    grafts(tmp_path / "embedded")
    assert is_imported(home) and grafts(offline=True) == OWN
    kvgraft.connect(namespace="other").log.checkpoint()
    assert grafts(offline=True) == OWN and grafts() == SOUND


@pytest.mark.parametrize("pattern", FILES)
def test_a_flipped_format_is_damage(grafts, home, pattern):
    [path] = home.glob(pattern)
    path.write_text(path.read_text().replace('"format":1', '"format":3', 1))
    assert grafts(offline=True) == OWN and grafts() == SOUND


def test_notices_that_are_valid_but_older_are_damage(grafts, home):
    (home / NOTICES).write_text('{"format": 1, "revoked": [], "retired": [], "disputes": []}')
    assert grafts(offline=True) == OWN
    with pytest.warns(kvgraft.KvgraftWarning, match="notices.json has lost notices"):
        assert grafts() == SOUND


def test_no_flipped_bit_gives_trust_back(grafts, home):
    chance = random.Random(1)
    saved = {path: path.read_bytes() for pattern in FILES for path in home.glob(pattern)}
    for _ in range(60):
        damage(chance.choice(list(saved)), "flipped", chance)
        assert grafts(offline=True) <= SOUND
        for path, data in saved.items():
            path.write_bytes(data)


def test_a_pinned_key_that_was_lost_is_not_replaced_by_the_import(grafts, home, cli):
    damage_in(home, CHECKSUMMED, "deleted")
    damage_in(home, POSITION, "cut")
    for _ in ("before the import", "after it"):
        with pytest.raises(kvgraft.IntegrityError, match="pinned key.*audit --reset"):
            grafts()
        save()
    cli("audit", "--reset")
    assert grafts() == SOUND


@pytest.mark.parametrize("trouble", ["read_only", "full"])
def test_a_home_that_cannot_be_written_keeps_its_notices_and_is_imported_later(
    grafts, home, tmp_path, monkeypatch, trouble
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = Home().notices()
    with closing(Disk(tmp_path / "disk")) as disk:
        moved = shutil.copytree(home, disk.path / "home", ignore=shutil.ignore_patterns("cache"))
        with getattr(disk, trouble)():
            save(moved)
            assert Home(moved).notices() == before and not is_imported(moved)
            assert grafts(home=moved) == SOUND
            assert grafts(home=moved, offline=True) == OWN
        save(moved)
        assert is_imported(moved) and Home(moved).notices().covers(before)
        assert grafts(home=moved, offline=True) == SOUND


@pytest.mark.parametrize("failing", ["log_memory.json", "log_memory.backup.json", "followed", NOTICES])
def test_an_import_that_stops_halfway_loses_nothing_nor_what_the_older_release_hears_next(
    grafts, home, monkeypatch, failing
):
    write = files.write

    def write_until(path, data, **options):
        if path.name == failing:
            raise kvgraft.StorageError("the disk is full")
        write(path, data, **options)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write", write_until)
        save()
    assert not is_imported(home) and grafts(offline=True) == SOUND

    later = SigningKey().id
    notices = json.loads((home / NOTICES).read_bytes())
    notices["revoked"].append(later)
    (home / NOTICES).write_text(json.dumps(notices))
    save()
    assert is_imported(home) and later in Home().notices().revoked
    assert grafts(offline=True) == SOUND


READ_NOTICES = """
import json
from kvgraft.config.home import Home
try:
    print(json.dumps(sorted(Home().notices().revoked)))
except kvgraft.InvalidInput as error:
    print(json.dumps(str(error)))
"""


def test_the_released_version_reads_the_home_until_the_import_and_then_asks_for_an_upgrade(grafts, tmp_path):
    (tmp_path / "released").mkdir()
    release = Release(tmp_path / "released")
    assert release.run(READ_NOTICES) == sorted(Home().notices().revoked)
    save()
    assert "notices.json has format 2, and this kvgraft reads 1: upgrade kvgraft" in release.run(READ_NOTICES)
