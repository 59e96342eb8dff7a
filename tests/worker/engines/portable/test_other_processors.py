"""The kernels for ARM64 and for CUDA, on a machine that has neither."""

from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgraft_worker.engines.portable import devices, vectors
from kvgraft_worker.engines.portable.kernels import Kernels
from tests.support import portable_hashes, processors
from tests.support.portable import CPU, Reference, attention_cases, item_cases, product_cases, threads

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["ARM64", "CUDA"])
def processor(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processor")
    if request.param == "CUDA":
        yield processors.HostGpu(folder)
    else:
        with closing(processors.Arm64(folder)) as arm, threads(3):
            yield arm


def test_they_give_the_vectors(processor):
    vectors.check(Kernels(processor), CPU)


@settings(max_examples=60)
@given(compute=st.one_of(product_cases(), attention_cases(), item_cases()))
def test_they_agree_with_the_reference_on_odd_shapes_and_hostile_numbers(processor, compute):
    assert vectors.digest(compute(Kernels(processor))) == vectors.digest(compute(Reference()))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_a_model_that_they_deposit_is_grafted_and_replayed_here(processor, registry, monkeypatch, family):
    reader = portable_hashes.tiny_worker(family, registry)
    monkeypatch.setattr(devices, "kernels_for", lambda _: Kernels(processor))
    artifact = portable_hashes.tiny_worker(family, registry).deposit([portable_hashes.DOCUMENT])
    assert portable_hashes.read(reader, artifact) == portable_hashes.COMMITTED[family]
    assert reader.replay(artifact.digest).matches
