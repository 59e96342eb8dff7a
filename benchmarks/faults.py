"""A seeded fault run against real servers.

Two replicas and eight clients publish, pull, delete and collect, while replicas and clients are killed,
PostgreSQL crashes, and the bucket gives 503s and cut bodies. The seed fixes the faults and each client's
choices. How they interleave is up to the machine.
"""

import argparse
import collections
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import kvgraft
from tests.support.artifacts import Made, key_of

KINDS = ("replica killed", "client killed", "database crashed", "bucket gives 503", "bucket cuts bodies")
CLIENTS, LEASE = 8, 5


def _artifact(registry, client, number):
    """Artifacts share prefixes, so that one client's collection meets another's upload."""
    prefix = random.Random(f"{client} {number}")
    return Made(
        [prefix.randrange(3)] * 4 * prefix.randint(1, 4) + [client, number], key_of(registry), row=4000
    )


def _identical(registry, made):
    [found] = registry._connection.resolve(made.digest)
    return all(found.source.content([chunk]) == pieces[0].tobytes() for chunk, pieces in made.content.items())


def _client(client, journal):
    """The journal gets `+` once a publish is acknowledged, and `-` before a delete is sent."""
    chance, held, registry = random.Random(client), set(), kvgraft.connect()
    with Path(journal).open("a", buffering=1) as notes:
        while True:
            number, action = chance.randrange(12), chance.random()
            made = _artifact(registry, client, number)
            try:
                if number not in held:
                    made.publish(registry, f"doc-{client}:{number}")
                    held.add(number)
                    notes.write(f"+ {client} {number}\n")
                elif action < 0.4:
                    notes.write(f"{'=' if _identical(registry, made) else '!'} {client} {number}\n")
                elif action < 0.8:
                    held.remove(number)
                    notes.write(f"- {client} {number}\n")
                    with suppress(kvgraft.NotFound):  # The first of two attempts may have arrived.
                        registry.remove(made.digest)
                else:
                    registry.collect()
                    notes.write("c 0 0\n")
            except (kvgraft.Unreachable, kvgraft.Conflict):
                notes.write("r 0 0\n")
            except Exception as error:
                notes.write(f"! {client} {number} {error!r}\n")
            time.sleep(0.05)


def _check(registry, journal, bucket_keys):
    lines = [line.split(maxsplit=3) for line in journal.read_text().splitlines()]
    violations = [" ".join(line) for line in lines if line[0] == "!"]
    last = {(int(line[1]), int(line[2])): line[0] for line in lines if line[0] in "+-"}
    acknowledged = [_artifact(registry, *which) for which, mark in last.items() if mark == "+"]
    time.sleep(LEASE + 1)
    final = registry.collect(sweep=True, grace=timedelta(0))
    for made in acknowledged:
        try:
            if not _identical(registry, made):
                violations.append(f"{made.digest} differs")
        except kvgraft.KvgraftError as error:
            violations.append(f"{made.digest}: {error}")
    needed = {chunk for row in registry.artifacts() for chunk in registry.verify(row.digest)[0].chunks}
    if len(bucket_keys()) != len(needed):
        violations.append(f"the bucket has {len(bucket_keys())} objects for {len(needed)} chunks")
    violations += [
        f"{finding.subject}: {finding.problem}" for finding in registry.audit(read_data=1).findings
    ]
    marks = collections.Counter(line[0] for line in lines)
    names = {"+": "published", "=": "pulled", "-": "deleted", "c": "collections", "r": "failed_and_retriable"}
    figures = {name: marks[mark] for mark, name in names.items()}
    return figures | {"checked": len(acknowledged), "swept": final.orphans, "violations": violations}


def run(folder, faults, seed):
    from tests.support import servers
    from tests.support.proxy import Proxy

    chance, journal, numbers = random.Random(seed), folder / "journal", iter(range(1000 * seed, 10**9))
    with ExitStack() as stack:
        postgres = stack.enter_context(servers.Postgres(folder / "postgres"))
        minio = stack.enter_context(servers.Minio(folder / "minio"))
        proxy, store = stack.enter_context(Proxy(minio)), minio.new_store()
        flags = [
            "--no-auth",
            "--database",
            postgres.url(),
            *servers.on_s3(minio, store, proxy.endpoint),
            "--lease",
            f"{LEASE}s",
        ]
        replicas = [stack.enter_context(servers.Replica(folder / f"replica{n}", *flags)) for n in range(2)]
        address = f"{replicas[0].address},{replicas[1].address.removeprefix('grpc://')}"
        environment = {
            **os.environ,
            "KVGRAFT_HOME": str(folder / "home"),
            "KVGRAFT_REGISTRY": address,
            "GRPC_VERBOSITY": "NONE",
        }

        def spawn():
            command = [
                sys.executable,
                "-m",
                "benchmarks.faults",
                "--client",
                str(next(numbers)),
                str(journal),
            ]
            return subprocess.Popen(command, env=environment, cwd=servers.ROOT)

        def kill(client):
            client.kill()
            client.wait()

        clients = [spawn() for _ in range(CLIENTS)]
        stack.callback(lambda: list(map(kill, clients)))
        servers.wait_until(journal.read_text)
        kinds = [KINDS[n % len(KINDS)] for n in range(faults)]
        chance.shuffle(kinds)
        for kind in kinds:
            time.sleep(chance.uniform(0.1, 0.7))
            if kind == "client killed":
                index = chance.randrange(CLIENTS)
                kill(clients[index])
                clients[index] = spawn()
            elif kind.startswith("bucket"):
                proxy.fail(503 if "503" in kind else "cut", chance.randint(1, 12))
            else:
                server = postgres if kind == "database crashed" else chance.choice(replicas)
                server.stop()
                server.start()
        list(map(kill, clients))
        proxy.fail(None, 0)
        with kvgraft.connect(address, home=folder / "home") as registry:
            figures = _check(registry, journal, lambda: minio.keys(store))
        figures["violations"] += [
            f"{r.log} has a traceback" for r in replicas if "Traceback" in r.log.read_text()
        ]
    return {"faults": dict(collections.Counter(kinds)), **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--client", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.client:
        _client(int(arguments.client[0]), arguments.client[1])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the servers and clients stop too.
    with tempfile.TemporaryDirectory() as scratch:
        result = run(Path(scratch), arguments.faults, arguments.seed)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["violations"]))
