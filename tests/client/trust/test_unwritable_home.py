"""What a home could not record must not come back to life while the registry is down."""

import shutil
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

import kvgraft
from kvgraft.connection.tags import Tags
from kvgraft.formats.attestation import Dispute
from kvgraft.formats.keys import SigningKey
from kvgraft.formats.reference import Reference
from tests.support.artifacts import attest, key_of, put
from tests.support.homes import Disk

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


@pytest.fixture
def disk(tmp_path):
    with closing(Disk(tmp_path / "disk")) as mounted:
        yield mounted


@pytest.fixture(params=["read_only", "full"])
def trouble(request, disk):
    return getattr(disk, request.param)


@pytest.fixture
def reader(team, disk):
    """A home on that disk, with a colleague's artifact and its own, each cached and in an archive."""
    connect = partial(team.connect, home=disk.path / "home")
    colleague = SigningKey()
    with connect() as registry:
        registry.keys.trust(colleague.id.pem())
        registry.keys.trust(key_of(team.admin).id.pem())
        made = {"theirs": put(team.admin, range(8), key=colleague)}
        made["own"] = put(team.admin, range(20, 28), key=key_of(registry))
        for name, each in made.items():
            registry.pull(each.digest, f"{name}.kvg")

    def usable():
        """What a new process would take, from its cache and from archives."""
        found = set()
        with connect() as registry:
            for name, each in made.items():
                for label, target in ((name, each.digest), (f"{name}.kvg", f"{name}.kvg")):
                    try:
                        registry.connection.resolver.resolve_for(target, each.fingerprint)
                    except (kvgraft.TrustError, kvgraft.Unreachable, kvgraft.NotFound):
                        continue
                    found.add(label)
        return found

    return SimpleNamespace(connect=connect, usable=usable, colleague=colleague, **made)


OWN = {"own", "own.kvg"}
ALL = OWN | {"theirs", "theirs.kvg"}


def withdraw(team, reader, how):
    if how == "revoked":
        team.admin.signers.revoke(reader.colleague.id)
    else:
        dispute = Dispute(step=0, key=reader.theirs.steps[0].key, tensor="x")
        attest(team.admin, reader.theirs, key_of(team.admin), dispute)


@pytest.mark.parametrize("how", ["revoked", "disputed"])
def test_a_notice_that_could_not_be_recorded_holds_offline_and_once_the_home_is_writable(
    team, reader, trouble, how
):
    withdraw(team, reader, how)
    with trouble():
        assert reader.usable() == OWN
        with team.cable.cut():
            assert reader.usable() == OWN
    with team.cable.cut():
        assert reader.usable() == OWN


def test_a_home_that_cannot_record_grafts_no_other_keys_state_offline(team, reader, trouble, tmp_path):
    with trouble():
        assert reader.usable() == ALL
        with team.cable.cut(), reader.connect() as registry:
            assert reader.usable() == OWN
            with pytest.raises(kvgraft.TrustError, match="this home cannot record notices"):
                registry.verify("theirs.kvg")
            with pytest.raises(kvgraft.Unreachable, match="this home cannot record notices"):
                registry.pull(reader.theirs.digest, "export.kvg")
            assert not (tmp_path / "export.kvg").exists()
    with team.cable.cut():
        assert reader.usable() == ALL


def test_it_holds_on_a_read_only_home_when_the_temporary_files_are_gone(team, reader, disk, tmp_path):
    withdraw(team, reader, "revoked")
    with disk.read_only():
        assert reader.usable() == OWN
        [spare] = tmp_path.glob("kvgraft-*")
        shutil.rmtree(spare)
        with team.cable.cut():
            assert reader.usable() == OWN


def test_one_reading_with_a_writable_home_ends_the_doubt(team, reader, trouble, disk, tmp_path):
    team.admin.signers.revoke(SigningKey().id)
    with trouble():
        assert reader.usable() == ALL
    assert reader.usable() == ALL
    with team.cable.cut():
        assert reader.usable() == ALL
    assert not [*tmp_path.glob("kvgraft-*"), *disk.path.glob("home/reminder.*")]


def test_an_archive_is_not_taken_through_another_registry_either(team, reader, trouble, disk, tmp_path):
    withdraw(team, reader, "revoked")

    def verify_elsewhere():
        with kvgraft.connect(tmp_path / "embedded", home=disk.path / "home") as elsewhere:
            assert elsewhere.verify("own.kvg")
            with pytest.raises(kvgraft.TrustError, match="revoked"):
                elsewhere.verify("theirs.kvg")

    with trouble():
        assert reader.usable() == OWN
        verify_elsewhere()
    verify_elsewhere()


def test_an_erased_prompt_is_not_used_and_goes_as_soon_as_it_can(team, reader, trouble, disk):
    team.admin.erase(reader.own.digest)
    with trouble():
        assert "own" not in reader.usable()
        with team.cable.cut():
            assert "own" not in reader.usable()
    with team.cable.cut():
        assert "own" not in reader.usable()
    cached = {path.name for path in disk.path.glob("home/cache/v1/*/*")}
    assert not cached & {reader.own.digest.hex, *(chunk.digest.hex for chunk in reader.own.content)}


def test_a_tags_counter_that_could_not_be_saved_still_shows_a_rollback(team, reader, trouble, monkeypatch):
    put(team.admin, range(2, 10), "doc")
    older = team.admin.connection.verifier.tags.entries(Reference.parse("doc", team.namespace))
    put(team.admin, range(3, 11), "doc")
    with trouble(), reader.connect() as registry:
        assert registry.verify("doc")
    monkeypatch.setattr(Tags, "entries", lambda *_: older)
    with reader.connect() as registry, pytest.raises(kvgraft.IntegrityError, match="was rolled back"):
        registry.verify("doc")
