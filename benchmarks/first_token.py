"""First token, miss, decoding and start-up, on the real model."""

import copy
import operator
import shutil
import statistics
import subprocess
import sys
import time

import torch

import kvgraft
from benchmarks import floors, workload
from benchmarks.report import ratio, row
from kvgraft.base import background
from kvgraft_worker import Worker
from kvgraft_worker.bench import FirstToken, fresh, interleave, timed
from kvgraft_worker.engines.transformers import baseline
from tests.support.artifacts import wait_for_cache

DECODED = 32


def _decoding(worker, model, document, question):
    """Seconds for the same tokens, after the prompt: ours, and stock's from an equal cache."""
    worker.core.runner.engine.stop_tokens = ()
    result = worker.prefill([document, question])
    stock, first = copy.deepcopy(result.cache), int(result.logits.argmax())
    stock = type(stock).__base__([(layer.keys, layer.values) for layer in stock.layers], config=model.config)
    del result
    ours, theirs = [], [first]

    def grafted():
        started = time.perf_counter()
        reply = worker.generate([document, question], max_new_tokens=DECODED + 1)
        ours[:] = reply.token_ids
        return time.perf_counter() - started - reply.seconds

    def plain():
        del theirs[1:]
        seconds = timed(
            lambda: [theirs.append(baseline.forward(model, [theirs[-1:]], stock)[1]) for _ in range(DECODED)]
        )
        stock.crop(-DECODED)
        if ours != theirs:
            raise AssertionError("decoding after a graft gave other tokens than stock")
        return seconds

    return {"decode": grafted, "stock decode": plain}


def _profiled(trials, worker, question):
    """The share of one in-place graft that two of torch's kernels take. No tuning can remove them."""
    trials.repeated(worker, "memory", question=question)
    with torch.profiler.profile() as profile:
        whole = trials.answer(worker, question=question)
    own = {event.key: event.self_cpu_time_total / 1e6 for event in profile.key_averages()}
    return sum(s for name, s in own.items() if "flash_attention" in name or name == "aten::mm") / whole


def _checks(worker):
    """Seconds that a graft spends on making sure that the model and the notices are unchanged."""

    def once():
        with worker.core.runner.working():
            background.start(worker.registry.connection.verifier.log.known).result()
            worker.registry.connection.verifier.log.known()

    return statistics.median(timed(once) for _ in range(9))


def run(folder, rounds):
    model, document, question = workload.load()
    with workload.shared_registry(folder) as (replica, minio):
        embedded, empty, remote = (
            kvgraft.connect(at) for at in (folder / "embedded", folder / "empty", replica.address)
        )
        local, missing, shared = (
            Worker.from_pretrained(workload.MODEL, device="cpu", registry=each)
            for each in (embedded, empty, remote)
        )
        callers = Worker.from_transformers(model, registry=embedded)
        trials, artifact = FirstToken(local, document, question), local.deposit([document])
        embedded.copy(artifact.digest, remote)
        ratios = [row_.size / row_.stored_bytes for row_ in embedded.artifacts()]

        def cold():
            def once():
                shutil.rmtree(folder / "home/cache", ignore_errors=True)
                trials.keep_in(shared, "disk")
                seconds = trials.answer(shared)
                wait_for_cache(remote)
                return seconds

            return statistics.median([once() for _ in range(4)][1:])

        stock = trials.trials()
        slow = {name: stock.pop(name) for name in ("one pass", "stepped")}
        quick = stock | {
            "question": floors.question_alone(local, document, question),
            "bare copy": floors.bare_copy(artifact.size),
            "bare GET": floors.bare_get(remote, minio, artifact),
            "cold": cold,
            "cache": lambda: trials.repeated(shared, "disk"),
            "bare read": floors.bare_read(remote, artifact),
            "kernels": lambda: _profiled(trials, local, 0),
            "kernels, 1 token": lambda: _profiled(trials, local, 1),
        }
        seconds = interleave(
            {
                **slow,
                **quick,
                "graft's checks": lambda: _checks(local),
                "caller's model": lambda: trials.repeated(callers, "memory"),
                "caller's checks": lambda: _checks(callers),
                "miss": lambda: trials.answer(missing, grafted=False),
                "fingerprint": lambda: timed(missing.refresh),
                "start": lambda: timed(
                    lambda: subprocess.run(
                        [sys.executable, "-m", "kvgraft_cli", "ls"], capture_output=True, check=True
                    )
                ),
            },
            rounds,
        )
        seconds |= interleave(_decoding(local, model, document, question), rounds)

    def sooner(name, trial, label, target=None):
        plotted = {label: statistics.median(seconds[trial])}
        if trial == "cold":
            plotted = {"Fresh, stock transformers": statistics.median(fresh(seconds))} | plotted
        return ratio(
            f"First token: fresh ÷ graft {name}",
            fresh(seconds),
            seconds[trial],
            at_least=target,
            seconds=plotted,
        )

    def floor(name, trial, bare, target):
        least = map(operator.add, seconds["question"], seconds[bare])
        return ratio(f"The floor ÷ first token {name}", list(least), seconds[trial], at_least=target)

    def share(name, part, whole, target):
        return row(
            name,
            [100 * a / b for a, b in zip(seconds[part], seconds[whole], strict=True)],
            "%",
            at_most=target,
        )

    return [
        sooner("from gRPC and MinIO, empty cache", "cold", "Graft from gRPC and MinIO", 60),
        sooner("from the embedded registry, compressed", "disk", "Graft from the embedded registry"),
        sooner("from the local cache on disk, every chunk hashed", "cache", "Graft from the local cache", 90),
        sooner("from the memory tier, copied", "copied", "Graft from memory, copied", 130),
        sooner("from memory, in place", "memory", "Graft from memory, in place", 130),
        sooner(
            "from memory, in place, 1-token question", "memory, 1 token", "The same, 1-token question", 250
        ),
        floor("from the memory tier, copied", "copied", "bare copy", 0.9),
        floor("from the local cache", "cache", "bare read", 0.85),
        floor("from gRPC and MinIO", "cold", "bare GET", 0.8),
        row("The question's own forward pass", seconds["question"], "s"),
        *(
            row(f"Attention and matrix kernels' share of {what}", [100 * s for s in seconds[trial]], "%")
            for what, trial in (("a graft in place", "kernels"), ("the 1-token one", "kernels, 1 token"))
        ),
        share("The checks of model and notices in a first token from memory", "graft's checks", "memory", 3),
        share("The same for a model that the caller loaded", "caller's checks", "caller's model", None),
        ratio(
            "A first token from memory: the caller's model ÷ one that kvgraft loaded",
            seconds["caller's model"],
            seconds["memory"],
        ),
        ratio(
            "A miss through the worker ÷ stepped prefill", seconds["miss"], seconds["stepped"], at_most=1.02
        ),
        ratio(
            f"Decoding speed after a graft ÷ stock, {DECODED} tokens",
            seconds["stock decode"],
            seconds["decode"],
            at_least=1.15,
        ),
        row("Lossless ratio, float32", ratios, at_least=1.18),
        row("The fingerprint: hashing the weights, and the canary", seconds["fingerprint"], "s"),
        row("Start-up and run of `kvgraft ls`", seconds["start"], "s"),
    ]
