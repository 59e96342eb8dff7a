"""A deposit of the real model's document, and the share of it that goes to checking the model."""

import time

import kvgraft
from benchmarks import workload
from benchmarks.report import ratio, row
from kvgraft_worker.bench import FirstToken, interleave, timed


def run(folder, rounds):
    model, document, question = workload.load()
    registry = kvgraft.connect(folder / "registry")
    worker = workload.worker(model, registry)
    runner, mine = worker.core.runner, worker.fingerprint

    def deposit():
        started = time.perf_counter()
        made = worker.deposit([document])
        seconds = time.perf_counter() - started
        registry.remove(made.digest)
        registry.collect()
        return seconds

    def checks():
        with runner.working(signing=True):
            runner.probe_before_signing()
            for _ in range(0, len(document), mine["step"]):
                runner.require_unchanged(mine)
            runner.require_unchanged(mine, signing=True)

    one_pass = FirstToken(worker, document, question).one_pass
    seconds = interleave({"one pass": one_pass, "deposit": deposit, "checks": lambda: timed(checks)}, rounds)
    shares = [100 * a / b for a, b in zip(seconds["checks"], seconds["deposit"], strict=True)]
    return [
        ratio("Deposit ÷ one-pass prefill", seconds["deposit"], seconds["one pass"], at_most=1.10),
        row("The model's checks in a deposit", shares, "%", at_most=2),
    ]
