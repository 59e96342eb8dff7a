"""What an outage costs a call, against a miss, for each server that can fail and each way it can."""

import os
import statistics
import time
import warnings

import kvgraft
from benchmarks import workload
from benchmarks.report import row
from kvgraft_worker import Worker
from tests.support import outages, servers

TOKENS = 768


def run(folder, rounds):
    """Each case runs once. The rounds are the later calls, each beside a miss."""
    os.environ.update(KVGRAFT_CACHE_SIZE="0", KVGRAFT_MEMORY_CACHE_SIZE="0")
    warnings.simplefilter("ignore", kvgraft.KvgraftWarning)
    model, document, question = workload.load()
    prompt, results = [document[:TOKENS], question], {}
    missing = Worker.from_transformers(model, registry=kvgraft.connect(folder / "empty"))
    expected = missing.prefill(prompt).logits_sha256

    def seconds(worker):
        result = worker.prefill(prompt)
        if result.logits_sha256 != expected or not result.miss_reason:
            raise AssertionError(f"other logits, or no outage: {result}")
        return result.seconds

    with outages.Deployment(folder) as deployment, kvgraft.connect(deployment.address) as registry:
        worker = Worker.from_transformers(model, registry=registry)
        size = worker.deposit(prompt[:1]).size
        for case in outages.CASES:
            before = seconds(missing)
            with deployment.breaking(*case, worker, size):
                first = seconds(worker)
                pairs = [(seconds(missing), seconds(worker)) for _ in range(rounds)]
            recovered, miss = time.monotonic(), (before + pairs[0][0]) / 2
            servers.wait_until(lambda: worker.prefill(prompt).miss_reason is None)
            results[case] = (
                first / max(miss + 2, 1.5 * miss),
                statistics.median(later / miss for miss, later in pairs),
                time.monotonic() - recovered,
            )

    def worst(name, part, column, unit, target):
        cases = {" ".join(case[1:]): found[column] for case, found in results.items() if case[0] == part}
        behind = ", ".join(f"{case} {value:.2f}" for case, value in cases.items())
        return row(
            f"Outage of the {part}: {name}, at worst",
            [max(cases.values())],
            unit,
            at_most=target,
            behind=behind,
        )

    figures = (
        ("first call ÷ its bound", "×", 1),
        ("later calls ÷ a miss", "×", 1.05),
        ("until hits resume", "s", 30),
    )
    return [
        worst(name, part, column, unit, target)
        for part in outages.PARTS
        for column, (name, unit, target) in enumerate(figures)
    ]
