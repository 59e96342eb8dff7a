"""Prefix lookups on PostgreSQL, with tokens: how many a process answers, and how few clients have to send."""

import itertools
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks import catalogs, crowd
from benchmarks.catalogs import STEPS
from benchmarks.report import ratio, row
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_worker.bench import interleave
from tests.support import servers
from tests.support.artifacts import matches, put

LOOKUPS, CLIENTS, SECONDS, WATCHERS = 500, 64, 6, 500
REQUESTS, REQUESTS_A_SECOND = 1000, 20
MANY = 1_000_000 // STEPS


def _processor_seconds(server):
    process = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))


def _against_size(registries, rounds):
    trials = {}
    for (total, shared), registry in registries.items():
        asks = catalogs.lookups(registry, total // STEPS, LOOKUPS * rounds, shared)
        trials[total, shared] = lambda r=registry, asks=asks: catalogs.timed_lookup(r, *next(asks))
    # One lookup of each in turn, so that a hiccup of the machine hits all alike.
    batches = [interleave(trials, LOOKUPS) for _ in range(rounds)]
    p99 = {name: [1000 * np.percentile(batch[name], 99) for batch in batches] for name in trials}
    names = "Lookup p99, 1,000,000 steps stored ÷ 10,000", "The same when all share their first step"
    return [ratio(name, p99[1_000_000, n], p99[10_000, n], "ms", at_most=1.5) for n, name in enumerate(names)]


def _throughput(stack, folder, postgres, replica, registry, rounds):
    flags, port = replica.flags[2:], servers.free_port()
    two = stack.enter_context(servers.Replica(folder / "two", *flags, "--workers", "2"))
    bare = get_context("spawn").Process(target=crowd.serve_bare, args=(replica.database, port), daemon=True)
    bare.start()
    pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
    metadata, seeds, costs = registry.connection.catalog.service._metadata(), itertools.count(1), []

    def rate(address, checked=True):
        asks = catalogs.lookups(registry, MANY, 20_000, seed=next(seeds))
        requests = [(request.SerializeToString(), held * checked) for request, held in asks]
        return pool.submit(crowd.look_up, address, metadata, requests, CLIENTS, SECONDS).result()[0]

    def with_costs():
        before = np.array([_processor_seconds(replica), _processor_seconds(postgres), _calls(replica)])
        answered = rate(replica.address)
        ours, database, calls = [
            _processor_seconds(replica),
            _processor_seconds(postgres),
            _calls(replica),
        ] - before
        costs.append((1000 * ours / calls, 1000 * database / calls))
        return answered

    trials = {
        "one": with_costs,
        "bare": lambda: rate(f"127.0.0.1:{port}", checked=False),
        "two": lambda: rate(two.address),
    }
    rates = interleave(trials, rounds)
    watching = pool.submit(crowd.watch, replica.address, metadata, WATCHERS, 25)
    servers.wait_until(lambda: servers.scrape(replica)["watchers"] == WATCHERS)
    time.sleep(4)
    before = _processor_seconds(replica)
    time.sleep(10)
    busy = 10 * (_processor_seconds(replica) - before)
    watching.result()
    unit = "a second"
    return [
        ratio(
            f"Lookups with {CLIENTS} clients, one process ÷ a bare grpcio handler with one SELECT",
            rates["one"],
            rates["bare"],
            unit,
            at_least=0.5,
        ),
        ratio(
            "Two workers ÷ one, on the cores that the clients and database also use",
            rates["two"],
            rates["one"],
            unit,
        ),
        row("Processor time of a lookup, in the replica", [cost[0] for cost in costs], "ms"),
        row("The same in PostgreSQL", [cost[1] for cost in costs], "ms"),
        row(f"A replica's load from {WATCHERS} idle watchers", [busy], "% of a core"),
    ]


def _calls(replica):
    return sum(count for name, count in servers.scrape(replica).items() if name.startswith("calls_total"))


def _calls_for(replica, prompts, steps, *, watching):
    """From a new connection, with all that it asks to start and to stop."""
    before = _calls(replica)
    with patch.dict(os.environ, KVGRAFT_WATCH="on" if watching else "off"):
        registry = catalogs.connect(replica, right="read")
    with registry:
        for prompt in prompts:
            if [held for _, held in matches(registry, prompt, most=1)] != steps:
                raise AssertionError("a lookup had the wrong answer")
            time.sleep(watching / REQUESTS_A_SECOND)
    return _calls(replica) - before


def _sent(replica, registry):
    chance, long = random.Random(0), list(range(10**6, 10**6 + 4000))
    put(registry, long)
    questions = [chance.sample(range(10**5), 12) for _ in range(REQUESTS)]
    rows = []
    for name, prompts, steps in (
        ("miss", questions, []),
        ("hit one prompt", [long[:100] + q for q in questions], [25]),
    ):
        calls, without = (_calls_for(replica, prompts, steps, watching=each) for each in (True, False))
        name = f"Registry calls for {REQUESTS:,} requests that all {name}"
        rows.append(row(name, [calls], "calls", at_most=50, behind=f"{without:,.0f} with no watch"))
    service, sizes = registry.connection.catalog.service, []
    send = service.call

    def measured(request, kind, **options):
        reply = send(request, kind, **options)
        sizes.extend([reply.ByteSize()] * (kind is pb.LookupPrefixResponse))
        return reply

    with patch.object(service, "call", measured):
        matches(registry, long, most=1), matches(registry, long, most=1)
    name = "A repeated hit's reply, at 1,000 steps"
    return [*rows, row(name, sizes[1:], "bytes", at_most=2000, behind=f"{sizes[0]:,} the first time")]


def run(folder, rounds):
    with ExitStack() as stack:
        postgres, replicas, registries = stack.enter_context(servers.Postgres(folder / "postgres")), {}, {}
        for case in ((10_000, 0), (1_000_000, 0), (10_000, 1), (1_000_000, 1)):
            url, home = postgres.new_database(), folder / "{}-{}".format(*case)
            flags = ["--database", url, "--store", home / "store", "--metrics-listen", "127.0.0.1:0"]
            replicas[case] = stack.enter_context(servers.Replica(home, *flags))
            registries[case] = catalogs.connect(replicas[case])
            catalogs.fill(registries[case], url, case[0] // STEPS, shared=case[1])
        rows, large = _against_size(registries, rounds), (replicas[1_000_000, 0], registries[1_000_000, 0])
        return rows + _throughput(stack, folder, postgres, *large, rounds) + _sent(*large)
