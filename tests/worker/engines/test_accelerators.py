"""Exactness on accelerators, against stock transformers as a user runs it. All but `simulated` need one."""

import os

import pytest
import torch

import kvgraft
from tests.support.devices import simulate
from tests.support.models import (
    ARCHITECTURES,
    RECURRENT,
    as_bytes,
    assert_exact,
    forget,
    ids,
    reference,
    tiny,
)

DOCUMENT, QUESTION = ids(100), ids(7, seed=1)
PROMPT = [DOCUMENT, QUESTION]


def _needing(name, present):
    return pytest.param(name, marks=[pytest.mark.gpu, pytest.mark.skipif(not present, reason="needs a GPU")])


CUDA = _needing("cuda", torch.cuda.is_available())
OTHERS = [
    _needing("mps", torch.backends.mps.is_available()),
    _needing("balanced", torch.cuda.device_count() > 1),
]


@pytest.fixture
def load(device, monkeypatch, tmp_path):
    def load(architecture="llama", dtype=torch.bfloat16, **changes):
        model = tiny(architecture, dtype, **changes)
        if device == "simulated":
            return model
        model.save_pretrained(tmp_path / "model")
        return type(model).from_pretrained(tmp_path / "model", device_map=device, dtype=dtype)

    if device == "simulated":
        simulate(monkeypatch)
    return load


@pytest.mark.parametrize("device", ["simulated", CUDA, *OTHERS])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_miss_a_partial_hit_and_every_tier_match_stock(architecture, load, make_worker):
    model = load(architecture)
    worker = make_worker(model)
    assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=0)
    later = [*PROMPT, QUESTION[::-1], QUESTION]
    assert_exact(worker.prefill(later), model, later, grafted=107)
    forget(worker)
    worker.deposit([DOCUMENT[:40]])
    assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=32)
    digest = worker.deposit([DOCUMENT]).digest
    for _ in range(3):  # The last is from the device.
        assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=100)
    worker.core.runner.engine.writer.tier.clear()
    assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=100)
    assert worker.replay(digest).matches


@pytest.mark.parametrize("architecture", ["llama", "llama-odd-heads", "gemma4", *RECURRENT])
def test_the_device_route_stores_the_bytes_of_the_direct_one(
    architecture, make_worker, monkeypatch, tmp_path
):
    model = tiny(architecture, torch.bfloat16)
    direct = make_worker(model).deposit([DOCUMENT]).digest
    simulate(monkeypatch)
    assert (
        make_worker(model, registry=kvgraft.connect(tmp_path / "other")).deposit([DOCUMENT]).digest == direct
    )


@pytest.mark.parametrize("device", [CUDA])
def test_a_busy_stream_of_the_callers_is_respected(load, make_worker):
    model = load(head_dim=128)
    worker, document = make_worker(model, step=64), ids(900)
    worker.deposit([document])
    expected = as_bytes(reference(model, [document, QUESTION], 64)[0])
    busy = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            result = worker.prefill([document, QUESTION], progress=lambda *_: [busy @ busy for _ in range(4)])
            assert (result.grafted, as_bytes(result.logits)) == (900, expected)


@pytest.mark.parametrize("device", [CUDA])
def test_the_worker_outlives_a_real_lack_of_memory(load, make_worker):
    model = load()
    worker = make_worker(model)
    worker.deposit([DOCUMENT])
    with pytest.raises(kvgraft.LimitExceeded, match="out of memory"):
        worker.prefill(PROMPT, progress=lambda *_: torch.empty(1 << 42, dtype=torch.uint8, device="cuda"))
    assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=100)


@pytest.mark.parametrize("device", [CUDA])
def test_strict_determinism_is_a_choice_with_its_own_fingerprint(load, make_worker, monkeypatch):
    worker = make_worker(load())
    assert not worker.fingerprint["deterministic"]
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8"))
    monkeypatch.setenv("KVGRAFT_DETERMINISTIC", "1")
    assert worker.fingerprint["deterministic"]
    worker.deposit([DOCUMENT])
    grafted, fresh = worker.prefill(PROMPT), worker.prefill(PROMPT, fresh=True)
    assert (grafted.grafted, grafted.logits_sha256) == (100, fresh.logits_sha256)
