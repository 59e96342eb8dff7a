"""What the commands say of served state, and on what its trust rests."""

import pytest

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.formats.attestation import Served
from kvgraft.formats.keys import SigningKey
from tests.support.artifacts import chunk_file, flip_bit, put
from tests.support.turns import MadeTurns

H100 = Digest.of(b"a machine")


@pytest.fixture
def turns(registry):
    registry.namespaces.set_conversations(True)
    return MadeTurns(registry)


def test_each_command_says_which_kind_a_conversation_is(cli, registry, turns):
    exact, served = turns.store("ada"), turns.store("bo", served=Served(H100, "NVIDIA H100"))
    listed = {row["digest"]: row["state"] for row in cli("ls", "--conversations", "--json").json}
    assert listed == {exact.digest: "exact", served.digest: "served"}
    for command in ("inspect", "verify"):
        assert cli(command, exact.digest, "--json").json["state"] == "exact"
        said = cli(command, served.digest[:19]).out
        assert "served" in said and "NVIDIA H100" in said and "exact" not in said
    cli("replay", served.digest, "--model", "no such model").refused(2, "cannot be replayed")
    cli("pull", served.digest).refused(3, served.digest[:19])

    flip_bit(chunk_file(registry, next(served.manifest.packs())))
    assert cli("verify", served.digest).code == 5


def test_it_is_trusted_only_while_all_that_its_server_had_grafted_is(registry, turns):
    colleague, rules = SigningKey().id, put(registry, range(8), "rules").digest
    first = turns.store("ada", served=Served(H100, grafted_keys=(colleague,), grafted_artifacts=(rules,)))
    last = turns.store("ada", first, served=Served(H100))
    with pytest.raises(kvgraft.TrustError, match="follows state by key"):
        registry.conversations.describe(last.digest, verify=True)
    registry.keys.trust(colleague, name="colleague")
    assert registry.conversations.describe(last.digest, verify=True).refusal is None
    registry.remove(rules)
    assert rules[:19] in registry.conversations.describe(last.digest).refusal
