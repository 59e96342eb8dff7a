"""A seeded fault run against real servers.

Two replicas and eight clients publish, pull, delete and collect, and a reader grafts. Meanwhile processes are
killed and stopped, PostgreSQL crashes and fails over, and its clock jumps. The bucket gives 503s and cut
bodies, and is swapped for an empty one. Prompts are erased, and the files of the reader's home are damaged.
The seed fixes the faults and each client's choices. How they interleave is up to the machine.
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
from functools import partial
from pathlib import Path

import kvgraft
from benchmarks.erasures import Eraser, is_passing
from kvgraft.base import background
from tests.support.artifacts import Made, key_of

# Of every 500 faults. The families run side by side, and a process takes seconds to come back.
PROCESS_FAULTS = {
    "replica killed": 2, "client killed": 2, "database crashed": 2, "database failed over": 1,
    "replica stopped": 2, "client stopped": 2, "database stopped": 2, "bucket stopped": 2,
}  # fmt: skip
SERVICE_FAULTS = {"bucket gives 503": 100, "bucket cuts bodies": 100, "store away": 15, "clock jumps": 15}
ERASURES = {"prompt erased": 10}
HOME_FAULTS = {"a file in a home damaged": 245}
KINDS = PROCESS_FAULTS | SERVICE_FAULTS | ERASURES | HOME_FAULTS
CLIENTS, LEASE = 8, 5
RETENTION = timedelta(days=30)
CLOCK_ERRORS_IN_DAYS = (-400, -60, 0, 60, 400)


def artifact(registry, client, number):
    """Artifacts share prefixes, so that one client's collection meets another's upload."""
    prefix = random.Random(f"{client} {number}")
    return Made(
        [prefix.randrange(3)] * 4 * prefix.randint(1, 4) + [client, number], key_of(registry), row=4000
    )


def _identical(registry, made):
    [found] = registry.connection.resolver.resolve(made.digest)
    return all(found.source.content([chunk]) == pieces[0].tobytes() for chunk, pieces in made.content.items())


def _client(client, journal):
    """The journal gets `+` once a publish is acknowledged, and `-` before a delete is sent."""
    chance, held, registry = random.Random(client), set(), kvgraft.connect()
    with Path(journal).open("a", buffering=1) as notes:
        while True:
            number, action = chance.randrange(12), chance.random()
            made = artifact(registry, client, number)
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
                    registry.collect(unused_for=RETENTION)  # Nothing is that old.
                    notes.write("c 0 0\n")
            except Exception as error:
                notes.write("r 0 0\n" if is_passing(error) else f"! {client} {number} {error!r}\n")
            time.sleep(0.05)


def check(registry, journal, bucket_keys, others_chunks):
    """Figures, and as `violations` whatever was acknowledged and is lost, or is stored for nothing."""
    lines = [line.split(maxsplit=3) for line in journal.read_text().splitlines()]
    violations = [" ".join(line) for line in lines if line[0] == "!"]
    last = {(int(line[1]), int(line[2])): line[0] for line in lines if line[0] in "+-"}
    acknowledged = [artifact(registry, *which) for which, mark in last.items() if mark == "+"]
    registry.collect(unused_for=RETENTION)
    final = registry.collect(sweep=True, grace=timedelta(0))
    for made in acknowledged:
        try:
            if not _identical(registry, made):
                violations.append(f"{made.digest} differs")
        except kvgraft.KvgraftError as error:
            violations.append(f"{made.digest}: {error}")
    needed = others_chunks | {
        c for row in registry.artifacts() for c in registry.inspect(row.digest)[0].chunks
    }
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


def _swap_the_bucket(proxy, empty, store, chance):
    """Send the bucket's requests to an empty one, until some have met it."""
    for key in empty.keys(store):  # Presigned uploads that the last swap caught.
        empty.client.delete_object(Bucket="bucket", Key=f"{store.removeprefix('s3://bucket/')}/{key}")
    real = proxy.upstream
    proxy.upstream = empty.port
    proxy.requests.clear()
    enough = chance.choice([3, 10, 30])
    while len(proxy.requests) < enough:
        time.sleep(0.01)
    proxy.upstream = real


def _trouble_the_services(proxy, empty, store, clock, kinds, chance, done):
    """Inject faults into the bucket and the catalog's clock, and append each to `done`."""
    days = 0
    for kind in kinds:
        if kind == "store away":
            _swap_the_bucket(proxy, empty, store, chance)
        elif kind == "clock jumps":
            days = chance.choice([other for other in CLOCK_ERRORS_IN_DAYS if other != days])
            clock.be_wrong_by(days)
        else:
            left = proxy.fail(503 if "503" in kind else "cut", chance.choice([1, 1, 1, 2, 12]))
            while left:  # A fault counts only once requests have met it.
                time.sleep(0.01)
        done.append(kind)
        time.sleep(chance.uniform(0, 0.1))
    clock.be_wrong_by(0)


def run(folder, faults, seed, progress=lambda line: None):
    from benchmarks.damaged_home import Reader
    from tests.support import servers
    from tests.support.catalog_clock import CatalogClock
    from tests.support.proxy import Proxy

    chance, journal, numbers = random.Random(seed), folder / "journal", iter(range(1000 * seed, 10**9))
    with ExitStack() as stack:
        databases = servers.Pair(folder, stack)
        minio = stack.enter_context(servers.Minio(folder / "minio"))
        proxy, store = stack.enter_context(Proxy(minio)), minio.new_store()
        empty = stack.enter_context(servers.Minio(folder / "empty"))
        url = databases.new_database()
        clock = CatalogClock(url)
        flags = [
            "--no-auth",
            "--database",
            url,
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
        eraser = Eraser(
            stack.enter_context(kvgraft.connect(address, namespace="erased", home=folder / "eraser"))
        )
        clients = [spawn() for _ in range(CLIENTS)]
        stack.callback(lambda: list(map(kill, clients)))
        servers.wait_until(journal.read_text)
        kinds, in_services, erasures, in_home = (
            _shuffled(family, faults, seed)
            for family in (PROCESS_FAULTS, SERVICE_FAULTS, ERASURES, HOME_FAULTS)
        )
        done = []
        on_disk = minio.folder / "data" / store.removeprefix("s3://")
        troubling = background.start(
            lambda: _trouble_the_services(proxy, empty, store, clock, in_services, random.Random(seed), done)
        )

        def erase():
            for number in range(len(erasures)):
                # Spread over the run, so that erasures meet the other faults.
                while len(done) < number * len(in_services) / len(erasures) and not troubling.done():
                    time.sleep(0.1)
                eraser.erase_one(random.Random(f"{seed} {number}"), on_disk)
                damaged = reader.counts.total()
                progress(f"{len(done)} of {len(in_services)} service faults, {damaged} in the reader's home")

        others = [
            troubling,
            background.start(erase),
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
                # A replica does not start while its store is away.
                servers.wait_until(lambda server=server: server.start() or True, 600)
        for other in others:
            other.result()
        list(map(kill, clients))
        proxy.fail(None, 0)
        with kvgraft.connect(address, home=folder / "home") as registry:
            eraser.search(on_disk)  # Before the sweep, which would hide what an erasure had left.
            registry.collect()  # It shortens the leases that a fast clock gave.
            time.sleep(LEASE + 2)
            figures = check(registry, journal, lambda: minio.keys(store), reader.chunks)
        figures["reader"] = reader.finish()
        figures["violations"] += reader.violations + eraser.violations
        figures["violations"] += [
            f"{r.log} has a traceback" for r in replicas if "Traceback" in r.log.read_text()
        ]
    return {"faults": dict(collections.Counter([*kinds, *done, *erasures, *in_home])), **figures}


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
        result = run(Path(scratch), arguments.faults, arguments.seed, partial(print, file=sys.stderr))
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["violations"]))
