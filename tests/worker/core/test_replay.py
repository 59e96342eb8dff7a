"""Replay finds wrong state that a trusted key has signed."""

import time

import pytest

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.keys import SigningKey
from kvgraft_registry.handlers import routes
from tests.support.artifacts import attest, key_of, set_policy
from tests.support.models import assert_exact, count_tokens, ids, poisoning, tiny

DOCUMENT, QUESTION = ids(100), ids(7, seed=1)
PROMPT = [DOCUMENT, QUESTION]


@pytest.fixture
def join(registry, make_worker, tmp_path):
    """A worker with a key of its own. Everyone trusts everyone."""
    team = [registry]

    def join(model):
        new = kvgraft.connect(registry.address, home=tmp_path / f"member{len(team)}")
        for other in team:
            other.keys.trust(new.keys.own().pem)
            new.keys.trust(other.keys.own().pem)
        team.append(new)
        return make_worker(model, registry=new)

    return join


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "qwen3-next"])
def test_a_replay_grafts_nothing_and_satisfies_a_policy(architecture, make_worker, join, home):
    model = tiny(architecture)
    worker, checker = make_worker(model), join(model)
    worker.deposit([DOCUMENT], "doc")
    set_policy(home, "replays = 1")
    assert worker.replay("doc").own_deposit
    with pytest.warns(kvgraft.KvgraftWarning, match="replays"):
        assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=0)
    lengths = count_tokens(model)
    assert checker.replay("doc").matches and sum(lengths) == 100
    assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=100)
    lengths.clear()
    checker.deposit(PROMPT)
    assert sum(lengths) == 7  # What a key has replayed, it may extend.


def test_wrong_state_is_named_and_then_refused_everywhere(model, worker, join, registry):
    liar, reader = join(model), join(model)
    with poisoning(step=3, layer=1):
        liar.deposit([DOCUMENT], "doc")
    longer = liar.deposit(PROMPT)
    assert reader.prefill(PROMPT).grafted == 100
    result = worker.replay("doc")
    assert (result.matches, result.step, result.tensor) == (False, 3, "layers.1.values")
    for target in ("doc", longer.digest):
        with pytest.raises(kvgraft.TrustError, match="disputed.*step 3"):
            reader.prefill([QUESTION], context=target)
    with pytest.warns(kvgraft.KvgraftWarning, match="disputed"):
        assert_exact(reader.prefill(PROMPT), model, PROMPT, grafted=0)
    assert [finding.kind for finding in registry.audit().findings] == ["disputed"] * 2


def test_an_honest_key_never_extends_poisoned_state(model, worker, join, registry):
    liar, checker = join(model), join(model)
    with poisoning(step=2, layer=0):
        poisoned = liar.deposit([DOCUMENT])
    with pytest.warns(kvgraft.KvgraftWarning, match="other bytes for"):
        extended = worker.deposit(PROMPT)
    [finding] = registry.audit().findings
    assert (finding.kind, finding.problem) == (
        "divergence",
        f"from step 2 it has other bytes than {poisoned.digest}",
    )
    assert checker.replay(extended.digest).matches and not checker.replay(poisoned.digest).matches
    assert_exact(checker.prefill(PROMPT), model, PROMPT, grafted=100)


def test_a_wrong_logits_hash_is_disputed_unless_a_stranger_added_it(
    make_worker, model, worker, join, registry, monkeypatch
):
    honest = worker.deposit([DOCUMENT])
    attest(registry, honest, SigningKey(), Deposit(logits=Digest.of(b"wrong")))
    checker = join(model)
    assert checker.replay(honest.digest).matches
    with monkeypatch.context() as patch:
        patch.setattr(
            "kvgraft_worker.core.deposit.Deposit", lambda **facts: Deposit(logits=Digest.of(b"wrong"))
        )
        false = worker.deposit(PROMPT)
    outsider = make_worker(model, registry=kvgraft.connect(registry.address, home="outsider"))
    assert outsider.replay(false.digest).matches
    assert checker.replay(false.digest).tensor == "the logits"
    assert_exact(checker.prefill(PROMPT), model, PROMPT, grafted=100)


def test_another_machine_cannot_replay_and_disputes_nothing(worker, join, registry):
    worker.deposit([DOCUMENT], "doc")
    with pytest.raises(kvgraft.FingerprintMismatch, match="weights"):
        join(tiny(seed=1)).replay("doc")
    assert len(registry.inspect("doc")[0].attestations) == 1


def test_a_running_worker_hears_of_a_revocation_within_a_minute(
    cli, serve, model, make_worker, monkeypatch, tmp_path
):
    address = serve("--no-auth").address
    theirs, ours = (kvgraft.connect(address, home=tmp_path / name) for name in ("theirs", "ours"))
    ours.keys.trust(theirs.keys.own().pem)
    make_worker(model, registry=theirs).deposit([DOCUMENT])
    worker = make_worker(model, registry=ours)
    assert worker.prefill(PROMPT).grafted == 100
    assert cli("key", "revoke", key_of(theirs).id, KVGRAFT_REGISTRY=address).code == 0
    honest = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: honest() + 59)
    with pytest.warns(kvgraft.KvgraftWarning, match="revoked"):
        assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=0)


def test_a_machine_whose_attested_canary_differs_does_not_dispute(model, worker, join, registry):
    other = join(model)
    other.core.runner.attested_canary, worker.core.runner.attested_canary = (
        Digest.of(b"one"),
        Digest.of(b"two"),
    )
    with poisoning(step=3, layer=1):
        other.deposit([DOCUMENT], "doc")
    with pytest.raises(kvgraft.FingerprintMismatch, match="canary"):
        worker.replay("doc")
    assert registry.verify("doc")
    worker.core.runner.attested_canary = other.core.runner.attested_canary
    assert not worker.replay("doc").matches


def test_a_machine_remembers_its_own_dispute(model, worker, join, monkeypatch):
    liar = join(model)
    with poisoning(step=3, layer=1):
        liar.deposit([DOCUMENT], "doc")
    monkeypatch.setitem(routes.HANDLERS, "Attest", lambda call, request: None)
    assert not worker.replay("doc").matches
    with pytest.raises(kvgraft.TrustError, match="disputed"):
        worker.prefill([QUESTION], context="doc")
