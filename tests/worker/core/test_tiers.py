"""State from memory and from the local cache is as exact, and as checked, as state from the registry."""

import functools
import random
from pathlib import Path

import pytest
import torch

import kvgraft
from kvgraft.transfer.cached_source import CachedSource
from kvgraft.transfer.download import Download
from kvgraft_worker import Worker
from kvgraft_worker.core.chunk_reader import ChunkReading
from tests.support.artifacts import key_of, wait_for_cache
from tests.support.models import CACHE, assert_exact, forget, ids, tiny

DOCUMENT, QUESTION = ids(100), ids(7, seed=1)
PROMPT = [DOCUMENT, QUESTION]


@pytest.fixture
def fetched(monkeypatch):
    chunks, honest = [], Download._read
    monkeypatch.setattr(Download, "_read", lambda s, chunk: (chunks.append(chunk), honest(s, chunk))[1])
    return chunks


def vandalise(result):
    for layer in getattr(result, "cache" if hasattr(result, "cache") else CACHE).layers:
        if getattr(layer, "keys", None) is not None:
            layer.keys.zero_()


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_the_third_graft_is_from_memory_whatever_callers_did(architecture, make_worker, fetched):
    model = tiny(architecture)
    worker, reads = make_worker(model), []
    worker.deposit([DOCUMENT])
    for _ in range(4):
        fetched.clear()
        result = worker.prefill(PROMPT)
        assert_exact(result, model, PROMPT, grafted=100)
        vandalise(result)
        reads.append(bool(fetched))
    assert reads == [True, True, False, False]


def test_memory_is_bounded_and_remembers_no_trust(model, make_worker, registry, fetched, monkeypatch):
    monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", "200kB")
    worker = make_worker(model)
    for document in (ids(100, 5), ids(200, 6), DOCUMENT):  # 154 kB, 307 kB and 154 kB.
        steps = worker.deposit([document]).state.steps
        for _ in range(3):
            fetched.clear()
            forget(worker)
            assert_exact(
                worker.prefill([document, QUESTION]), model, [document, QUESTION], grafted=len(document)
            )
        assert {*fetched} == {step.parts[0][0] for step in steps[8:]}, "the first steps that fit stay"
        forget(worker)
        assert 154_000 < worker.core.runner.reader.memory.size + 500 <= 200_500
    registry.connection.home.distrust(key_of(registry).id)
    with pytest.warns(kvgraft.KvgraftWarning, match="not trusted"):
        assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=0)


def test_the_local_cache_is_written_after_the_first_token(model, make_worker, serve, fetched, monkeypatch):
    monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", "0")
    registry = kvgraft.connect(serve("--no-auth").address)
    worker = make_worker(model, registry=registry)
    artifact = worker.deposit([DOCUMENT])
    with monkeypatch.context() as patch:
        honest, deferred = CachedSource.start_deferred_writes, []
        patch.setattr(CachedSource, "start_deferred_writes", lambda source: deferred.append(source))
        result = worker.prefill(PROMPT)
        assert not registry.connection.resolver.cache.path(artifact.chunks[1]).exists()
        vandalise(result)  # The caller wins the race with the writer.
        honest(deferred[0])
        wait_for_cache(worker.registry)
        assert not registry.connection.resolver.cache.path(artifact.chunks[1]).exists()
    for expected in (7, 0):
        wait_for_cache(worker.registry)
        fetched.clear()
        assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=100)
        assert len(fetched) == expected
    registry.pull(artifact.digest, "doc.kvg")
    assert len(fetched) == 1 and Path("doc.kvg").stat().st_size < artifact.size + 12_000  # Encoded again.


def test_a_buffer_is_used_again_in_place_only_while_it_is_known_to_be_untouched(model, worker, monkeypatch):
    other = [*DOCUMENT[:40], *ids(60, 9)]
    for document in (DOCUMENT, other):
        worker.deposit([document])
    filled, honest = [], ChunkReading._into_place
    monkeypatch.setattr(
        ChunkReading, "_into_place", lambda *arguments: (filled.append(1), honest(*arguments))[1]
    )
    for prompt, grafted, fills, call in (
        (PROMPT, 100, 7, worker.generate),
        ([DOCUMENT, ids(3)], 100, 0, worker.generate),
        ([other, QUESTION], 100, 5, worker.generate),  # It shares two steps.
        ([other[:50], QUESTION], 48, 0, worker.generate),  # It overwrites the steps after the third.
        ([other, QUESTION], 100, 4, worker.prefill),
        ([other, QUESTION], 100, 7, worker.generate),
        ([ids(100, 3), QUESTION], 0, 0, worker.generate),
        ([other, QUESTION], 100, 7, worker.generate),
    ):
        filled.clear()
        # Room for 200 more tokens gives every call the capacity that `prefill` has.
        result = call(prompt) if call == worker.prefill else call(prompt, max_new_tokens=200)
        assert_exact(result, model, prompt, grafted=grafted)
        assert len(filled) == fills
        if call == worker.prefill:
            vandalise(result)
        del result


def test_any_run_of_calls_on_one_worker_is_exact(model, worker):
    chance = random.Random(0)
    documents = [[*DOCUMENT[: chance.randrange(100)], *ids(chance.randint(1, 40), n)] for n in range(5)]
    for document in documents:
        worker.deposit([document])
    grafted = 0
    for _ in range(80):
        prompt = [chance.choice(documents)[: chance.choice([None, None, 20, 70])], ids(chance.randint(1, 20))]
        if chance.random() < 0.3:
            vandalise(result := worker.prefill(prompt))
        else:
            result = worker.generate(prompt, max_new_tokens=3, fresh=chance.random() < 0.2)
        assert_exact(result, model, prompt, grafted=result.grafted)
        grafted += result.grafted
        del result
    assert grafted > 2000


def test_a_cache_that_a_hook_has_seen_is_not_used_again(model, worker):
    worker.deposit([DOCUMENT])
    seen = []
    with model.register_forward_hook(lambda module, inputs, output: seen.append(output)):
        worker.generate(PROMPT, max_new_tokens=1)
    with torch.no_grad():
        vandalise(seen.pop())
    assert_exact(worker.generate(PROMPT), model, PROMPT, grafted=100)


@pytest.mark.parametrize("owner", [lambda module: module, type], ids=["instance", "class"])
def test_a_cache_that_a_wrapped_forward_has_seen_is_not_used_again(model, make_worker, monkeypatch, owner):
    seen, honest = [], owner(model.model).forward

    @functools.wraps(honest)
    def forward(*arguments, **options):
        seen[:] = [options[CACHE]]
        return honest(*arguments, **options)

    monkeypatch.setattr(owner(model.model), "forward", forward)
    worker = make_worker(model)
    worker.deposit([DOCUMENT])
    for _ in range(3):
        result = worker.generate(PROMPT, max_new_tokens=1)
        seen.pop().layers[0].keys.mul_(2)
    assert_exact(result, model, PROMPT, grafted=100)


@pytest.mark.parametrize(("attention", "held"), [("sdpa", True), ("eager", False)])
def test_memory_is_not_reserved_for_a_cache_that_cannot_use_it(model_folder, attention, held):
    worker = Worker.from_pretrained(model_folder, device="cpu", attention=attention, reserve=50 << 20)
    assert bool(worker.core.runner.engine.buffers._reserved) == held


def test_a_hook_that_alters_the_cache_is_refused(model, worker):
    worker.deposit([DOCUMENT])

    def ablate(module, inputs, options):
        options[CACHE].layers[0].values.zero_()

    with model.register_forward_pre_hook(ablate, with_kwargs=True), pytest.raises(kvgraft.UnsupportedModel):
        worker.generate(PROMPT)
    assert_exact(worker.generate(PROMPT), model, PROMPT, grafted=100)


def test_a_local_cache_that_is_too_small_keeps_the_first_steps(
    model, make_worker, serve, fetched, monkeypatch
):
    monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", "0")
    monkeypatch.setenv("KVGRAFT_CACHE_SIZE", "120kB")  # A step has 25 kB.
    worker = make_worker(model, registry=kvgraft.connect(serve("--no-auth").address))
    chunks = [step.parts[0][0] for step in worker.deposit([DOCUMENT]).state.steps]
    for expected in (chunks, chunks[4:], chunks[4:]):
        fetched.clear()
        assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=100)
        wait_for_cache(worker.registry)
        assert {*fetched} == {*expected}
