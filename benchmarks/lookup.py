"""Prefix lookups on PostgreSQL: against the size of the registry, and under many clients."""

import random
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack
from multiprocessing import get_context

import numpy as np
import psycopg

import kvgraft
from benchmarks.report import ratio, row
from kvgraft.base.digest import Digest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_worker.bench import interleave
from tests.support import servers
from tests.support.artifacts import key_of, put

STEPS, LOOKUPS, CLIENTS, SECONDS = 25, 500, 64, 4

# Rows are laid down directly, each a copy of one real artifact under other keys.
_FILL = """
CREATE TEMPORARY TABLE numbers AS SELECT generate_series(2, {count} + 1) AS n;
INSERT INTO artifacts SELECT n, namespace, sha256(('a' || n)::bytea), kind, fingerprint, opening, prompt,
    model, tokens, size, created_at, used_at, fingerprint_fields FROM artifacts, numbers;
INSERT INTO manifests SELECT n, data FROM manifests, numbers;
INSERT INTO attestations SELECT n, kind, signer, envelope FROM attestations, numbers;
INSERT INTO steps SELECT 'default', sha256((CASE WHEN s < {shared} THEN 0 ELSE n END || ' ' || s)::bytea),
    '{key}', n, true FROM numbers, generate_series(0, {steps} - 1) s;
ANALYZE
"""


def _lookup(service, key, count, shared, chance):
    """A prompt that shares from one step to all with a stored one."""
    number, held = chance.randrange(2, count + 2), chance.randint(1, STEPS)
    keys = [
        Digest.of(f"{0 if s < shared else number} {s if s < held else -s}".encode()) for s in range(STEPS)
    ]
    request = pb.LookupPrefixRequest(namespace="default", step_keys=keys, depositors=[key], replayers=[key])
    started = time.perf_counter()
    reply = service.call(request, pb.LookupPrefixResponse)
    if reply.matched_steps != held:
        raise AssertionError(f"matched {reply.matched_steps} steps of {held}")
    return time.perf_counter() - started


def _crowd(addresses, key, count, start):
    """Half the clients, each with a connection of its own. Returns the lookups that they finished."""

    def client(number):
        service, chance, done = (
            kvgraft.connect(addresses[number % len(addresses)])._connection.service,
            random.Random(),
            0,
        )
        while time.time() < start + SECONDS:
            _lookup(service, key, count, 0, chance)
            done += start <= time.time() < start + SECONDS
        return done

    with ThreadPoolExecutor(CLIENTS // 2) as pool:
        return sum(pool.map(client, range(CLIENTS // 2)))


def run(folder, rounds):
    chance, trials, replicas = random.Random(0), {}, {}
    with ExitStack() as stack:
        postgres = stack.enter_context(servers.Postgres(folder / "postgres"))

        def serve(name, url):
            flags = ["--no-auth", "--database", url, "--store", folder / url.rpartition("/")[2]]
            return stack.enter_context(servers.Replica(folder / name, *flags))

        for total, shared in ((10_000, 0), (1_000_000, 0), (10_000, 1), (1_000_000, 1)):
            url, count = postgres.new_database(), total // STEPS
            replicas[total, shared] = serve(f"{total}-{shared}", url)
            registry = kvgraft.connect(replicas[total, shared].address)
            put(registry, range(4 * STEPS))
            key, service = key_of(registry).id, registry._connection.service
            with psycopg.connect(url, autocommit=True) as db:
                db.execute(_FILL.format(count=count, shared=shared, key=key, steps=STEPS))
                db.execute("CHECKPOINT")
            trials[total, shared] = lambda a=(service, key, count, shared, chance): _lookup(*a)
        # One lookup of each in turn, so that a hiccup of the machine hits all alike.
        batches = [interleave(trials, LOOKUPS) for _ in range(rounds)]
        p99 = {name: [1000 * np.percentile(batch[name], 99) for batch in batches] for name in trials}

        first = replicas[1_000_000, 0]
        addresses = [first.address, serve("second", first.database).address]
        pool = stack.enter_context(ProcessPoolExecutor(2, get_context("spawn")))

        started = [pool.submit(_crowd, addresses, key, 1, 0) for _ in range(2)]
        wait(started)

        def rate(count):
            start = time.time() + 2
            crowds = [
                pool.submit(_crowd, addresses[:count], key, 1_000_000 // STEPS, start) for _ in range(2)
            ]
            return sum(crowd.result() for crowd in crowds) / SECONDS

        rates = interleave({1: lambda: rate(1), 2: lambda: rate(2)}, rounds)
    return [
        ratio(
            "Lookup p99, 1,000,000 steps stored ÷ 10,000",
            p99[1_000_000, 0],
            p99[10_000, 0],
            "ms",
            at_most=1.5,
        ),
        ratio(
            "The same when all share their first step", p99[1_000_000, 1], p99[10_000, 1], "ms", at_most=1.5
        ),
        row(f"Lookups with {CLIENTS} clients, one replica", rates[1], "a second"),
        row(f"Lookups with {CLIENTS} clients, two replicas on the same cores", rates[2], "a second"),
    ]
