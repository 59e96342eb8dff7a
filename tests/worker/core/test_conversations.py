"""A worker keeps the steps that it computes, and the logits stay those of a fresh run."""

import random

import pytest
import torch

from kvgraft_worker import Worker
from tests.support.artifacts import key_of
from tests.support.models import (
    ARCHITECTURES,
    as_bytes,
    assert_exact,
    count_tokens,
    forget,
    ids,
    reference,
    tiny,
)
from tests.support.templates import MODEL, said

DOCUMENT = ids(100)


def grown(prompt, seed):
    """By a reply and a question."""
    return [*prompt, ids(3 + seed % 23, seed), ids(2 + seed % 19, seed + 1000)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("deposited", [True, False])
def test_interleaved_chats_compute_only_what_is_new(architecture, deposited, make_worker, registry):
    model = tiny(architecture)
    worker = make_worker(model)
    digest = worker.deposit([DOCUMENT]).digest if deposited else None
    chats, entries = [[DOCUMENT]] * 2, len(list(registry.log.entries()))
    for seed in range(6):
        before, chats[seed % 2] = chats[seed % 2], grown(chats[seed % 2], 7 * seed)
        result = worker.generate(chats[seed % 2], max_new_tokens=3)
        assert_exact(result, model, chats[seed % 2], grafted=sum(map(len, before)) * bool(seed or deposited))
        assert result.artifact == digest and (result.miss_reason is None) == bool(result.grafted)
    assert len(list(registry.log.entries())) == entries


def test_the_model_really_runs_only_the_new_tokens(model, make_worker):
    passes, first = count_tokens(model), [DOCUMENT, ids(5, 1)]
    worker = make_worker(model)
    worker.prefill(first).cache.layers[0].keys.zero_()
    passes.clear()
    result = worker.prefill([*first, ids(9, 2), ids(4, 3)])
    assert passes == [9, 4]
    assert_exact(result, model, [*first, ids(9, 2), ids(4, 3)], grafted=105)
    assert worker.prefill(first, fresh=True).grafted == 0


def test_a_deposit_in_the_middle_of_a_chat_loses_nothing_and_signs_nothing_from_memory(model, make_worker):
    passes, chat = count_tokens(model), grown([DOCUMENT], 1)
    worker = make_worker(model)
    worker.prefill(chat)
    passes.clear()
    digest = worker.deposit([DOCUMENT]).digest
    assert sum(passes) == 100
    result = worker.prefill(grown(chat, 2))
    assert_exact(result, model, grown(chat, 2), grafted=sum(map(len, chat)))
    assert result.artifact == digest


@pytest.mark.parametrize("ending", ["distrusted", "removed"])
def test_steps_that_rest_on_an_artifact_end_with_it(model, worker, registry, ending, recwarn):
    digest, chat = worker.deposit([DOCUMENT]).digest, grown([DOCUMENT], 1)
    worker.prefill(chat)
    registry.remove(digest) if ending == "removed" else registry.connection.home.distrust(key_of(registry).id)
    assert_exact(worker.prefill(grown(chat, 2)), model, grown(chat, 2), grafted=0)


def test_steps_are_not_kept_if_the_model_changed_under_them(model, worker):
    norm, chat = model.model.layers[0].input_layernorm, grown([DOCUMENT], 1)
    usual = norm.variance_epsilon
    worker.prefill(chat, progress=lambda *_: setattr(norm, "variance_epsilon", 0.5))
    norm.variance_epsilon = usual
    assert_exact(worker.prefill(chat), model, chat, grafted=0)
    forget(worker)
    values = iter([0.5, *[usual] * 20])
    worker.prefill(chat, progress=lambda *_: setattr(norm, "variance_epsilon", next(values)))
    assert_exact(worker.prefill(chat), model, chat, grafted=0)
    with torch.no_grad():
        norm.weight += 1
    assert_exact(worker.prefill(chat), model, chat, grafted=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_any_run_of_chats_is_exact_within_a_small_budget(architecture, make_worker, monkeypatch):
    monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", "100kB" if architecture == "lfm2" else "400kB")
    model, chance = tiny(architecture), random.Random(0)
    worker, chats, reused = make_worker(model), [[DOCUMENT], [ids(60, 1)], [ids(30, 2)]], 0
    worker.deposit([DOCUMENT])
    for seed in range(30):
        chat = chance.choice(chats[-4:])
        chats.append(grown(chat[: chance.choice([1, 3, 9, 9])], seed))
        result = worker.prefill(chats[-1])
        assert_exact(result, model, chats[-1], grafted=result.grafted)
        reused += result.grafted > len(chats[-1][0])
        memory = worker.core.runner.reader.memory
        assert (
            sum(len(p.value) for p in memory._places.values() if p.value is not None)
            <= memory.size
            <= memory.limit
        )
    assert reused > 8 and memory.size > memory.limit * 0.8


def test_a_scan_of_new_prompts_leaves_stored_state_in_memory(worker, monkeypatch, make_worker, model):
    monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", "400kB")
    worker = make_worker(model)
    chunks = worker.deposit([DOCUMENT]).chunks[1:]
    for _ in range(2):
        worker.prefill([DOCUMENT, [5]])
    for seed in range(1, 12):
        worker.prefill([ids(60, seed), [5]])
    assert all(worker.core.runner.reader.memory.get(chunk) is not None for chunk in chunks)
    assert worker.prefill([ids(60, 11), [6]]).grafted == 60 and worker.prefill([ids(60, 1), [6]]).grafted == 0


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_a_context_by_itself_is_computed_once(architecture, make_worker):
    model = tiny(architecture)
    worker = make_worker(model)
    worker.deposit([DOCUMENT], "doc")
    reply = worker.generate([], context="doc", fresh=True, max_new_tokens=5).token_ids
    for grafted in (96, 100, 100):
        result = worker.prefill([], context="doc")
        assert_exact(result, model, [DOCUMENT], grafted=grafted)
        result.logits.zero_()
    assert worker.generate([], context="doc", max_new_tokens=5).token_ids == reply


@pytest.mark.slow
@pytest.mark.long
def test_a_chat_on_the_real_model(registry):
    worker = Worker.from_pretrained(MODEL, device="cpu", registry=registry)
    messages, earlier = [said("system", "Probation lasts three months. Leave is 25 days.")], 0
    for question in ("How long is probation?", "And leave?", "Thanks!"):
        prompt = worker.chat(messages := [*messages, said("user", question)])
        reply = worker.generate(prompt, max_new_tokens=12)
        assert reply.grafted == earlier
        messages, earlier = [*messages, said("assistant", reply.text)], prompt.token_count
    assert as_bytes(reply.logits) == as_bytes(
        reference(worker.core.runner.engine.model, prompt.segments, 256)[0]
    )
