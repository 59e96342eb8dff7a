"""Replays two public traces through two real `vllm serve`s that batch, with kvgraft, LMCache, or neither.

    python -m benchmarks.vllm_traces DATA

DATA is as for `benchmarks.traces`. Each 8 of the traces' tokens become one token of a tiny model, so a step
of 256 becomes one of 32, which is also vLLM's block and LMCache's chunk.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import kvgraft
from benchmarks import traces, workload
from benchmarks.lmcache_server import LmcacheServer
from kvgraft.formats.keys import SigningKey
from tests.support import engines, servers
from tests.support.models import tiny, tiny_tokenizer

SCALE, STEP = 8, 32
AT_ONCE = 4
CHECK_EVERY = 50
"""So often, a request is also computed afresh, and must give much the same scores."""


@dataclass(frozen=True)
class Result:
    cached: int
    seconds: float


def _kvgraft(stack, folder, config):
    replica, _ = stack.enter_context(workload.shared_registry(folder))
    with kvgraft.connect(replica.address, home=folder / "admin") as admin:
        admin.namespaces.set_conversations(True)
    (folder / "key.pem").write_bytes(SigningKey().pem())
    config = config | {"kv-transfer-config": engines.default_transfer_config(conversations=True, step=STEP)}
    shared = {"KVGRAFT_SIGNING_KEY": str(folder / "key.pem"), "KVGRAFT_REGISTRY": replica.address}
    return lambda name: engines.VllmServer(
        folder / name, config, KVGRAFT_HOME=str(folder / name / "home"), **shared
    )


def _lmcache(stack, folder, config):
    store = stack.enter_context(
        LmcacheServer(folder / "store", STEP, gigabytes=4)
    )  # So that nothing is evicted.
    return lambda name: store.vllm(folder / name, config)


def _neither(stack, folder, config):
    return lambda name: engines.VllmServer(folder / name, config)


ARMS = {"kvgraft": _kvgraft, "LMCache": _lmcache, "neither": _neither}


def _ask(server, request, is_checked):
    """The salt keeps callers apart in vLLM's own cache too, so that no arm can beat the ideal."""
    started = time.perf_counter()
    reply = server.complete(
        request.tokens, cache_salt=request.caller.strip("[]").replace(", ", "-"), logprobs=0
    )
    seconds = time.perf_counter() - started
    if is_checked:
        fresh = server.complete(request.tokens, cache_salt=f"fresh-{started}", logprobs=0, prompt_logprobs=0)
        [ours], [theirs] = (each["choices"][0]["logprobs"]["token_logprobs"] for each in (reply, fresh))
        if abs(ours - theirs) > 1e-3:
            raise AssertionError(f"a reply had the score {ours}, and a fresh run {theirs}")
    return Result((reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0), seconds)


def _send(requests, pair):
    """Send requests in turn to two servers, a few at once. A caller waits for its reply, and then pauses."""
    results = []
    waiting = defaultdict(deque)
    for number, request in enumerate(requests):
        waiting[request.caller].append((number, request))
    due = dict.fromkeys(waiting, 0)
    running = {}
    with ThreadPoolExecutor(AT_ONCE) as threads:
        while due or running:
            ready = [caller for caller, moment in due.items() if moment <= time.monotonic()]
            if ready and len(running) < AT_ONCE:
                caller = min(ready, key=lambda each: waiting[each][0][0])
                del due[caller]
                number, request = waiting[caller].popleft()
                server = pair[(len(results) + len(running)) % 2]
                running[threads.submit(_ask, server, request, number % CHECK_EVERY == CHECK_EVERY - 1)] = (
                    request
                )
                continue
            if not running:
                time.sleep(0.01)
            for done in wait(running, 0.05, FIRST_COMPLETED).done:
                request = running.pop(done)
                results.append(done.result())
                if later := waiting[request.caller]:
                    pause = min(later[0][1].seconds - request.seconds, traces.LONGEST_PAUSE)
                    due[request.caller] = time.monotonic() + pause
    return results


def replay(requests, folder, model, arm):
    """Replay a trace, with one server killed and replaced half way. Returns the results and their seconds."""
    folder.mkdir()
    config = {"model": model, "dtype": "float32", "enforce-eager": True, "block-size": STEP}
    config |= {"kv-cache-memory-bytes": 1 << 30, "enable-prompt-tokens-details": True}
    with ExitStack() as stack:
        make = ARMS[arm](stack, folder, config)
        first, second, replacement = (
            stack.enter_context(make(name)) for name in ("first", "second", "third")
        )
        for server in (first, second, replacement):
            server.complete([5, 6], logprobs=0, prompt_logprobs=0)
        half = len(requests) // 2
        started = time.perf_counter()
        results = _send(requests[:half], (first, second))
        counts = Counter(second.counts())
        second.stop(signal.SIGKILL)
        results += _send(requests[half:], (first, replacement))
        seconds = time.perf_counter() - started
        return results, seconds, counts + Counter(first.counts()) + Counter(replacement.counts())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--requests", type=int, help="only so many of each trace")
    arguments = parser.parse_args()
    os.environ.update(servers.CREDENTIALS)
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        tiny(num_hidden_layers=1, max_position_embeddings=20_000).save_pretrained(model)
        tiny_tokenizer().save_pretrained(model)
        for name, whole in traces.both(arguments.data, SCALE).items():
            requests = whole[: arguments.requests]
            total = sum(len(request.tokens) for request in requests)
            best = traces.ideal(requests)
            print(f"{name}: {len(requests):,} requests. The ideal: {best / total:.1%}", flush=True)
            for arm in arguments.arms:
                results, seconds, counts = replay(requests, Path(scratch, f"{name[:3]}-{arm}"), model, arm)
                cached = sum(result.cached for result in results)
                first_token = statistics.median(result.seconds for result in results)
                share = f"{cached / total:.1%}, or {cached / max(best, 1):.3f} of the ideal"
                speed = f"first token in {1000 * first_token:.0f} ms; {len(results) / seconds:.1f} requests/s"
                print(f"  {arm}: {share}; {speed}", flush=True)
                if counts:
                    print(f"    {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
