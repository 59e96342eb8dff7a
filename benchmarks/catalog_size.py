"""What a long log and a great many artifacts cost, on PostgreSQL."""

import itertools
import shutil
import time
from contextlib import ExitStack
from unittest.mock import patch

import kvgraft
from benchmarks import catalogs
from benchmarks.report import ratio, row
from kvgraft.connection import log_reader
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_worker.bench import interleave
from tests.support import servers
from tests.support.artifacts import Made, key_of, put, search

TRIALS, REVOCATIONS = 7, 100


def _timed(work):
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def _medians(trials, rounds):
    batches = [interleave(trials, TRIALS) for _ in range(rounds)]
    return {name: [sorted(batch[name])[TRIALS // 2] for batch in batches] for name in trials}


def _log(serve, folder, rounds):
    trials, homes = {}, itertools.count()
    for size in (1000, 1_000_000):
        replica = serve()
        registry, token = catalogs.connect(replica), replica.token({"default": "read"})
        put(registry, range(100))
        catalogs.grow_log(replica.database, size, REVOCATIONS if size > 1000 else 1)

        def first_graft(address=replica.address, token=token, policy=registry.connection.home.policy_path):
            """All but the model's part, which would only hide the difference."""
            (home := folder / f"home-{next(homes)}").mkdir()
            shutil.copy(policy, home)
            started = time.perf_counter()
            with kvgraft.connect(address, token=token, home=home) as new:
                found = next(iter(search(new, range(100)))).resolved
                found.source.check_all(found.artifact.chunks)
                return 1000 * (time.perf_counter() - started)

        trials[size] = first_graft
    times = _medians(trials, rounds)
    with patch.object(log_reader, "_LONGEST_FIRST_WALK", 10**9):
        every_leaf = first_graft()
    registry.log.checkpoint()
    return [
        ratio(
            "A new client's first graft, at 1,000,000 log entries ÷ at 1,000",
            times[1_000_000],
            times[1000],
            "ms",
            at_most=3,
        ),
        row("The same graft if it reads every leaf", [every_leaf / 1000], "s"),
        row("An audit of a small namespace, at 1,000,000 log entries", [_timed(registry.audit) / 1000], "s"),
    ]


def _artifacts(serve, rounds):
    trials, prompts = {}, itertools.count(1000, 100)
    for count in (10_000, 1_000_000):
        replica = serve()
        registry = catalogs.connect(replica)
        catalogs.fill(registry, replica.database, count, steps=1, whole=True)
        middle = pb.ListArtifactsRequest(namespace="default", page_token=str(count // 2))

        def page(service=registry.connection.catalog.service, request=middle):
            return _timed(lambda: service.call(request, pb.ListArtifactsResponse).artifacts[199])

        def commit(registry=registry):
            made = Made(range(first := next(prompts), first + 100), key_of(registry))
            with registry.connection.publisher.upload("default") as upload:
                upload.send(made.artifact.chunks, made.load)
                return _timed(lambda: upload.commit(made.artifact))

        trials |= {("page", count): page, ("commit", count): commit}
    times = _medians(trials, rounds)
    names = {"page": "A page of `ls`", "commit": "A commit of 25 steps"}
    return [
        ratio(
            f"{name}, at 1,000,000 artifacts ÷ at 10,000",
            times[key, 1_000_000],
            times[key, 10_000],
            "ms",
            at_most=2,
        )
        for key, name in names.items()
    ]


def _space(serve, postgres):
    replica = serve()
    registry, size = (
        catalogs.connect(replica),
        f"SELECT pg_database_size('{replica.database.rpartition('/')[2]}')",
    )
    [before] = postgres.sql(size)
    for number in range(200):
        put(registry, range(100 * number, 100 * number + 100), f"doc:{number}")
    return row(
        "The database's size for each stored step of one chunk",
        [(postgres.sql(size)[0] - before) / 5000],
        "bytes",
    )


def run(folder, rounds):
    with ExitStack() as stack:
        postgres, numbers = stack.enter_context(servers.Postgres(folder / "postgres")), itertools.count()

        def serve():
            flags = ["--database", postgres.new_database()]
            return stack.enter_context(servers.Replica(folder / f"replica-{next(numbers)}", *flags))

        return [*_log(serve, folder, rounds), *_artifacts(serve, rounds), _space(serve, postgres)]
