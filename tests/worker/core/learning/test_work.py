"""From a server's misses to a worker's deposit."""

import logging
import time
from pathlib import Path

import pytest

import kvgraft
from kvgraft.formats import schedule
from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.core.learning import leases
from kvgraft_worker.core.learning.counting import LearningPolicy
from kvgraft_worker.core.learning.learner import Learner
from tests.support.artifacts import key_of, machine, sql, want
from tests.support.models import STEP, assert_exact, ids, tiny


def show(worker, *prompts):
    learner = Learner(worker.registry.connection, LearningPolicy(tokens=STEP), logging.getLogger("test"))
    for number, prompt in enumerate(prompts):
        learner.see(
            worker.fingerprint, worker.core.runner.engine.layout, prompt, HashedCaller.named(f"user {number}")
        )
    learner._waiting.join()
    learner.close()


@pytest.fixture
def learning(registry):
    registry.namespaces.set_learning(True)
    return registry


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_what_requests_share_is_learned_once_and_grafts_exactly(learning, make_worker, architecture):
    model = tiny(architecture)
    server, builder = make_worker(model), make_worker(model)
    prompts = [[ids(21), ids(90, 1), ids(20, seed)] for seed in range(2, 9)]
    show(server, *prompts[:-1])
    assert [(entry.tokens, entry.posts) for entry in learning.wanted.list()] == [(111, 1)]
    artifact = builder.deposit_wanted()
    assert artifact.state.tokens.segments == (21, 90) and builder.deposit_wanted() is None
    assert_exact(server.prefill(prompts[-1]), model, prompts[-1], grafted=111)
    show(server, *prompts)
    assert not learning.wanted.list() and builder.replay(artifact.digest).matches


def test_with_learning_off_no_token_is_sent_and_nothing_is_written(registry, worker, monkeypatch, caplog):
    service, sent = registry.connection.catalog.service, []
    honest, before = service.call, sql(registry, "SELECT changes, log_size FROM catalog")
    monkeypatch.setattr(
        service, "call", lambda request, *a, **k: (sent.append(request), honest(request, *a, **k))[1]
    )
    show(worker, *([ids(90), ids(20, seed)] for seed in range(1, 9)))
    assert [type(request).__name__ for request in sent] == ["GetLearningRequest"]
    assert caplog.text.count("kvgraft namespace learn default") == 1
    assert sql(registry, "SELECT changes, log_size FROM catalog") == before and not sql(
        registry, "SELECT * FROM wanted"
    )


def test_a_prefix_that_keeps_failing_is_set_aside_and_holds_up_no_other(learning, worker):
    want(learning, [[*ids(90), 10**6]], worker.fingerprint)
    want(learning, [ids(40)], worker.fingerprint)
    for attempt in range(3):
        with pytest.warns(kvgraft.KvgraftWarning, match="failed"):
            assert bool(worker.deposit_wanted()) == (attempt == 0)
        sql(learning, "UPDATE wanted SET free_at = 0")
    [entry] = learning.wanted.list()
    assert entry.state == "set aside" and "vocabulary" in entry.failure and worker.deposit_wanted() is None


def test_tokens_that_are_not_those_of_their_key_are_not_deposited(learning, worker):
    want(learning, [ids(40)], worker.fingerprint)
    [(stored,)] = sql(learning, "SELECT prefix FROM wanted")
    sql(
        learning,
        "UPDATE wanted SET prefix = ?",
        stored.replace(*(schedule.pack_tokens(ids(40, n)) for n in (0, 1))),
    )
    with pytest.warns(kvgraft.KvgraftWarning, match="steps that were asked for"):
        assert worker.deposit_wanted() is None
    assert not list(learning.artifacts())


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), kvgraft.Unreachable("down"), kvgraft.Denied("no signer")]
)
def test_a_workers_own_trouble_costs_the_prefix_nothing(learning, worker, monkeypatch, error):
    def fail(prompt, progress):
        raise error

    want(learning, [ids(40)], worker.fingerprint)
    monkeypatch.setattr(worker, "deposit", fail)
    with pytest.raises(type(error)):
        worker.deposit_wanted()
    assert [(entry.state, entry.attempts, entry.failure) for entry in learning.wanted.list()] == [
        ("waiting", 0, None)
    ]


def test_a_long_deposit_keeps_its_lease(learning, worker, monkeypatch):
    honest, ends = worker.deposit, []

    def slow(prompt, progress):
        while len({*ends}) < 3:
            ends.extend(sql(learning, "SELECT free_at FROM wanted"))
            assert len(ends) < 1000
            time.sleep(0.01)
        return honest(prompt)

    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(worker, "deposit", slow)
    want(learning, [ids(40)], worker.fingerprint)
    assert worker.deposit_wanted().attestations[0].signer == key_of(learning).id


def test_a_prefix_that_is_dropped_while_it_is_computed_is_not_stored(learning, worker, monkeypatch):
    honest = worker.deposit
    monkeypatch.setattr(worker, "deposit", lambda *a, **k: (learning.wanted.clear(), honest(*a, **k))[1])
    want(learning, [ids(40)], worker.fingerprint)
    assert worker.deposit_wanted() is None and not list(learning.artifacts())


def test_a_prefix_that_turns_out_to_be_erased_leaves_the_queue(learning, worker, monkeypatch):
    def refuse(prompt, progress):
        raise kvgraft.Erased("this prompt was erased")

    want(learning, [ids(40)], worker.fingerprint)
    monkeypatch.setattr(worker, "deposit", refuse)
    assert worker.deposit_wanted() is None and not learning.wanted.list()


def test_the_commands(cli, model_folder, registry):
    model = ["--model", model_folder, "--step", STEP]
    assert "learning is off" in cli("wanted").out
    cli("namespace", "learn", "default", "--keep", "0s").refused(2, "above zero")
    assert "unused for 30 days" in cli("namespace", "learn", "default", "--keep", "30d").out
    Path("doc.txt").write_text("Rules.")
    cli("deposit", "doc.txt", "-t", "doc", *model)
    want(registry, [ids(40)], registry.inspect("doc")[0].fingerprint)
    foreign = want(registry, [ids(8)], machine())
    assert [(row["tokens"], row["state"]) for row in cli("wanted", "--json").json] == [
        (40, "waiting"),
        (8, "waiting"),
    ]
    worked = cli("work", "--once", "--json", *model)
    assert worked.json["tokens"] == 40 and "engine is test there and transformers here" in worked.err
    assert foreign[:19] in cli("wanted").out
    assert cli("wanted", "--drop", foreign[:19], "--json").json == {"dropped": [foreign]}
    cli("wanted", "--drop", foreign[:19]).refused(3, "no wanted prefix")
