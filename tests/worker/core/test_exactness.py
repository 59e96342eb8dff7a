"""A miss, a partial hit and a full hit give the bytes of stock transformers on the same schedule."""

import copy
import io
import itertools
import random
import tracemalloc

import pytest
import torch

import kvgraft
from kvgraft_worker.engines.transformers import attention
from tests.support.models import (
    ARCHITECTURES,
    CACHE,
    RECURRENT,
    STEP,
    as_bytes,
    assert_exact,
    count_tokens,
    forget,
    ids,
    reference,
    tiny,
)  # fmt: skip

DOCUMENT, QUESTION = ids(100), ids(7, seed=1)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_miss_partial_hit_and_full_hit_match_stock(architecture, dtype, make_worker, two_threads):
    model = tiny(architecture, dtype)
    worker, prompt = make_worker(model), [DOCUMENT, QUESTION]
    assert not worker.core.runner._verdict.stock, "the canary turned the fast paths off"
    replies = []
    for stored, grafted in ((None, 0), (DOCUMENT[:40], 32), (DOCUMENT, 100)):
        if stored:
            worker.deposit([stored])
        forget(worker)
        result = worker.prefill(prompt)
        assert result.logits.isfinite().all()
        assert_exact(result, model, prompt, grafted=grafted)
        assert (result.miss_reason is None) == bool(grafted)
        replies.append(worker.generate(prompt, max_new_tokens=6).token_ids)
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_segmentation_matches_stock(architecture, make_worker):
    chance, reused = random.Random(architecture), 0
    for case in range(6):
        model, step = tiny(architecture, DTYPES[case % 3]), chance.choice([1, 3, 8, 16, 33])
        worker = make_worker(model, step=step)
        lengths = [chance.randint(1, 3 * step + 2) for _ in range(chance.randint(2, 4))]
        prompt = [ids(length, chance.random()) for length in lengths]
        whole = chance.randint(1, len(prompt) - 1)
        # Some whole segments, then the start of the next one with another ending.
        worker.deposit([*prompt[:whole], [*prompt[whole][: chance.randint(0, lengths[whole])], 3]])
        result = worker.prefill(prompt)
        assert result.grafted >= sum(lengths[:whole])
        assert_exact(result, model, prompt, grafted=result.grafted, step=step)
        reused += result.grafted
    assert reused


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fast_paths_match_stock_at_every_step_length(dtype, make_worker, two_threads):
    model = tiny(dtype=dtype)
    worker, document = make_worker(model, step=256), ids(600)
    worker.deposit([document])
    _, cache = reference(model, [document], 256)
    for length in range(1, 257):
        result = worker.prefill([document, ids(length)])
        with torch.no_grad():
            expected = model(
                torch.tensor([ids(length)]), **{CACHE: copy.deepcopy(cache)}, logits_to_keep=1
            ).logits
        assert (result.grafted, as_bytes(result.logits)) == (600, as_bytes(expected)), length
    assert sum(map(bool, worker.core.runner.engine._attention.routes.values())) > 200, (
        "the fast route was not taken"
    )


def test_a_fast_path_that_differs_is_turned_off(model, make_worker, monkeypatch):
    honest = attention.FastAttention.attend
    monkeypatch.setattr(attention.FastAttention, "attend", lambda *a, **k: (honest(*a, **k)[0] * 1.001, None))
    worker = make_worker(model)
    worker.deposit([DOCUMENT])
    assert_exact(worker.prefill([DOCUMENT, QUESTION]), model, [DOCUMENT, QUESTION], grafted=100)


@pytest.mark.parametrize("route", attention.ROUTES)
def test_each_route_past_the_copied_heads_matches_stock(route, model, make_worker, monkeypatch, two_threads):
    monkeypatch.setattr(attention, "ROUTES", [lambda inputs: ([2 * t for t in inputs], True), route])
    worker = make_worker(model)
    worker.deposit([DOCUMENT])
    assert_exact(worker.prefill([DOCUMENT, QUESTION]), model, [DOCUMENT, QUESTION], grafted=100)
    assert {*worker.core.runner.engine._attention.routes.values()} == {route}


def test_eager_attention_matches_stock(make_worker):
    model = tiny(attention="eager")
    worker = make_worker(model)
    worker.deposit([DOCUMENT])
    assert_exact(worker.prefill([DOCUMENT, QUESTION]), model, [DOCUMENT, QUESTION], grafted=100)


def test_the_last_step_is_always_computed(model, worker):
    worker.deposit([DOCUMENT])
    assert_exact(worker.prefill([DOCUMENT]), model, [DOCUMENT], grafted=96)


def test_state_is_not_reused_at_another_position(model, worker):
    worker.deposit([DOCUMENT])
    assert_exact(worker.prefill([ids(16, 9), DOCUMENT]), model, [ids(16, 9), DOCUMENT], grafted=0)


@pytest.mark.parametrize("architecture", RECURRENT)
def test_recurrent_models_go_on_from_the_nearest_snapshot(architecture, make_worker):
    model, document = tiny(architecture), ids(21 * 4)
    worker = make_worker(model, step=4)
    state = worker.deposit([document]).state
    assert [i for i, step in enumerate(state.steps) if all(step.parts)] == [15, 19, 20]
    for shared, grafted in ((84, 84), (72, 64), (40, 0)):
        prompt, lengths = [document[:shared], QUESTION], count_tokens(model)
        result = worker.prefill(prompt)
        assert sum(lengths) == shared + len(QUESTION) - grafted
        assert_exact(result, model, prompt, grafted=grafted, step=4)


def test_a_shorter_match_with_a_snapshot_beats_a_longer_one_without(make_worker):
    model, document = tiny("lfm2"), ids(200)
    worker = make_worker(model)
    worker.deposit([document])
    worker.deposit([document[:48]])
    prompt = [document[:96], QUESTION]
    assert_exact(worker.prefill(prompt), model, prompt, grafted=48)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", *RECURRENT])
@pytest.mark.parametrize(("first", "reused"), [(40, 32), (300, 0)])
def test_extending_gives_the_digest_of_a_fresh_deposit(architecture, first, reused, make_worker, tmp_path):
    model, document = tiny(architecture), ids(300)
    worker = make_worker(model)
    worker.deposit([document[:first]])
    lengths = count_tokens(model)
    extended = worker.deposit([document[:100]])
    # Inside a longer artifact, a window or a recurrent layer has no restore point to go on from.
    assert sum(lengths) == 100 - (reused or (96 if architecture == "llama" else 0))
    elsewhere = make_worker(model, registry=kvgraft.connect(home=tmp_path / "other"))
    assert elsewhere.deposit([document[:100]]).digest == extended.digest


def test_a_deposit_extends_only_its_own_keys_artifacts(model, worker, make_worker, registry, tmp_path):
    colleague = kvgraft.connect(registry.address, home=tmp_path / "colleague")
    make_worker(model, registry=colleague).deposit([DOCUMENT])
    registry.keys.trust(colleague.keys.own().pem)
    assert worker.prefill([DOCUMENT, QUESTION]).grafted == 100
    lengths = count_tokens(model)
    worker.deposit([DOCUMENT, QUESTION])
    assert sum(lengths) == 107


def test_parts_larger_than_a_chunk_are_split(make_worker):
    model = tiny(head_dim=1024, num_key_value_heads=4)
    worker, document = make_worker(model, step=200), ids(250)
    sizes = [chunk.size for chunk in worker.deposit([document]).state.steps[0].parts[0]]
    assert sizes == [16 << 20, 200 * 3 * 2 * 4 * 1024 * 4 - (16 << 20)]
    assert_exact(worker.prefill([document, QUESTION]), model, [document, QUESTION], grafted=250, step=200)


def test_a_deposit_holds_no_second_copy_of_the_state(make_worker):
    worker = make_worker(tiny(head_dim=256, num_key_value_heads=4))
    tracemalloc.start()  # It sees bytes and numpy arrays, and not the cache, which is mapped.
    with torch.profiler.profile(profile_memory=True) as profile:  # And this sees tensors.
        artifact = worker.deposit([ids(1000)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    tensors = max(
        itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))
    )
    assert tensors and peak + tensors < artifact.size / 2


def test_a_released_cache_holds_nothing_of_an_earlier_prompt(worker):
    secret = as_bytes(worker.prefill([ids(300, 7)]).cache.layers[0].keys[0, 0, 200])
    saved = io.BytesIO()
    torch.save(worker.prefill([ids(100)]).cache.layers[0].keys, saved)
    assert secret not in saved.getvalue()


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3-next"])
def test_the_cache_is_the_callers_to_go_on_with(architecture, make_worker):
    model, prompt = tiny(architecture), [DOCUMENT, QUESTION]
    worker = make_worker(model)
    worker.deposit([DOCUMENT])
    first, stock = worker.prefill(prompt), reference(model, prompt)[1]
    twin = copy.deepcopy(first.cache)
    worker.prefill([ids(100, 5), QUESTION])
    for more in (ids(5), ids(400), ids(1)):  # The second outgrows the buffer.
        with torch.no_grad():
            results = [
                model(torch.tensor([more]), **{CACHE: cache}).logits for cache in (first.cache, twin, stock)
            ]
        assert as_bytes(results[0]) == as_bytes(results[1]) == as_bytes(results[2])
    assert_exact(worker.prefill(prompt), model, prompt, grafted=100)


def test_the_cache_works_with_beams_and_gradients(model, worker):
    worker.deposit([DOCUMENT])
    caches = worker.prefill([DOCUMENT, QUESTION]).cache, reference(model, [DOCUMENT, QUESTION])[1]
    outputs = []
    for cache in caches:
        model(torch.tensor([[9]]), **{CACHE: cache}).logits.sum().backward()
        cache.batch_repeat_interleave(2)
        outputs.append(
            model.generate(
                torch.tensor([[*DOCUMENT, *QUESTION, 9, 8]]), **{CACHE: cache}, num_beams=2, max_new_tokens=4
            )
        )
    assert outputs[0].tolist() == outputs[1].tolist()


def test_step_keys_follow_the_documented_encoding(worker):
    import hashlib
    import struct

    key = bytes.fromhex(worker.fingerprint.digest.hex)
    for step, start in zip(worker.deposit([DOCUMENT]).state.steps, range(0, 100, STEP), strict=True):
        tokens = DOCUMENT[start : start + STEP]
        key = hashlib.sha256(
            b"kvgraft.step.v1\0" + key + struct.pack(f"<{len(tokens) + 1}I", len(tokens), *tokens)
        ).digest()
        assert step.key.hex == key.hex()
