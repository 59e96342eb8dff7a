"""Each instruction set's kernels against the reference, bit for bit."""

import json
from fractions import Fraction

import numpy as np
import pytest
import scipy.special
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvgraft
from kvgraft_worker.base import arithmetic
from kvgraft_worker.engines.portable import cpu, devices, vectors
from kvgraft_worker.engines.portable.kernels import Kernels, Visibility
from tests.support import portable
from tests.support.portable import CPU, Reference, attention_cases, item_cases, product_cases, threads

SETS = cpu.instruction_sets()


def assert_all_agree(compute):
    expected = vectors.digest(compute(Reference()))
    for name in SETS:
        for count in (1, 2, 3, 7):
            with threads(count):
                assert vectors.digest(compute(Kernels(cpu.Cpu(name)))) == expected, (name, count)


def test_the_committed_vectors_are_the_references():
    assert portable.reference_vectors() == json.loads(vectors.COMMITTED.read_text())


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_the_kernels_give_the_vectors(name, count):
    with threads(count):
        vectors.check(Kernels(cpu.Cpu(name)), CPU)


@settings(max_examples=60)
@given(product_cases())
def test_products_of_odd_shapes_and_hostile_numbers(compute):
    assert_all_agree(compute)


@settings(max_examples=25)
@given(attention_cases())
def test_attention_of_odd_shapes_and_hostile_numbers(compute):
    assert_all_agree(compute)


@settings(max_examples=80)
@given(item_cases())
def test_functions_and_sums_of_hostile_numbers(compute):
    assert_all_agree(compute)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 5])
def test_every_narrow_number_is_widened_exactly(dtype, rows):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    for weights in (every[:, None].clone(), torch.stack([every, every], 1)[:, :1], every[None].T):
        assert_all_agree(lambda kernels, weights=weights: kernels.linear(torch.ones(rows, 1), weights))


def test_a_query_gets_the_same_bytes_alone_in_a_long_pass_and_after_a_window_has_dropped_rows():
    q = vectors.numbers("q", 6, 1500, 16) * 4
    k, v = (vectors.numbers(name, 2, 1500, 16).bfloat16() for name in "kv")
    first = (torch.arange(1500) - 699).clamp(min=0)
    for name in SETS:
        kernels = Kernels(cpu.Cpu(name))
        whole = kernels.attention(q, k, v, Visibility(0, first), 0.25)
        for start, end in ((0, 1), (127, 129), (700, 701), (1000, 1014), (1200, 1500)):
            dropped = int(first[start])
            window = Visibility(dropped, first[start:end] - dropped)
            with threads(2):
                part = kernels.attention(q[:, start:end], k[:, dropped:end], v[:, dropped:end], window, 0.25)
            assert vectors.digest(part) == vectors.digest(whole[start:end]), (name, start)


def test_a_threads_flag_to_flush_subnormals_is_ignored_and_left_as_it_was():
    smallest = torch.tensor([1], dtype=torch.int32).view(torch.float32)
    kernels = Kernels(cpu.Cpu())
    assert torch.set_flush_denormal(True)
    try:
        product = kernels.linear(smallest[None], torch.full((1, 1), 2.0))
        with cpu.default_flags():
            by_torch = smallest + smallest
        afterwards = smallest + smallest
    finally:
        torch.set_flush_denormal(False)
    assert [int(each.view(torch.int32)) for each in (product, by_torch, afterwards)] == [2, 2, 0]


def test_kernels_that_miss_a_vector_are_refused(monkeypatch):
    honest = Kernels.sums
    monkeypatch.setattr(devices, "_checked", {})
    monkeypatch.setattr(Kernels, "sums", lambda self, x, **more: honest(self, x.flip(-1), **more))
    with pytest.raises(kvgraft.KvgraftError, match="do not give portable-1's bytes for the vector 'sums'"):
        devices.kernels_for([CPU])


def test_an_instruction_set_can_be_chosen_and_one_that_is_not_here_is_named(monkeypatch):
    monkeypatch.setenv("KVGRAFT_INSTRUCTIONS", " Plain")
    assert devices.kernels_for([CPU]).name == "plain"
    monkeypatch.setenv("KVGRAFT_INSTRUCTIONS", "vax")
    with pytest.raises(kvgraft.InvalidInput, match="plain on this processor, not 'vax'"):
        devices.kernels_for([CPU])


def test_the_references_multiply_add_rounds_once_where_float64_rounds_twice():
    a, b, c = np.float32([1 + 2**-12, 1 + 2**-12, 2**-60])
    assert np.float32(float(a) * float(b) + float(c)) == np.float32(1 + 2**-11)
    assert arithmetic.fused(a, b, c) == np.float32(1 + 2**-11 + 2**-23)


@given(*[st.floats(-(2.0**40), 2.0**40, width=32)] * 3)
def test_the_references_multiply_add_is_the_nearest_float32(a, b, c):
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    found = arithmetic.fused(a, b, c)
    neighbours = [np.nextafter(found, np.float32(side)) for side in (-np.inf, np.inf)]
    assert all(abs(Fraction(float(found)) - exact) <= abs(Fraction(float(n)) - exact) for n in neighbours)


@pytest.mark.parametrize(
    ("name", "truth", "low", "high", "error"),
    [
        ("exp", np.exp, -87, 88, 3e-7),
        ("tanh", np.tanh, -12, 12, 1e-6),
        ("erf", scipy.special.erf, -5, 5, 1e-6),
        ("log", np.log, 1e-30, 40, 6e-8),
        ("log1p", np.log1p, -0.99, 40, 7e-8),
        ("expm1", np.expm1, -20, 20, 7e-8),
        ("sin", np.sin, -1e6, 1e6, 6e-8),
        ("cos", np.cos, -1e6, 1e6, 6e-8),
    ],
)
def test_the_functions_are_close_to_the_true_ones(name, truth, low, high, error):
    x = np.float32([*np.linspace(low, high, 20_000), *np.geomspace(1e-12, 1, 2_000)])
    assert np.allclose(arithmetic.FUNCTIONS[name](x), truth(x.astype(np.float64)), rtol=error, atol=0)
