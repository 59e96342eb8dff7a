"""A seeded fault run against real servers.

Two replicas and eight clients publish, pull, delete and collect, and a reader grafts. Meanwhile processes are
killed and stopped, PostgreSQL crashes and fails over, the bucket gives 503s and cut bodies, and the files of
the reader's home are damaged. The seed fixes the faults and each client's choices. How they interleave is up
to the machine.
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
from kvgraft.base import background
from tests.support.artifacts import Made, key_of

# Of every 500 faults. The three families run side by side, and a process takes seconds to come back.
PROCESS_FAULTS = {
    "replica killed": 2, "client killed": 2, "database crashed": 2, "database failed over": 1,
    "replica stopped": 2, "client stopped": 2, "database stopped": 2, "bucket stopped": 2,
}  # fmt: skip
BUCKET_FAULTS = {"bucket gives 503": 120, "bucket cuts bodies": 120}
HOME_FAULTS = {"a file in a home damaged": 245}
KINDS = PROCESS_FAULTS | BUCKET_FAULTS | HOME_FAULTS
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


def _check(registry, journal, bucket_keys, readers_chunks):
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
    needed |= readers_chunks
    if len(bucket_keys()) != len(needed):
        violations.append(f"the bucket has {len(bucket_keys())} objects for {len(needed)} chunks")
    violations += [
        f"{finding.subject}: {finding.problem}" for finding in registry.audit(read_data=1).findings
    ]
    marks = collections.Counter(line[0] for line in lines)
    names = {"+": "published", "=": "pulled", "-": "deleted", "c": "collections", "r": "failed_and_retriable"}
    figures = {name: marks[mark] for mark, name in names.items()}
    return figures | {"checked": len(acknowledged), "swept": final.orphans, "violations": violations}


def _shuffled(family, faults, seed):
    """A family's share of the faults, with each kind at least once."""
    share = faults / sum(KINDS.values())
    kinds = [kind for kind, weight in family.items() for _ in range(max(round(weight * share), 1))]
    random.Random(seed).shuffle(kinds)
    return kinds


def _trouble_the_bucket(proxy, kinds, chance):
    for kind in kinds:
        left = proxy.fail(503 if "503" in kind else "cut", chance.choice([1, 1, 1, 2, 12]))
        while left:  # A fault counts only once requests have met it.
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.1))


def run(folder, faults, seed):
    from benchmarks.damaged_home import Reader
    from tests.support import servers
    from tests.support.proxy import Proxy

    chance, journal, numbers = random.Random(seed), folder / "journal", iter(range(1000 * seed, 10**9))
    with ExitStack() as stack:
        databases = servers.Pair(folder, stack)
        minio = stack.enter_context(servers.Minio(folder / "minio"))
        proxy, store = stack.enter_context(Proxy(minio)), minio.new_store()
        flags = [
            "--no-auth",
            "--database",
            databases.new_database(),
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

        reader = Reader(folder / "reader", address)
        clients = [spawn() for _ in range(CLIENTS)]
        stack.callback(lambda: list(map(kill, clients)))
        servers.wait_until(journal.read_text)
        kinds, in_bucket, in_home = (
            _shuffled(f, faults, seed) for f in (PROCESS_FAULTS, BUCKET_FAULTS, HOME_FAULTS)
        )
        others = [
            background.start(lambda: _trouble_the_bucket(proxy, in_bucket, random.Random(seed))),
            background.start(lambda: reader.endure(len(in_home), random.Random(seed))),
        ]
        for kind in kinds:
            time.sleep(chance.uniform(0.2, 2))
            (victim, how), index = kind.split(maxsplit=1), chance.randrange(CLIENTS)
            server = {"database": databases.servers[0], "bucket": minio}.get(victim, chance.choice(replicas))
            if how == "stopped":
                with servers.frozen((clients[index] if victim == "client" else server.process).pid):
                    time.sleep(chance.uniform(0.1, 2))
            elif how == "failed over":
                databases.fail_over()
            elif victim == "client":
                kill(clients[index])
                clients[index] = spawn()
            else:
                server.stop()
                server.start()
        for other in others:
            other.result()
        list(map(kill, clients))
        proxy.fail(None, 0)
        with kvgraft.connect(address, home=folder / "home") as registry:
            figures = _check(registry, journal, lambda: minio.keys(store), reader.chunks)
        figures["reader"] = reader.finish()
        figures["violations"] += reader.violations
        figures["violations"] += [
            f"{r.log} has a traceback" for r in replicas if "Traceback" in r.log.read_text()
        ]
    return {"faults": dict(collections.Counter([*kinds, *in_bucket, *in_home])), **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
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
