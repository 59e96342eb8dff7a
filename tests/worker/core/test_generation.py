"""Streams, going on in transformers, and arguments of the wrong type."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvgraft
from tests.support.models import CACHE, count_tokens, ids, tiny, tiny_tokenizer

PROMPT = [ids(50), ids(5, 1)]


@pytest.mark.parametrize("seed", range(6))
def test_the_pieces_join_to_the_text_and_each_token_is_decoded_a_few_times(worker, seed, monkeypatch):
    options, decoded, honest = (
        {"temperature": 1, "seed": seed, "max_new_tokens": 150},
        [],
        worker.core.tokenizer.decode,
    )
    reply = worker.generate(PROMPT, **options)
    monkeypatch.setattr(
        worker.core.tokenizer, "decode", lambda t, **k: (decoded.extend(t), honest(t, **k))[1]
    )
    stream = worker.stream(PROMPT, **options)
    assert "".join(stream) == reply.text == tiny_tokenizer().decode(reply.token_ids, skip_special_tokens=True)
    assert stream.result.token_ids == reply.token_ids and len(decoded) < 8 * reply.token_count + 10
    assert list(stream) == [] and stream.result.text == reply.text


def test_a_stream_holds_no_lock_and_runs_only_when_it_is_asked(model, make_worker):
    passes = count_tokens(model)
    worker, prompts = make_worker(model, tiny_tokenizer()), [PROMPT, [ids(50), ids(6, 2)]]
    alone = [worker.generate(prompt, max_new_tokens=30).text for prompt in prompts]
    first, second = (worker.stream(prompt, max_new_tokens=30) for prompt in prompts)
    with ThreadPoolExecutor(1) as other:
        begun = next(first)
        assert torch.is_grad_enabled()
        assert other.submit("".join, second).result(60) == alone[1]
        assert begun + other.submit("".join, first).result(60) == alone[0]
    with worker.stream(PROMPT, max_new_tokens=30) as stream:
        next(stream)
        state = weakref.ref(stream._pieces.gi_yieldfrom.gi_frame.f_locals["run"].context)
        passes.clear()
    gc.collect()
    assert list(stream) == [] and passes == [] and stream.result is None and state() is None


def test_a_stream_ends_if_the_model_changes_between_its_pieces(model, worker):
    stream = worker.stream(PROMPT, max_new_tokens=30)
    next(stream)
    with torch.no_grad():
        model.lm_head.weight += 1
    with pytest.raises(kvgraft.FingerprintMismatch, match="middle of a reply"):
        next(stream)
    assert list(stream) == []


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_transformers_goes_on_from_a_prefill(architecture, make_worker):
    model = tiny(architecture)
    passes, worker = count_tokens(model), make_worker(model)
    worker.deposit(PROMPT[:1])
    expected, result = worker.generate(PROMPT, max_new_tokens=6).token_ids, worker.prefill(PROMPT)
    passes.clear()
    with warnings.catch_warnings(action="error", category=kvgraft.KvgraftWarning):
        output = model.generate(**result.generate_arguments(), max_new_tokens=5, do_sample=False)
    assert output[0].tolist() == [*PROMPT[0], *PROMPT[1], *expected] and passes == [1] * 5
    with pytest.raises(kvgraft.InvalidInput, match="call prefill again"):
        result.generate_arguments()


def test_feeding_the_prompt_again_is_warned_of(model, worker):
    result = worker.prefill(PROMPT)
    with pytest.warns(kvgraft.KvgraftWarning, match="generate_arguments"):
        model.generate(torch.tensor([result.prompt_token_ids]), **{CACHE: result.cache}, max_new_tokens=1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda w: w.ask([{"role": "user", "content": "Why?"}], "doc"), "must be a str, not a list"),
        (lambda w: w.generate(PROMPT, until="\n"), "until must be a function, not a str"),
        (lambda w: w.stream(PROMPT, until=["\n"]), "until must be a function, not a list"),
        (lambda w: w.generate(PROMPT, on_text=[]), "on_text must be a function, not a list"),
        (lambda w: w.deposit(PROMPT, progress=True), "progress must be a function, not a bool"),
        (lambda w: w.prefill(PROMPT).generate_arguments("x"), "must be a token id"),
        (lambda w: w.prefill([{5, 6}]), "not the set"),
        (lambda w: w.prefill([{5: 6}]), "not the dict"),
        (lambda w: w.prefill([{"role": "user", "content": "Why?"}]), "worker.chat"),
        (lambda w: w.prefill({"a", "b"}), "not a set"),
        (lambda w: w.deposit({"a": "b"}), "not a dict"),
    ],
)
def test_a_wrong_type_is_named(worker, call, words):
    with pytest.raises(kvgraft.InvalidInput, match=words):
        call(worker)
