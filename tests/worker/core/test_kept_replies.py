"""In portable arithmetic, the next turn takes the rows that decoding left."""

import pytest
import torch

from kvgraft_worker import Worker
from kvgraft_worker.engines.transformers.portable.engine import PortableEngine
from tests.support import devices
from tests.support.models import STEP, count_tokens, ids, tiny, tiny_tokenizer

FIRST = [ids(50), ids(7, seed=1)]
MESSAGE = ids(9, seed=2)


def worker_of(model, registry, *, shared=False, portable=True):
    worker = Worker.from_transformers(
        model, tiny_tokenizer(), registry=registry, step=STEP, portable=portable
    )
    worker.core.runner.is_shared = shared
    worker.core.runner.engine.stop_tokens = ()
    return worker


def reply_of(worker, prompt=FIRST, count=40, **options):
    return worker.generate(prompt, max_new_tokens=count, temperature=1, seed=0, **options).token_ids


def computed(worker, prompt, **options):
    """How many tokens a prompt computes. Its logits must be those of a fresh run."""
    result = worker.prefill(prompt, **options)
    assert result.logits_sha256 == worker.prefill(prompt, fresh=True, **options).logits_sha256
    assert result.grafted + result.computed == len(result.prompt_token_ids)
    return result.computed


@pytest.mark.parametrize("on_a_device", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "llama-odd-heads", "mistral", "gemma3", "gemma4"])
def test_each_turn_computes_only_the_replys_last_token_and_the_new_message(
    registry, monkeypatch, architecture, on_a_device
):
    if on_a_device:
        devices.simulate(monkeypatch, engine_class=PortableEngine)
    model = tiny(architecture, torch.bfloat16)
    passes = count_tokens(model)
    worker = worker_of(model, registry)
    worker.deposit(FIRST[:1])
    prompt = FIRST
    for length in (40, 3, 21):
        prompt = [*prompt, reply_of(worker, prompt, length), MESSAGE]
        passes.clear()
        assert computed(worker, prompt) == passes[0] == 1 + len(MESSAGE)


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_a_reply_in_its_prompts_segment_a_changed_one_and_a_repeated_prompt(registry, architecture):
    worker = worker_of(tiny(architecture), registry)
    reply = reply_of(worker)
    assert computed(worker, FIRST) == 1
    assert computed(worker, [FIRST[0], FIRST[1] + reply + MESSAGE]) == 1 + len(MESSAGE)
    assert computed(worker, [*FIRST, [*reply[:10], reply[10] ^ 1, *reply[11:]]]) == 30
    assert computed(worker, [[5, *FIRST[0][1:]], FIRST[1], reply]) == 97


def test_a_reply_that_outgrows_its_buffer_is_kept_whole(registry, monkeypatch):
    monkeypatch.setattr("kvgraft_worker.core.prefill._MOST_SPARE_TOKENS", 1)
    worker = worker_of(tiny(num_hidden_layers=1), registry)
    assert computed(worker, [*FIRST, reply_of(worker, count=230), MESSAGE]) == 1 + len(MESSAGE)


def test_a_reply_serves_only_its_caller(registry):
    worker = worker_of(tiny(), registry)
    prompt = [*FIRST, reply_of(worker, caller="ann"), MESSAGE]
    assert [computed(worker, prompt, caller=name) for name in ("bob", "ann")] == [106, 10]


@pytest.mark.parametrize(("architecture", "portable"), [("llama", False), ("gpt2", True)])
def test_no_reply_is_kept_where_a_cut_could_change_a_bit(registry, architecture, portable):
    worker = worker_of(tiny(architecture), registry, portable=portable)
    assert computed(worker, [*FIRST, reply_of(worker), MESSAGE]) == 49


def test_a_reply_after_an_artifact_is_not_used_once_that_is_gone(registry):
    worker = worker_of(tiny(), registry)
    artifact = worker.deposit(FIRST[:1])
    prompt = [*FIRST, reply_of(worker), MESSAGE]
    registry.remove(artifact.digest)
    assert computed(worker, prompt) == 106


def test_a_weight_that_the_program_edits_and_puts_back_during_a_reply_leaves_no_rows(registry):
    model = tiny()
    worker = worker_of(model, registry, shared=True)
    weight, calls = model.model.layers[0].self_attn.v_proj.weight.data, []

    def edit(text):
        calls.append(text)
        if len(calls) in (3, 9):
            weight[1, 1].neg_()
        return False

    assert computed(worker, [*FIRST, reply_of(worker, until=edit), MESSAGE]) == 49


def test_a_stream_keeps_its_reply_unless_all_was_dropped_meanwhile(registry):
    worker = worker_of(tiny(), registry)
    for drops, expected in ((True, 106), (False, 10)):
        worker.core.runner.kept.forget()
        stream = worker.stream(FIRST, max_new_tokens=40, temperature=1, seed=0)
        next(stream)
        if drops:
            worker.core.runner.kept.forget()  # As an erasure does.
        list(stream)
        assert computed(worker, [*FIRST, stream.result.token_ids, MESSAGE]) == expected
        assert not drops or not worker.core.runner.kept._replies
