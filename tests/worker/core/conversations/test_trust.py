"""A conversation is its caller's, and is grafted only while all that it rests on is trusted."""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch

import kvgraft
from kvgraft.catalog.conversations import ConversationCalls
from kvgraft.formats.artifact import Artifact
from kvgraft_worker import Worker
from tests.support.artifacts import files_holding, set_policy
from tests.support.conversations import Fleet, growing, length, run_turn
from tests.support.models import STEP, assert_exact, count_tokens, ids, poisoning, tiny, tiny_tokenizer
from tests.support.servers import wait_until

FIRST, SECOND, THIRD = growing(3)

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


def stranger(fleet, model, *trusting):
    """A replica with a key of its own, which some others trust."""
    worker = fleet.replica(model, shares_key=False)
    for other in trusting:
        other.registry.keys.trust(worker.registry.keys.own().key, name="stranger")
    return worker


def test_another_caller_is_told_just_what_it_would_be_if_nothing_were_stored(fleet, model):
    unknowing = fleet.replica(model).prefill(SECOND, caller="nobody yet")
    first = fleet.replica(model)
    run_turn(first, FIRST)
    for worker in (first, fleet.replica(model)):
        told = worker.prefill(SECOND, caller=f"bo at {id(worker)}")
        assert (told.grafted, told.artifact, told.miss_reason) == (0, None, unknowing.miss_reason)
        assert worker.prefill(SECOND).grafted == 0 and worker.find_departure(THIRD) is None
    assert list(fleet.admin.artifacts()) == []


def test_a_registry_that_answers_with_another_callers_conversation_is_not_believed(fleet, model):
    run_turn(fleet.replica(model), FIRST)
    [of_ada] = fleet.conversations()
    sent = fleet.admin.connection.catalog.conversations.get("chat", of_ada.digest)
    honest = ConversationCalls.find
    with mock.patch.object(ConversationCalls, "find", lambda *a: replace(honest(*a), turns=sent)):
        assert fleet.replica(model).prefill(SECOND, caller="bo").grafted == 0
        assert fleet.replica(model).prefill(SECOND, caller="ada").grafted == length(FIRST)


def test_requests_that_name_nobody_are_stored_only_for_one_user(fleet, model, caplog):
    run_turn(fleet.replica(model), FIRST, caller=None)
    assert fleet.stored_bytes() == 0 and "--one-user" in caplog.text
    fleet.admin.namespaces.set_conversations(True, one_user=True)
    run_turn(fleet.replica(model), FIRST, caller=None)
    assert run_turn(fleet.replica(model), SECOND, caller=None).grafted == length(FIRST)


def test_with_it_off_at_either_end_nothing_is_written(fleet, model, caplog):
    def written():
        return fleet.stored_bytes(), [entry.event for entry in fleet.admin.log.entries()]

    Worker.from_transformers(model, registry=fleet.connect(), step=STEP).prefill(FIRST, caller="ada")
    running = fleet.replica(model)
    run_turn(running, FIRST, fresh=True)
    assert written() == (0, ["conversations"])
    fleet.admin.namespaces.set_conversations(False)
    with caplog.at_level(logging.WARNING):
        for worker in (running, fleet.replica(model)):
            run_turn(worker, FIRST)
    assert written() == (0, ["conversations"] * 2) and "kvgraft namespace conversations chat" in caplog.text


def test_no_turn_is_grafted_once_the_key_of_its_artifact_is_revoked(fleet, model):
    replicas = [fleet.replica(model) for _ in range(3)]
    builder = stranger(fleet, model, *replicas)
    document = ids(4 * STEP, 9)
    builder.deposit([document])
    run_turn(replicas[0], [document, *FIRST])
    assert run_turn(replicas[1], [document, *SECOND]).grafted == len(document) + length(FIRST)
    fleet.admin.signers.revoke(builder.registry.keys.own().key)
    for worker in replicas:
        with worker.store_conversations()._sending:
            result = worker.prefill([document, *THIRD], caller="ada")
            worker.store_conversations()._backlog.drop_stale(None)
        assert_exact(result, model, [document, *THIRD], grafted=0)
        assert result.miss_reason.kind == "untrusted"

    run_turn(replicas[0], [document, *THIRD])  # It starts anew, and rests on nothing.
    longer = [document, *THIRD, ids(3)]
    assert_exact(run_turn(fleet.replica(model), longer), model, longer, grafted=length(longer) - 3)


@pytest.mark.parametrize("end", ["revoke", "retire"])
def test_what_was_computed_after_an_ended_keys_turn_is_not_used_from_the_registry_or_memory(
    fleet, model, end
):
    honest = fleet.replica(model)
    forger = stranger(fleet, model, honest)
    with poisoning(step=1, layer=0):
        run_turn(forger, FIRST)
    assert run_turn(honest, SECOND).grafted == length(FIRST)
    getattr(fleet.admin.signers, end)(forger.registry.keys.own().key)
    assert_exact(run_turn(honest, THIRD), model, THIRD, grafted=0)
    longer = [*THIRD, ids(3)]
    assert_exact(run_turn(fleet.replica(model), longer), model, longer, grafted=length(THIRD))


def test_a_turn_by_a_key_that_is_not_trusted_is_not_found(fleet, model):
    run_turn(stranger(fleet, model), FIRST)
    assert_exact(run_turn(fleet.replica(model), SECOND), model, SECOND, grafted=0)


def test_a_turn_never_serves_a_deposit_or_passes_for_one(fleet, model):
    computed = count_tokens(model)
    worker = fleet.replica(model)
    run_turn(worker, FIRST)
    computed.clear()
    worker.deposit(FIRST)
    assert sum(computed) == length(FIRST)
    [conversation] = fleet.conversations()
    [sent] = fleet.admin.connection.catalog.conversations.get("chat", conversation.digest)
    with pytest.raises(kvgraft.InvalidInput, match="format 3"):
        Artifact(sent.manifest, [sent.attestation])
    with pytest.raises(kvgraft.NotFound):
        worker.prefill([ids(3)], context=conversation.digest)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_a_conversation_replays_with_its_artifact_and_after_a_fork(fleet, architecture):
    model = tiny(architecture)
    document = ids(3 * STEP, 9)
    fleet.replica(model).deposit([document])
    for segments in (FIRST, SECOND, THIRD, [*SECOND, ids(30, 5)]):
        run_turn(fleet.replica(model), [document, *segments])
    auditor = Worker.from_transformers(model, registry=fleet.admin, step=STEP)
    verdicts = [auditor.replay(each.digest[:19]) for each in fleet.conversations()]
    assert [each.matches for each in verdicts] == [True, True]
    with pytest.raises(kvgraft.FingerprintMismatch, match="replay it on a machine that matches"):
        Worker.from_transformers(tiny(seed=1), registry=fleet.admin, step=STEP).replay(verdicts[0].digest)


def test_a_conversation_replays_though_its_first_steps_lie_behind_every_window(fleet):
    model = tiny("mistral")
    for segments in ([ids(100), ids(7)], [ids(100), ids(7), ids(90, 1), ids(5, 2)]):
        run_turn(fleet.replica(model), segments)
    [stored] = fleet.conversations()
    assert Worker.from_transformers(model, registry=fleet.admin, step=STEP).replay(stored.digest).matches


def test_a_replay_disputes_a_wrong_turn_and_no_later_one_is_grafted(fleet, model):
    faulty = fleet.replica(model)
    with poisoning(step=1, layer=0):
        run_turn(faulty, FIRST)
    follower = fleet.replica(model)
    run_turn(follower, SECOND)
    [conversation] = fleet.conversations()
    verdict = Worker.from_transformers(model, registry=fleet.admin, step=STEP).replay(conversation.digest)
    assert (verdict.matches, verdict.step) == (False, 1)
    assert_exact(run_turn(follower, THIRD), model, THIRD, grafted=0)
    assert fleet.admin.audit().findings == []


def test_nothing_is_signed_after_a_change_that_only_a_probe_shows(fleet, model):
    worker = fleet.replica(model)
    store = worker.store_conversations()
    honest = torch.nn.functional.silu
    with (
        mock.patch.object(torch.nn.functional, "silu", lambda *a, **k: honest(*a, **k) * 1.001),
        mock.patch.object(type(worker.core.runner.engine), "changed", return_value=False),
    ):
        run_turn(worker, FIRST)
    assert (store.stored, store.dropped, fleet.stored_bytes()) == (0, 1, 0)


def test_a_context_of_another_namespace_leaves_no_conversation_in_this_one(fleet, model):
    worker = fleet.replica(model)
    worker.deposit([ids(3 * STEP)], "private/handbook")
    assert run_turn(worker, FIRST, context="private/handbook").grafted == 3 * STEP
    assert fleet.stored_bytes() == 0


@pytest.mark.parametrize("why", ["replays", "own key", "memory"])
def test_a_worker_that_could_never_use_its_turns_is_refused_at_once(fleet, model, monkeypatch, why):
    registry = fleet.connect()
    if why == "replays":
        set_policy(registry.connection.home.path, "replays = 1")
    elif why == "own key":
        registry.keys.distrust(fleet.key)
    else:
        monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", "0")
    words = {
        "replays": "asks for replays",
        "own key": "not trusted here",
        "memory": "KVGRAFT_MEMORY_CACHE_SIZE",
    }
    with pytest.raises(kvgraft.KvgraftError, match=words[why]):
        Worker.from_transformers(model, registry=registry, step=STEP).store_conversations()


def test_erasing_a_caller_takes_all_its_conversations_from_the_store_and_from_idle_replicas(fleet, model):
    worker = fleet.replica(model, tiny_tokenizer())
    other = fleet.replica(model)
    run_turn(worker, FIRST, caller="bo")
    of_bo = set(fleet.objects())
    messages = [{"role": "system", "content": "Be brief, and kind."}, {"role": "user", "content": "Why?"}]
    fields = [
        {"user": "ada", "prompt_cache_key": "chat 1"},
        {"safety_identifier": "ada"},
        {"cache_salt": "ada"},
    ]
    prompts = [worker.chat(messages, **each) for each in fields]
    for prompt in prompts:
        run_turn(worker, prompt, caller=None)
    run_turn(worker, FIRST)
    run_turn(other, SECOND)
    assert len(fleet.conversations("ada")) == 4

    with pytest.raises(kvgraft.InvalidInput, match="erased by their caller"):
        fleet.admin.erase(fleet.conversations()[0].digest)
    erased = fleet.admin.conversations.erase("ada")
    assert (erased.conversations, erased.turns) == (4, 8)
    assert set(fleet.objects()) == of_bo and len(fleet.conversations()) == 1
    wait_until(lambda: other.core.runner.reader.memory.size == 0, 30)
    assert worker.prefill(prompts[0]).grafted == worker.prefill(THIRD, caller="ada").grafted == 0
    assert worker.prefill(SECOND, caller="bo").grafted == length(FIRST)


def test_a_turn_that_waited_during_an_erasure_is_not_stored(fleet, model):
    worker = fleet.replica(model)
    store = worker.store_conversations()
    with store._sending:
        worker.prefill(FIRST, caller="ada")
        fleet.admin.conversations.erase("ada")
    store.flush()
    assert (store.stored, store.dropped, fleet.objects()) == (0, 1, [])
    assert run_turn(worker, SECOND).grafted == 0 and store.stored == 1


def test_erasing_a_prompt_takes_the_conversations_and_keeps_out_any_that_quotes_it(fleet, model):
    worker = fleet.replica(model, tiny_tokenizer())
    secret = "The combination is 31-41-59, and nobody may know it."
    worker.deposit([secret], "mistake")
    quoting = worker.chat([{"role": "user", "content": f"Is it true? {secret}"}])
    run_turn(worker, quoting)
    objects = len(fleet.objects())
    of_artifact = len(set(fleet.admin.inspect("mistake")[0].chunks))
    assert of_artifact <= fleet.admin.erase("mistake", models=[worker]).chunks <= objects
    assert fleet.conversations() == [] and fleet.objects() == []
    assert run_turn(worker, quoting).grafted == 0 and fleet.conversations() == []
    assert worker.store_conversations().dropped == 1
    run_turn(worker, FIRST)
    assert len(fleet.conversations()) == 1


def test_a_worker_whose_key_has_ended_keeps_its_memory_and_still_follows_an_erasure(tmp_path, serve, model):
    with Fleet(tmp_path, serve("--no-auth").address) as fleet:
        worker = fleet.replica(model)
        store = worker.store_conversations()
        run_turn(worker, FIRST)
        with store._sending:
            worker.prefill(FIRST, caller="bo")
            fleet.admin.signers.retire(fleet.key)
        wait_until(lambda: store._finder.terms is None and not store.waiting, 30)
        with pytest.raises(kvgraft.Denied, match="retired"):
            store.flush()
        assert worker.prefill(SECOND, caller="ada").grafted == length(FIRST)
        fleet.admin.conversations.erase("ada")
        wait_until(lambda: worker.core.runner.reader.memory.size == 0, 30)


def test_turns_are_encrypted_where_the_namespace_is_and_go_with_its_key(tmp_path, model, monkeypatch):
    (tmp_path / "master.key").write_text("ab" * 32)
    monkeypatch.setenv("KVGRAFT_MASTER_KEY", str(tmp_path / "master.key"))
    with Fleet(tmp_path) as fleet:
        run_turn(fleet.replica(model), FIRST)
        assert files_holding(fleet.address / "chunks", b"KVGC")
        fleet.admin.namespaces.encrypt()
        assert run_turn(fleet.replica(model), SECOND).grafted == length(FIRST)
        assert not files_holding(fleet.address / "chunks", b"KVGC")
        fleet.admin.namespaces.encrypt(rotate=True)
        assert_exact(run_turn(fleet.replica(model), THIRD), model, THIRD, grafted=length(SECOND))
        fleet.admin.namespaces.destroy("chat")
        assert (fleet.conversations(), fleet.objects(), fleet.stored_bytes()) == ([], [], 0)
