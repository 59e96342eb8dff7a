"""What the connector costs a `vllm serve` that never hits, when it only reads and when it also stores."""

import itertools
import math
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import kvgraft
from benchmarks import workload
from benchmarks.report import ratio
from kvgraft_worker.bench import interleave, timed
from tests.support import engines, servers

AT_ONCE, TIMED_WAVES, PROMPT_TOKENS, REPLY_TOKENS = 4, 2, 300, 8
PAIRS_A_ROUND = 5

_serial = itertools.count()


def _wave(server):
    def ask(number):
        prompt = random.Random(number).choices(range(1000, 40_000), k=PROMPT_TOKENS)
        server.complete(
            prompt, max_tokens=REPLY_TOKENS, ignore_eos=True, vllm_xargs={"user": f"user {number}"}
        )

    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(ask, itertools.islice(_serial, AT_ONCE)))


def _requests_a_second(server):
    return TIMED_WAVES * AT_ONCE / timed(lambda: [_wave(server) for _ in range(TIMED_WAVES)])


def _while_storing(server, admin):
    """An untimed wave goes first, so that as much is stored during the timed ones as they compute."""
    before = len(list(admin.conversations.list()))
    _wave(server)
    rate = _requests_a_second(server)
    servers.wait_until(lambda: len(list(admin.conversations.list())) == before + (1 + TIMED_WAVES) * AT_ONCE)
    return rate


def _row(name, rates, baseline, at_least):
    row = ratio(f"`vllm serve`, throughput {name}", rates, baseline, "requests/s", at_least=at_least)
    ratios = [rate / without for rate, without in zip(rates, baseline, strict=True)]
    error = statistics.stdev(ratios) / math.sqrt(len(ratios))
    row["behind"] += f"; the mean of {len(ratios)} pairs is {statistics.mean(ratios):.3f} ± {2 * error:.3f}"
    return row


def run(folder, rounds):
    """Each server has one thread, which leaves the registry, its database and its bucket the other core."""
    config = {
        "model": workload.MODEL,
        "dtype": "float32",
        "kv-cache-memory-bytes": 1 << 30,
        "enforce-eager": True,
    }
    connectors = {
        "without": {},
        "reading": {"kv-transfer-config": engines.default_transfer_config()},
        "storing": {"kv-transfer-config": engines.default_transfer_config(conversations=True)},
    }
    with ExitStack() as stack:
        replica, _ = stack.enter_context(workload.shared_registry(folder))
        admin = stack.enter_context(kvgraft.connect(replica.address))
        admin.namespaces.set_conversations(True)
        without, reading, storing = (
            stack.enter_context(
                engines.VllmServer(folder / name, config | more, KVGRAFT_REGISTRY=replica.address)
            )
            for name, more in connectors.items()
        )
        arms = {
            "without": partial(_requests_a_second, without),
            "reading": partial(_requests_a_second, reading),
            "storing": partial(_while_storing, storing, admin),
        }
        interleave(arms, 1)
        rates = interleave(arms, PAIRS_A_ROUND * rounds)
        if set(reading.counts()) != {"misses:nothing stored"}:
            raise AssertionError(f"the misses were not as planned: {reading.counts()}")
    return [
        _row("on misses: with the connector ÷ without", rates["reading"], rates["without"], 0.98),
        _row(
            "when every prompt misses and is stored ÷ without the connector",
            rates["storing"],
            rates["without"],
            0.95,
        ),
    ]
