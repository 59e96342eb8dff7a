"""The time to first token of a real `vllm serve`, cold and with the connector."""

import json
import os
import statistics

import urllib3

from benchmarks import workload
from benchmarks.report import ratio
from kvgraft.formats.schedule import DEFAULT_STEP
from kvgraft_worker.bench import interleave, timed
from tests.support import engines


def run(folder, rounds):
    _, document, question = workload.load()
    config = {"model": workload.MODEL, "dtype": "float32", "kv-cache-memory-bytes": 1 << 30}
    # vLLM's own prefix cache would answer every round but the first.
    config |= {"enforce-eager": True, "no-enable-prefix-caching": True}
    http = urllib3.PoolManager(timeout=600, retries=False)

    def first_token(server):
        body = {"model": workload.MODEL, "prompt": document + question, "max_tokens": 1, "temperature": 0}
        replies = []
        seconds = timed(
            lambda: replies.append(http.request("POST", f"{server.url}/v1/completions", json=body))
        )
        if replies[0].status != 200:
            raise RuntimeError(replies[0].data)
        return seconds

    os.chdir(folder)
    with workload.shared_registry(folder) as (replica, _):
        shared = {"KVGRAFT_REGISTRY": replica.address, "OMP_NUM_THREADS": str(os.cpu_count())}
        job = {"do": "deposit", "model": None, "options": config, "step": DEFAULT_STEP}
        engines.drive("vllm", job | {"prompts": {"document": [document]}}, **shared)
        connector = ["--kv-transfer-config", json.dumps(engines.transfer_config(deadline=60))]
        nothing_kept = {"KVGRAFT_CACHE_SIZE": "0", "KVGRAFT_MEMORY_CACHE_SIZE": "0"}
        with (
            engines.VllmServer(folder / "cold", config, **shared) as cold,
            engines.VllmServer(folder / "remote", config, *connector, **shared | nothing_kept) as remote,
            engines.VllmServer(folder / "memory", config, *connector, **shared) as memory,
        ):
            for server in (remote, memory):
                first_token(server)
            trials = {
                name: lambda server=server: statistics.median(first_token(server) for _ in range(3))
                for name, server in (("remote", remote), ("memory", memory))
            }
            seconds = interleave({"cold": lambda: first_token(cold), **trials}, rounds)
            calls, whole = 1 + 3 * rounds, len(document) // DEFAULT_STEP * DEFAULT_STEP
            for server, fetches in ((remote, calls), (memory, 1)):
                counts = server.counts()
                if (counts["grafted_tokens"], counts["fetched_bytes"] * calls) != (
                    calls * whole,
                    counts["grafted_bytes"] * fetches,
                ):
                    raise AssertionError(f"the grafts were not as planned: {counts}")
    return [
        ratio(f"`vllm serve`, first token: cold ÷ a hit from {where}", seconds["cold"], seconds[name])
        for name, where in (("remote", "gRPC and MinIO"), ("memory", "memory"))
    ]
