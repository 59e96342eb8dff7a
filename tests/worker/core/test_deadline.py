"""The deadline follows what computing would cost. Time is simulated: each part takes a second to read."""

import math

import pytest

import kvgraft
from kvgraft.formats import schedule
from kvgraft.transfer.source import DeadlinePassed
from kvgraft_worker import Worker
from kvgraft_worker.core import deadline, timed_lookup
from kvgraft_worker.core.chunk_reader import ChunkReading
from kvgraft_worker.core.deadline import ComputePace, Deadline
from tests.support.artifacts import machine
from tests.support.models import STEP, as_bytes, assert_exact, ids, reference, tiny

STEPS = 60
DOCUMENT, QUESTION = ids(STEPS * STEP), ids(7, seed=1)
PROMPT = [DOCUMENT, QUESTION]

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


class Clock:
    now, hangs_at = 0.0, math.inf

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock, honest = Clock(), ChunkReading.advance

    def advance(reading, *, wait):
        if reading._seconds_left < 1 or clock.now >= clock.hangs_at:
            clock.now += max(reading._seconds_left, 0)
            reading.error = DeadlinePassed("late")
            return False
        clock.now += 1
        reading.allow(math.inf)
        return honest(reading, wait=wait)

    monkeypatch.delenv("KVGRAFT_GRAFT_DEADLINE")
    monkeypatch.setattr(deadline, "time", clock)
    monkeypatch.setattr(timed_lookup, "until_deadline", lambda connection, lookup, deadline: lookup())
    monkeypatch.setattr(ChunkReading, "advance", advance)
    return clock


@pytest.fixture(scope="module", params=["llama", "gemma3", "lfm2"])
def deposited(request, tmp_path_factory):
    """A model, a home that has the document, and stock's logits for the prompt."""
    model, home = tiny(request.param), tmp_path_factory.mktemp("deposited")
    with kvgraft.connect(home=home) as registry:
        Worker.from_transformers(model, registry=registry, step=STEP).deposit([DOCUMENT])
    return model, home, as_bytes(reference(model, PROMPT)[0])


@pytest.mark.parametrize("seconds_a_step", [0.1, 0.5, 1.5, 4])
@pytest.mark.parametrize("hangs_at", [0, 20, 50, math.inf])
def test_a_call_never_costs_more_than_one_and_a_half_misses(deposited, clock, seconds_a_step, hangs_at):
    model, home, logits = deposited
    with kvgraft.connect(home=home) as registry:
        worker = Worker.from_transformers(model, registry=registry, step=STEP)
        worker.core.runner.pace, clock.hangs_at = ComputePace(seconds_a_step / STEP), hangs_at
        result = worker.prefill(PROMPT)
    assert as_bytes(result.logits) == logits
    assert result.grafted + result.computed == len(DOCUMENT + QUESTION)
    assert clock.now + (STEPS - result.grafted // STEP) * seconds_a_step <= 1.5 * STEPS * seconds_a_step
    if seconds_a_step > 1 and hangs_at == math.inf:
        assert result.miss_reason is None
    else:
        assert result.miss_reason.kind == "deadline"
    if (seconds_a_step, hangs_at) == (1.5, 50):
        assert result.grafted >= 32 * STEP


def test_a_named_graft_has_no_deadline(make_worker, clock):
    worker = make_worker(tiny())
    worker.deposit([DOCUMENT], "doc")
    assert worker.prefill([QUESTION], context="doc").grafted == len(DOCUMENT) and clock.now == STEPS


def test_the_pace_learns_that_later_tokens_cost_more():
    pace, steps = ComputePace(0.002), schedule.plan(machine().digest, [range(8000)], 250)
    assert pace.seconds(8000) == 16
    pace.observe(steps, 48)
    assert (pace.seconds(8000), pace.seconds(4000)) == pytest.approx((48, 16))
    pace.observe(steps[-4:], 1000)
    assert pace.seconds(8000) == pytest.approx(48)


@pytest.mark.parametrize(("setting", "seconds"), [("", 1.6), ("10s", 10), ("off", math.inf), ("0s", 0.4)])
def test_the_variable_sets_the_least_allowance(monkeypatch, setting, seconds):
    monkeypatch.setenv("KVGRAFT_GRAFT_DEADLINE", setting)
    assert Deadline(ComputePace(0.001), 1000).allowance == seconds


def test_with_the_deadline_off_a_graft_works_and_a_bad_value_is_named(model, worker, monkeypatch):
    worker.deposit([DOCUMENT])
    monkeypatch.setenv("KVGRAFT_GRAFT_DEADLINE", "off")
    assert_exact(worker.prefill(PROMPT), model, PROMPT, grafted=len(DOCUMENT))
    monkeypatch.setenv("KVGRAFT_GRAFT_DEADLINE", "soon")
    with pytest.raises(kvgraft.InvalidInput, match="KVGRAFT_GRAFT_DEADLINE"):
        worker.prefill(PROMPT)
