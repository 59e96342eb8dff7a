"""A real `vllm serve` with the connector, against one with its own prefix cache and one with no cache."""

import itertools
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import workload
from benchmarks.report import ratio
from kvgraft.formats.schedule import DEFAULT_STEP
from kvgraft_worker.bench import interleave, timed
from tests.support import engines

_serial = itertools.count(1000)


def _first_token(server, prompt, whole):
    """A new token after the stored steps, so that vLLM's own cache saves those steps and no more."""
    return timed(lambda: server.complete([*prompt[:whole], next(_serial), *prompt[whole + 1 :]]))


def _longest_gap(server, other_request):
    """Between the tokens of one reply, while another request is served."""
    reply = server.complete([next(_serial)], max_tokens=4000, ignore_eos=True, stream=True, logprobs=0)
    times, other = [], None
    with ThreadPoolExecutor(1) as thread:
        for _ in (line for line in reply if line.startswith(b"data:")):
            times.append(time.perf_counter())
            if other and other.done():
                break
            if len(times) == 5:
                other = thread.submit(other_request, server)
        reply.close()
    other.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times[4:]))


def _require_grafts(server, calls, whole, fetches):
    counts = server.counts()
    expected = calls * whole, counts["grafted_bytes"] * fetches
    if (counts["grafted_tokens"], counts["fetched_bytes"] * calls) != expected:
        raise AssertionError(f"the grafts were not as planned: {counts}")


def run(folder, rounds):
    _, document, question = workload.load()
    whole = len(document) // DEFAULT_STEP * DEFAULT_STEP
    first_token = partial(_first_token, prompt=document + question, whole=whole)
    caching = {"model": workload.MODEL, "dtype": "float32", "kv-cache-memory-bytes": 1 << 30}
    caching |= {"enforce-eager": True}
    config = caching | {"no-enable-prefix-caching": True}  # It would answer every round but the first.

    def typical(server):
        return statistics.median(first_token(server) for _ in range(3))

    os.chdir(folder)
    with workload.shared_registry(folder) as (replica, _):
        shared = {"KVGRAFT_REGISTRY": replica.address, "OMP_NUM_THREADS": str(os.cpu_count())}
        job = {"do": "deposit", "model": None, "options": config, "step": DEFAULT_STEP}
        engines.drive("vllm", job | {"prompts": {"document": [document]}}, **shared)
        connector = ["--kv-transfer-config", json.dumps(engines.transfer_config(deadline=60))]
        nothing_kept = {"KVGRAFT_CACHE_SIZE": "0", "KVGRAFT_MEMORY_CACHE_SIZE": "0"}
        with (
            engines.VllmServer(folder / "cold", config, **shared) as cold,
            engines.VllmServer(folder / "own", caching, **shared) as own,
            engines.VllmServer(folder / "remote", config, *connector, **shared | nothing_kept) as remote,
            engines.VllmServer(folder / "memory", config, *connector, **shared) as memory,
        ):
            warm = {"own": own, "remote": remote, "memory": memory}
            for server in warm.values():
                first_token(server)
            trials = {name: partial(typical, server) for name, server in warm.items()}
            seconds = interleave({"cold": partial(first_token, cold), **trials}, rounds)
            gaps = interleave(
                {n: partial(_longest_gap, warm[n], first_token) for n in ("own", "remote")}, rounds
            )
            _require_grafts(remote, 1 + 4 * rounds, whole, 1 + 4 * rounds)
            _require_grafts(memory, 1 + 3 * rounds, whole, 1)
    name, own_cache = "`vllm serve`", "a hit in vLLM's own cache"
    return [
        ratio(f"{name}, first token: cold ÷ a hit from gRPC and MinIO", seconds["cold"], seconds["remote"]),
        ratio(f"{name}, first token: cold ÷ a hit from memory", seconds["cold"], seconds["memory"]),
        ratio(
            f"{name}, first token: from MinIO ÷ {own_cache}", seconds["remote"], seconds["own"], at_most=1.15
        ),
        ratio(f"{name}, first token: from memory ÷ {own_cache}", seconds["memory"], seconds["own"]),
        ratio(
            f"{name}, another request's longest gap between tokens: during a graft ÷ during {own_cache}",
            gaps["remote"],
            gaps["own"],
            at_most=2,
        ),
    ]
