import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import kvgraft
from kvgraft.config.home import Home
from kvgraft.formats.keys import KeyId, SigningKey


def test_the_first_use_makes_one_private_key_and_trusts_it():
    with ThreadPoolExecutor(8) as pool:
        [key] = set(pool.map(lambda _: Home().signing_key().id, range(8)))
    home = Home()
    assert home.policy().depositors("any") == {key}
    assert (stat.S_IMODE(home.key_path.stat().st_mode), stat.S_IMODE(home.path.stat().st_mode)) == (
        0o600,
        0o700,
    )


def test_a_rotated_key_is_kept_and_stays_trusted():
    home = Home()
    old, new = home.signing_key(), home.new_key()
    assert home.signing_key().id == new.id and home.policy().depositors("any") == {old.id, new.id}
    assert old.pem() in [path.read_bytes() for path in home.key_path.parent.iterdir()]


def test_editing_the_trust_list_keeps_the_users_comments():
    home, one, two = Home(), SigningKey().id, SigningKey().id
    home.trust(one, "first.key", ["docs"])
    home.policy_path.write_text("\ufeff# checked by phone\r\n" + home.policy_path.read_text())
    home.trust(two)
    home.trust(one, "renamed")
    assert "# checked by phone" in home.policy_path.read_text()
    assert (home.policy().depositors("docs"), home.policy().depositors("other")) == ({one, two}, {two})
    with pytest.raises(kvgraft.InvalidInput, match="named renamed"):
        home.trust(two, "renamed")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[keys", "TOML"),
        ("keyz = 1", "keyz"),
        ("format = 2", "upgrade"),
        ("replays = -1", "replays"),
        ('max_checkpoint_age = "7"', "30d"),
        ('[namespaces."*"]\nreplays = 1', "namespace"),
    ],
)
def test_a_broken_trust_list_is_named(text, words):
    home = Home()
    home.policy_path.write_text(text)
    with pytest.raises(kvgraft.InvalidInput, match=f"trust.toml.*{words}"):
        home.policy()


def test_a_public_key_survives_mail_and_a_private_one_is_refused():
    key = SigningKey()
    assert KeyId.from_pem("Here:\r\n  " + key.id.pem().replace("\n", " \r\n  ") + "Bye") == key.id
    with pytest.raises(kvgraft.InvalidInput, match="private key"):
        KeyId.from_pem(key.pem().decode())


def test_a_key_can_come_from_a_mounted_secret(tmp_path, monkeypatch):
    key, secret = SigningKey(), tmp_path / "secret.pem"
    secret.write_bytes(key.pem().replace(b"\n", b"\r\n"))
    Home().policy_path.write_text("replays = 0")
    monkeypatch.setenv("KVGRAFT_SIGNING_KEY", str(secret))
    home = Home()
    assert {home.signing_key().id} == home.policy().depositors("any") == {key.id} and not list(
        home.path.rglob("*.pem")
    )
    monkeypatch.setenv("KVGRAFT_SIGNING_KEY", key.pem().decode())
    with pytest.raises(kvgraft.InvalidInput, match="path of a PEM file") as caught:
        Home().signing_key()
    assert "BEGIN" not in str(caught.value)


def test_an_edit_never_changes_what_else_the_policy_says():
    home = Home()
    home.policy_path.write_text(f'keys.me.key = "{SigningKey().id}"\nreplays = 1\n')
    with suppress(kvgraft.InvalidInput):
        home.trust(SigningKey().id, "bob")
    assert home.policy().replays == 1
