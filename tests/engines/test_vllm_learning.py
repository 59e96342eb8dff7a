"""Two servers that batch, a worker and an empty registry, with no deposit by hand."""

import json
import os
import random
import signal
import subprocess
import time
from contextlib import ExitStack

import psycopg
import pytest

import kvgraft
from kvgraft.formats import schedule
from tests.support import engines, servers, vllm_models
from tests.support.models import ids

pytestmark = pytest.mark.long

STEP = 128
SYSTEM_PROMPTS = [ids(length, seed) for seed, length in enumerate((900, 1100, 1300, 1500, 1800))]
NOT_SHARED = [
    lambda number: {},
    lambda number: {"vllm_xargs": {"user": "ada"}},
    lambda number: {"vllm_xargs": {"user": f"user {number}"}, "cache_salt": "ours"},
]


def stream(count, seed):
    chance = random.Random(seed)
    return [
        (chance.choice(SYSTEM_PROMPTS), ids(chance.randint(12, 300), 1000 * seed + n)) for n in range(count)
    ]


def catalog_bytes(url):
    with psycopg.connect(url) as db:
        tables = db.execute(
            "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1"
        ).fetchall()
        rows = [row for (name,) in tables for row in db.execute(f"SELECT * FROM {name}")]
    return b"".join(
        value if isinstance(value, bytes) else str(value).encode() for row in rows for value in row
    )


def test_the_cache_fills_itself_with_what_is_shared_and_nothing_else(tmp_path, serve, postgres, minio):
    database = postgres.new_database()
    replica = serve("--database", database, *servers.on_s3(minio))
    admin, asking, working = (replica.token({"default": right}) for right in ("admin", "learn", "write"))
    config = {
        "model": vllm_models.save("gemma3", tmp_path / "model"),
        "dtype": "float32",
        "enforce-eager": True,
    }
    config |= {"kv-cache-memory-bytes": 1 << 27, "max-model-len": 4096, "no-enable-prefix-caching": True}
    config |= {"kv-transfer-config": engines.transfer_config(step=STEP, learn=True)}
    shared = {"KVGRAFT_REGISTRY": replica.address}
    with ExitStack() as stack:
        registry = stack.enter_context(kvgraft.connect(replica.address, token=admin))
        pair = [
            stack.enter_context(engines.VllmServer(tmp_path / name, config, KVGRAFT_TOKEN=asking, **shared))
            for name in ("first", "second")
        ]

        before = catalog_bytes(database)
        for number, (system, question) in enumerate(stream(40, 1)):
            pair[0].complete([4, *system, *question], vllm_xargs={"user": f"user {number}"})
        assert catalog_bytes(database) == before and "learning is off" in pair[0].log.read_text()

        registry.namespaces.set_learning(True)
        command = [engines.python("vllm"), "-m", "kvgraft_cli", "work", "--json", "--engine", "vllm"]
        worker = subprocess.Popen(
            [*command, "--engine-config", pair[0].config],
            env=os.environ | engines.ENVIRONMENT | shared | {"KVGRAFT_TOKEN": working},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        stack.callback(worker.kill)
        assert any(line.startswith("Working") for line in worker.stderr)
        for number in range(8):  # None of these may be learned, on one server or from both.
            for seed, fields in enumerate(NOT_SHARED, 50):
                pair[number % 2].complete(ids(400, seed) + ids(20, 100 + number), **fields(number))
        requests, seen = stream(300, 2), []
        for number, (system, question) in enumerate(requests):
            if number == 100:
                early = [server.counts().get("grafted_tokens", 0) for server in pair]
            pair[number % 2].complete(system + question, vllm_xargs={"user": f"user {number}"})
            seen.append(catalog_bytes(database) if number < 60 else b"")  # Also while a prefix waits.
            time.sleep(0.05)
        grafted = [
            server.counts()["grafted_tokens"] - count for server, count in zip(pair, early, strict=True)
        ]
        share = sum(grafted) / sum(len(system) for system, _ in requests[100:])
        print(f"grafted {share:.1%} of the prefix tokens in the last 200 requests: {grafted}")
        assert min(grafted) > 0 and share >= 0.8

        worker.send_signal(signal.SIGTERM)
        deposited = [json.loads(line)["digest"] for line in worker.communicate(timeout=60)[0].splitlines()]
        assert worker.returncode == 0 and not registry.wanted.list()
        # The bucket holds only chunks, and each belongs to one of these artifacts.
        assert {row.digest for row in registry.artifacts()} == {*deposited} and not registry.collect().chunks
        stored = [registry.connection.resolver.resolve(digest)[0].segments()[0] for digest in {*deposited}]
        assert sorted(stored) == sorted(system[: len(system) // STEP * STEP] for system in SYSTEM_PROMPTS)
        catalog = b"".join(seen)
        assert any(schedule.pack_tokens(system[:8]) in catalog for system in SYSTEM_PROMPTS)
        assert not any(schedule.pack_tokens(question[:8]) in catalog for _, question in requests)
