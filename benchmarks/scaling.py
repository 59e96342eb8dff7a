"""Whether a graft's time grows only as its number of steps does. The model is tiny, so that steps are all."""

import statistics
from functools import partial

import kvgraft
from benchmarks.report import ratio
from kvgraft_worker import Worker
from kvgraft_worker.bench import FirstToken, interleave
from tests.support.models import ids, tiny

STEP, FEW, MANY = 2, 400, 4000


def _mean(first, worker, tier, steps):
    """Both sizes graft as many steps in all. So both pay for Python's full collections, which come about
    every 4,000 steps, and which a median would leave out of the short grafts alone.
    """
    first.repeated(worker, tier, release=True)
    return statistics.mean(first.answer(worker, release=True) for _ in range(5 * MANY // steps))


def run(folder, rounds):
    model, trials = tiny(max_position_embeddings=1 << 14), {}
    for steps in (FEW, MANY):
        worker = Worker.from_transformers(model, registry=kvgraft.connect(folder / str(steps)), step=STEP)
        document = ids(STEP * steps, seed=steps)
        worker.deposit([document])
        first = FirstToken(worker, document, ids(STEP))
        first.stepped()
        for tier in ("memory", "disk"):
            trials[tier, steps] = partial(_mean, first, worker, tier, steps)
    seconds = interleave(trials, rounds)
    return [
        ratio(
            f"Graft time from {tier}, {MANY:,} steps ÷ {FEW}",
            seconds[tier, MANY],
            seconds[tier, FEW],
            at_most=11,
        )
        for tier in ("memory", "disk")
    ]
