"""Each operator means what torch's does, and decides what torch leaves to the processor."""

import pytest
import torch
from torch.nn import functional

from kvgraft_worker.engines.portable import devices
from kvgraft_worker.engines.portable.kernels import NotPortable
from kvgraft_worker.engines.portable.operators import PortableMode
from kvgraft_worker.engines.portable.vectors import numbers
from tests.support.models import as_bytes
from tests.support.portable import CPU

X, Y = numbers("x", 2, 3, 5, 8), numbers("y", 2, 3, 5, 8)
W, BIAS = numbers("w", 6, 8), numbers("bias", 8)
ROWS = torch.tensor([2, 0, 2, 2, 1])

USES = {
    "linear": lambda: functional.linear(X, W, BIAS[:6]),
    "matmul that broadcasts": lambda: X[:, :1] @ Y[0].mT,
    "matmul of vectors": lambda: (X @ BIAS) + (BIAS @ X.mT),
    "addmm": lambda: torch.addmm(BIAS[:6], X[0, 0], W.T),
    "baddbmm": lambda: X[0, :, :, :5].baddbmm(batch1=X[0], batch2=Y[0].mT, beta=0.5, alpha=3),
    "einsum": lambda: torch.einsum("bhqd,bhkd->bqhk", X, Y),
    "einsum with an ellipsis": lambda: torch.einsum("...qd,od->...oq", X, W),
    "einsum that sums nothing": lambda: torch.einsum("i,j->ij", BIAS, W[0]),
    "depthwise conv1d": lambda: functional.conv1d(
        W[None], X[0, :2, :3, 0].reshape(6, 1, 1).repeat(1, 1, 3), BIAS[:6], padding=2, groups=6
    ),
    "conv1d": lambda: functional.conv1d(X[0, :1], Y[0, :, :, :2], stride=2, dilation=3),
    "solve_triangular": lambda: torch.linalg.solve_triangular(
        X[..., :5].tril(), Y, upper=False, unitriangular=True
    ),
    "sum": lambda: X.sum((0, 2), keepdim=True) + X.sum() + X.sum(dim=-1)[..., None],
    "mean and var": lambda: X.mean(1) + X.var(1) + X.var(1, unbiased=False),
    "cumsum": lambda: X.cumsum(1),
    "norms": lambda: (
        X.norm(dim=-1) + torch.linalg.vector_norm(X, dim=-1) + functional.normalize(X, dim=-1)[..., 0]
    ),
    "layer_norm": lambda: functional.layer_norm(X, (8,), BIAS, W[0]) + functional.layer_norm(X, (5, 8)),
    "rms_norm": lambda: functional.rms_norm(X, (8,), BIAS, 1e-3),
    "softmax": lambda: X.softmax(1) + X.logsumexp(2, True) + functional.log_softmax(X, dim=-1),
    "activations": lambda: (
        functional.gelu(X) + functional.gelu(Y, approximate="tanh") + functional.silu(X) * X.relu()
    ),
    "softplus": lambda: functional.softplus(X * 30) + functional.logsigmoid(X),
    "powers": lambda: X**2 + X.pow(3.0) + X.abs() ** -0.5 + 500**X + X.abs() ** Y,
    "division": lambda: 3 / X + X / 7 + X.reciprocal() + (ROWS / 3)[:, None] + (ROWS // 2)[:, None],
    "powers of negative numbers": lambda: (X - 2) ** -1 + X**5 + (X - 2) ** -2 + X ** torch.tensor(2.0),
    "a first power is a copy": lambda: (X**1).add_(1) - X,
    "sums of everything": lambda: X.var(True) + X.var(False) + X.sum(dim=()),
    "logsumexp of nothing": lambda: torch.full((2, 3), -torch.inf).logsumexp(1),
    "outer of whole numbers": lambda: torch.outer(ROWS, ROWS),
    "kron": lambda: torch.kron(W, W),
    "addmm that broadcasts": lambda: torch.addmm(BIAS[:1], X[0, 0], W.T),
    "scatter": lambda: W.scatter(1, X[0, 0].argsort(1)[:, :3], Y[0, 0]).scatter(0, ROWS[None], 2.0),
    "alpha": lambda: torch.add(X, Y, alpha=3) + torch.sub(X, Y, alpha=2) + (2 - X),
    "in place": lambda: X.clone().mul_(Y).div_(3).clamp_(-0.1, 0.2).exp_(),
    "complex": lambda: torch.view_as_real(
        torch.polar(X.abs(), Y) * torch.view_as_complex(X.view(2, 3, 5, 4, 2).repeat(1, 1, 1, 2, 1)) * 2
    ),
    "arange": lambda: (
        torch.arange(0.5, 9, 0.7) + torch.arange(13, dtype=torch.float32) + torch.arange(start=2, end=15)
    ),
    "topk": lambda: torch.stack([each.float() for each in X.topk(3, dim=2, largest=False)]),
    "index_add": lambda: W.index_add(0, ROWS, X[0, 0]),
    "scatter_add": lambda: W.clone().scatter_add_(1, ROWS.expand(4, 5), X[0, 0]),
}


def portably(compute):
    with PortableMode(devices.kernels_for([CPU])):
        return compute()


@pytest.mark.parametrize("use", USES)
def test_an_operator_is_close_to_torchs(use):
    torch.testing.assert_close(portably(USES[use]), USES[use](), rtol=2e-5, atol=2e-5)


def test_activations_stay_float32_whatever_the_model_asks_for():
    narrow = X.bfloat16()
    found = portably(
        lambda: [
            X.to(torch.bfloat16),
            X.type_as(narrow),
            X.half(),
            narrow * narrow,
            narrow.new_full(X.shape, 0.1),
            functional.embedding(ROWS, narrow[0, 0]),
        ]
    )
    expected = [X, X, X, narrow.float() ** 2, torch.full(X.shape, 0.1), narrow[0, 0, ROWS].float()]
    assert list(map(as_bytes, found)) == list(map(as_bytes, expected))


def test_ties_go_to_the_lowest_index_and_the_larger_of_two_zeros_is_positive():
    ties = torch.tensor([-0.0, 1.0, 0.0, 1.0, -0.0] * 20)
    ones = sorted([*range(1, 100, 5), *range(3, 100, 5)])
    assert portably(lambda: ties.topk(43).indices).tolist() == [*ones, 0, 2, 4]
    zero = torch.tensor([-0.0])
    largest = portably(lambda: [zero.amax(0, True), zero.maximum(-zero), zero.relu(), zero.clamp(min=-0.0)])
    assert not torch.cat(largest).signbit().any()


def test_a_number_that_does_not_fit_a_whole_type_becomes_the_nearest_that_does():
    extremes = torch.tensor([-torch.inf, 3e9, torch.nan, -2.9])
    casts = (
        extremes.int,
        lambda: torch.empty(4, dtype=torch.int32).copy_(extremes),
        lambda: torch.as_tensor(extremes, dtype=torch.int32),
    )
    assert [portably(cast).tolist() for cast in casts] == [[-(2**31), 2**31 - 1, 0, -2]] * 3


def test_rows_that_are_added_to_one_place_come_in_the_order_of_their_index():
    rows = torch.tensor([[1.0], [2.0**-24], [2.0**-24], [-1.0]])
    places = torch.zeros(4, dtype=torch.int64)
    added = [
        portably(lambda r=r: torch.zeros(1, 1).index_add_(0, places, r)).item() for r in (rows, rows.flip(0))
    ]
    assert added == [0, 2.0**-23]


@pytest.mark.parametrize(
    ("compute", "operator"),
    [
        (lambda: torch.fft.fft(X), "fft_fft"),
        (lambda: torch.rand(3), "rand"),
        (lambda: X.double().exp(), "arithmetic in torch.float64"),
        (lambda: X.to(torch.float8_e4m3fn), "cast to torch.float8_e4m3fn"),
        (lambda: X // 0.1, "division of floats that rounds"),
        (lambda: torch.linalg.norm(W, ord=1), "norm of a matrix"),
        (lambda: X.round(decimals=2), "round with these arguments"),
        (lambda: W.index_copy(0, ROWS, X[0, 0]), "write of different values to one place"),
        (lambda: W.scatter(1, ROWS[None], W), "write of different values to one place"),
        (lambda: W.clone().__setitem__(ROWS, X[0, 0]), "write of different values to one place"),
        (lambda: X % 0.3, "(remainder|__mod__) of floats"),
        (lambda: torch.mul(X, Y, out=X.clone()), "mul with these arguments"),
        (lambda: functional.dropout(X, 0.1), "dropout"),
        (lambda: torch.einsum("ii->i", X[0, 0, :, :5]), "einsum of ii->i"),
    ],
)
def test_what_is_not_defined_is_refused_by_name(compute, operator):
    with pytest.raises(NotPortable, match=f"portable arithmetic has no {operator}"):
        portably(compute)
