"""A conversation goes on at any replica with the logits of a fresh run, and stores each step once."""

import pytest

from kvgraft.base import limits
from kvgraft.formats import turn
from kvgraft.transfer import packs
from kvgraft_worker import Worker
from tests.support import portable
from tests.support.artifacts import flip_bit, sql
from tests.support.conversations import growing, length, run_turn
from tests.support.models import STEP, TEMPLATE, assert_exact, count_tokens, ids, tiny, tiny_tokenizer
from tests.support.servers import wait_until

THINKING = TEMPLATE.replace("<|start|>assistant\n{% endif %}", "<|start|>assistant\n<think>{% endif %}")
# As Qwen3's does, it shows reasoning only in the replies that follow the last question.
FORGETTING = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{% endif %}{{ m.content }}",
)


def state_bytes(worker, segments):
    """What a graft of a whole prompt reads."""
    tokens = length(segments)
    return sum(part.size(min(tokens, part.window or tokens)) for part in worker.core.runner.engine.layout)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2", "mistral", "qwen3-next"])
def test_a_conversation_that_moves_at_every_turn_is_exact_and_computes_only_what_is_new(fleet, architecture):
    model = tiny(architecture)
    replicas = [fleet.replica(model), fleet.replica(model)]
    before = []
    for number, segments in enumerate(growing(6)):
        if number == 3:
            replicas[1] = fleet.replica(model)
        result = run_turn(replicas[number % 2], segments)
        assert_exact(result, model, segments, grafted=length(before))
        assert result.miss_reason is None or not before
        before = segments
    [conversation] = fleet.conversations()
    assert (conversation.turns, conversation.tokens) == (6, length(before))


def test_storing_computes_nothing_twice(fleet, model):
    computed = count_tokens(model)
    worker = fleet.replica(model)
    computed.clear()
    for segments in growing(3):
        run_turn(worker, segments)
    assert sum(computed) == length(segments) and worker.store_conversations().stored == 3


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_portable_replicas_may_differ_in_threads_and_instructions(fleet, architecture, monkeypatch):
    before = []
    for segments, threads, instructions in zip(growing(3), (1, 2, 1), ("", "plain", ""), strict=True):
        monkeypatch.setenv("KVGRAFT_INSTRUCTIONS", instructions)
        with portable.threads(threads):
            worker = fleet.replica(tiny(architecture), portable=True)
            result = run_turn(worker, segments)
            assert result.logits_sha256 == worker.prefill(segments, fresh=True).logits_sha256
        assert result.grafted == length(before)
        before = segments


@pytest.mark.parametrize("kind", ["chat", "a template that rewrites its end", "raw text", "gemma3", "lfm2"])
def test_fifty_turns_store_little_more_than_the_last_one_needs(fleet, kind):
    model = tiny(kind if kind in ("gemma3", "lfm2") else "llama", max_position_embeddings=4096)
    tokenizer = tiny_tokenizer(THINKING if "rewrites" in kind else TEMPLATE)
    replicas = [fleet.replica(model, tokenizer), fleet.replica(model, tokenizer)]
    messages = []
    for number in range(50):
        messages.append({"role": "user", "content": f"Question {number}?"})
        segments = [ids(2000)[: 21 * (number + 1)]] if kind == "raw text" else replicas[0].chat(messages)
        result = run_turn(replicas[number % 2], segments)
        assert result.computed < 5 * STEP
        messages.append({"role": "assistant", "content": f"Reply {number}."})
    assert_exact(result, model, segments, grafted=result.grafted)
    assert fleet.stored_bytes() <= 1.1 * state_bytes(replicas[0], segments)
    fleet.conversations()
    assert sum(path.stat().st_size for path in fleet.objects()) == fleet.stored_bytes()


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_a_conversation_forks_and_both_branches_go_on(fleet, architecture):
    model = tiny(architecture)
    first, second = fleet.replica(model), fleet.replica(model)
    *earlier, trunk = growing(3)
    for segments in (*earlier, trunk):
        run_turn(first, segments)
    again = run_turn(second, trunk)  # As when a reply is regenerated.
    assert_exact(again, model, trunk, grafted=second.core.runner.plan(trunk)[-1].start)
    assert len(fleet.conversations()) == 1 and second.store_conversations().stored == 0

    branches = [[*trunk, ids(20, seed), ids(5, seed)] for seed in (7, 8)]
    for branch, worker in zip(branches, (first, second), strict=True):
        assert_exact(run_turn(worker, branch), model, branch, grafted=length(trunk))
    assert [each.turns for each in fleet.conversations()] == [4, 4]
    for branch in branches:
        longer = [*branch, ids(9, 3), ids(4, 4)]
        assert_exact(run_turn(fleet.replica(model), longer), model, longer, grafted=length(branch))


def test_a_fork_behind_the_restore_points_is_computed_once_and_then_follows_too(fleet):
    model = tiny("lfm2")
    prompts = list(growing(4))
    for segments in prompts:
        run_turn(fleet.replica(model), segments)
    edited = [*prompts[1], ids(20, 7), ids(5, 8)]
    assert_exact(run_turn(fleet.replica(model), edited), model, edited, grafted=0)
    longer = [*edited, ids(9, 3), ids(4, 4)]
    assert_exact(run_turn(fleet.replica(model), longer), model, longer, grafted=length(edited))


def test_a_callers_next_chat_shares_the_system_prompt_and_does_not_keep_the_first_question(fleet, model):
    def ask(question):
        worker = fleet.replica(model, tiny_tokenizer())
        rules = {"role": "system", "content": "Be brief, and kind. " * 3}
        prompt = worker.chat([rules, {"role": "user", "content": question}])
        return run_turn(worker, prompt), prompt

    ask("What is my diagnosis?")
    [first] = fleet.conversations()
    sql(fleet.admin, "UPDATE turns SET stored_at = stored_at - 3000")
    result, prompt = ask("Who wrote Hamlet?")
    assert_exact(result, model, prompt, grafted=len(prompt.segments[0]))
    assert len(fleet.conversations()) == 2
    sql(fleet.admin, "UPDATE turns SET stored_at = stored_at - 1000")
    assert len(fleet.conversations()) == 1 and not fleet.admin.conversations.has_turn(first.digest)
    assert ask("Who wrote Faust?")[0].grafted == len(prompt.segments[0])


def test_prompts_that_only_open_as_an_old_turn_does_do_not_keep_it_from_expiring(fleet, model):
    def age(seconds):
        sql(fleet.admin, f"UPDATE turns SET stored_at = stored_at - {seconds}")

    worker = fleet.replica(model)
    first, second, third, fourth = ([ids(2 * STEP), ids(5, seed)] for seed in (1, 2, 3, 4))
    run_turn(worker, first)
    [oldest] = fleet.conversations()
    age(3000)
    assert run_turn(fleet.replica(model), second).grafted == 2 * STEP
    age(3000)
    assert run_turn(fleet.replica(model), [*second, ids(3)]).grafted == length(second)
    age(3000)
    run_turn(worker, third)
    age(3000)
    assert [each.turns for each in fleet.conversations()] == [1]
    assert not fleet.admin.conversations.has_turn(oldest.digest)
    assert_exact(run_turn(fleet.replica(model), fourth), model, fourth, grafted=2 * STEP)


@pytest.mark.parametrize("architecture", ["gemma3", "lfm2"])
def test_the_last_question_is_still_grafted_when_a_template_rewrites_a_loop_of_tools(fleet, architecture):
    model = tiny(architecture, max_position_embeddings=1024)
    tokenizer = tiny_tokenizer(FORGETTING)
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    loop = [
        {"role": "assistant", "content": "Let me see.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "It is noon."},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the time? " * 3},
    ]
    asked = fleet.replica(model, tokenizer).chat(messages)
    for count in range(4):
        worker = fleet.replica(model, tokenizer)
        run_turn(worker, worker.chat(messages + loop * count))
    ending = [{"role": "assistant", "content": "Noon."}, {"role": "user", "content": "And the day?"}]
    prompt = worker.chat(messages + loop * 3 + ending)
    result = run_turn(fleet.replica(model, tokenizer), prompt)
    assert_exact(result, model, prompt, grafted=result.grafted)
    assert asked.token_count - STEP <= result.grafted <= asked.token_count


def test_turns_that_come_before_the_last_is_stored_go_in_one_batch(fleet, model):
    worker = fleet.replica(model)
    store = worker.store_conversations()
    before = []
    with store._sending:
        for segments in growing(4):
            assert worker.prefill(segments, caller="ada").grafted == length(before)
            before = segments
    store.flush()
    assert [each.turns for each in fleet.conversations()] == [4]
    assert [entry.event for entry in fleet.admin.log.entries()].count("turns") == 1
    longer = [*before, ids(3)]
    assert_exact(run_turn(fleet.replica(model), longer), model, longer, grafted=length(before))


@pytest.mark.parametrize("named", [False, True])
def test_a_conversation_after_an_artifact_stores_only_its_own_steps(fleet, model, named):
    document = ids(20 * STEP)
    artifact = fleet.replica(model).deposit([document], "handbook")
    deposited = fleet.stored_bytes()
    before = []
    for segments in growing(3):
        given, options = (segments, {"context": "handbook"}) if named else ([document, *segments], {})
        result = run_turn(fleet.replica(model), given, **options)
        assert_exact(result, model, [document, *segments], grafted=len(document) + length(before))
        assert result.artifact == artifact.digest
        before = segments
    assert 0 < fleet.stored_bytes() - deposited < deposited / 2


def test_a_named_context_still_grafts_when_its_conversation_cannot_be_read(fleet, model):
    document = ids(4 * STEP)
    fleet.replica(model).deposit([document], "handbook")
    deposited = set(fleet.objects())
    first, second = growing(2)
    run_turn(fleet.replica(model), first, context="handbook")
    for path in set(fleet.objects()) - deposited:
        flip_bit(path)
    result = run_turn(fleet.replica(model), second, context="handbook")
    assert_exact(result, model, [document, *second], grafted=len(document))


def test_a_damaged_pack_costs_computing_and_the_next_turn_repairs_it(fleet, model):
    prompts = list(growing(4))
    run_turn(fleet.replica(model), prompts[0])
    sound = set(fleet.objects())
    run_turn(fleet.replica(model), prompts[1])
    for path in set(fleet.objects()) - sound:
        flip_bit(path)
    with pytest.warns(match="damaged"):
        result = run_turn(fleet.replica(model), prompts[2])
    assert_exact(result, model, prompts[2], grafted=length(prompts[0]))
    assert_exact(run_turn(fleet.replica(model), prompts[3]), model, prompts[3], grafted=length(prompts[2]))


def test_a_turn_that_fills_many_packs_and_calls_is_put_together_again(fleet, model, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(packs, "_CALL_BYTES", 30_000)
    for module in (turn, packs):
        monkeypatch.setattr(module, "PACK_ROOM", 10_000 - turn.SALT_BYTES)
    first, second = growing(2)
    run_turn(fleet.replica(model), first)
    assert len(fleet.objects()) > 6
    assert_exact(run_turn(fleet.replica(model), second), model, second, grafted=length(first))


def test_a_replica_downloads_each_turn_of_another_once_and_none_of_its_own(fleet, model, monkeypatch):
    fetched = []
    honest = packs.PackSource._fetch
    monkeypatch.setattr(packs.PackSource, "_fetch", lambda *a: fetched.append(a[1]) or honest(*a))
    replicas = [fleet.replica(model), fleet.replica(model)]
    for number, segments in enumerate(growing(7)):
        run_turn(replicas[number % 2], segments)
    assert len(fetched) == len(set(fetched)) >= 6


def test_a_model_that_kvgraft_loaded_stores_without_being_asked_and_at_its_close(fleet, model_folder):
    registry = fleet.connect()
    worker = Worker.from_pretrained(model_folder, registry=registry, step=STEP)
    store = worker.store_conversations()
    first, second = growing(2)
    worker.generate(first, caller="ada", max_new_tokens=2)
    wait_until(lambda: store.stored == 1, 30)
    worker.generate(second, caller="ada", max_new_tokens=2)
    registry.close()
    assert [each.turns for each in fleet.conversations()] == [2] and store.is_closed
