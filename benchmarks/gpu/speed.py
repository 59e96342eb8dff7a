"""First tokens, the bus and a deposit. It yields rows as it has them."""

from collections import Counter
from contextlib import closing
from pathlib import Path

import kvgraft
from benchmarks import workload
from benchmarks.gpu import shapes
from benchmarks.report import ratio
from kvgraft.connection.lookup import Match
from kvgraft_worker import Prompt, Worker
from kvgraft_worker.bench import FirstToken, engine_of, interleave, random_tokens, timed
from kvgraft_worker.core.restoring import Supply, restore
from kvgraft_worker.engines.torch.device import open_device
from tests.support import servers

ROUNDS = 3


def _bus(worker, first, artifact, document):
    """Trials from the memory tier into the cache: ours, and one copy of as many pinned bytes."""
    runner, device = worker.core.runner, open_device(engine_of(worker).model.device)
    steps = runner.plan(Prompt([document]))
    match = Match.of(worker.registry.connection.resolver.resolve(artifact.digest)[0], steps)
    source, target = device.host_memory(artifact.size), device.memory(artifact.size)

    def load():
        if restore(runner, runner.open(len(document)), Supply.of(match), len(steps)).steps != len(steps):
            raise AssertionError("the state was not all restored")
        device.mark_caller().wait()

    def ours():
        first.keep_in(worker, "memory")
        with runner.working():
            return timed(load)

    return {"ours": ours, "bare": lambda: timed(lambda: device.upload(target, source, []).wait())}


def run(name, tiny):
    model, count = shapes.build(name, tiny), shapes.tokens(tiny)
    step, rows = count // shapes.STEPS, []
    facts = {"rows": rows, "step": step}
    with (
        servers.Replica(Path("replica").absolute(), "--no-auth") as replica,
        closing(kvgraft.connect(replica.address)) as registry,
    ):
        worker = workload.worker(model, registry, step=step)
        document = random_tokens(worker, count)
        first, artifact = (
            FirstToken(worker, document, random_tokens(worker, 14, 1)),
            worker.deposit([document]),
        )
        registry.pull(artifact.digest)
        first.stepped()
        first.one_pass()
        targets = {
            "device": ("the device", 30),
            "memory": ("host memory", 8),
            "disk": ("the local cache", 4.5),
        }
        trials = {tier: lambda tier=tier: first.repeated(worker, tier) for tier in targets}
        seconds = interleave(
            {"one pass": first.one_pass, **trials, **_bus(worker, first, artifact, document)}, ROUNDS
        )
        for tier, (where, target) in targets.items():
            label = f"First token: one-pass stock ÷ graft from {where}"
            rows.append(ratio(label, seconds["one pass"], seconds[tier], at_least=target))
        rows.append(
            ratio("Host to device ÷ one bare pinned copy", seconds["bare"], seconds["ours"], at_least=0.8)
        )
        routes = engine_of(worker)._attention.routes.values()
        facts["attention_routes"] = Counter(
            route.__name__.strip("_") if route else "stock" for route in routes
        )
        yield facts

    with kvgraft.connect("embedded") as registry:
        worker = Worker.from_engine(engine_of(worker), registry=registry, step=step)

        def deposit():
            seconds = timed(lambda: worker.deposit([document]))
            registry.remove(artifact.digest)
            registry.collect()
            return seconds

        seconds = interleave({"one pass": first.one_pass, "deposit": deposit}, ROUNDS)
    rows.append(ratio("Deposit ÷ one-pass prefill", seconds["deposit"], seconds["one pass"], at_most=1.25))
    yield facts
