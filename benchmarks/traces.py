"""Replays two public traces through real servers, and prints the share of prompt tokens that were cached.

    python -m benchmarks.traces DATA

DATA has conversation-trace.jsonl and agent-trace.jsonl: see docs/performance.md. The traces hold no text, so
each 64 of their tokens become one token of a tiny model, and a step of 256 becomes one of 4.
"""

import argparse
import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import openai

import kvgraft
from benchmarks import workload
from kvgraft.formats.keys import SigningKey
from tests.support import servers
from tests.support.models import tiny, tiny_tokenizer

SCALE, STEP = 64, 4
LONGEST_PAUSE = 1.0
"""A caller waits as long between its requests as it did in the trace, but for at most so many seconds."""
CHECK_EVERY = 100
"""So often, a request is also computed afresh, and must give the same logits."""
ARMS = {
    "conversations": "Round-robin, with `--conversations`",
    "learning": "Round-robin, with `--learn` alone",
    "sticky": "Sticky routing, with no registry",
}


@dataclass(frozen=True)
class Request:
    seconds: float
    caller: str
    tokens: list


def _tokens(block_ids, per_block):
    """Equal ids give equal tokens. Those below 4 are the tokenizer's own."""
    digests = (hashlib.shake_256(str(each).encode()).digest(per_block) for each in block_ids)
    return [4 + byte for digest in digests for byte in digest]


def conversation_trace(path, scale=SCALE):
    """All its requests share their first block. Those that share the second too are one conversation."""
    requests = []
    for row in map(json.loads, path.read_text().splitlines()):
        tokens = _tokens(row["hash_ids"], 512 // scale)[: math.ceil(row["input_length"] / scale)]
        requests.append(Request(row["timestamp"] / 1000, str(row["hash_ids"][:2]), tokens))
    return requests


def agent_trace(path, scale=SCALE):
    """Each run is a caller, and has ids of its own. All the runs start together."""
    requests = []
    for run in map(json.loads, path.read_text().splitlines()):
        for row in run["requests"]:
            block_ids = [(run["id"], each) for each in row["hash_ids"]]
            requests.append(Request(row["t"], run["id"], _tokens(block_ids, run["block_size"] // scale)))
    return sorted(requests, key=lambda request: request.seconds)


def both(data, scale=SCALE):
    return {
        "Conversations": conversation_trace(data / "conversation-trace.jsonl", scale),
        "Coding agents": agent_trace(data / "agent-trace.jsonl", scale),
    }


def ideal(requests):
    """Count the tokens with which each prompt starts as an earlier one of its caller's did, but its last."""
    trees = defaultdict(dict)
    cached = 0
    for request in requests:
        node = trees[request.caller]
        for position, token in enumerate(request.tokens, 1):
            if token in node and position < len(request.tokens):
                cached += 1
            node = node.setdefault(token, {})
    return cached


def _start_fleet(stack, folder, model, arm):
    """Start three servers with one key, of which the last is the replacement."""
    environment = {"KVGRAFT_SIGNING_KEY": str(folder / "key.pem"), "KVGRAFT_CACHE_SIZE": "0"}
    (folder / "key.pem").write_bytes(SigningKey().pem())
    options = ["--model", model, "--step", str(STEP), "--threads", "1"]
    flags = {"conversations": ["--conversations"], "learning": ["--learn", "--learn-tokens", str(STEP)]}
    if arm != "sticky":
        replica, _ = stack.enter_context(workload.shared_registry(folder))
        environment["KVGRAFT_REGISTRY"] = replica.address
        with kvgraft.connect(replica.address, home=folder / "admin") as admin:
            admin.namespaces.set_conversations(True)
            admin.namespaces.set_learning(True)
    if arm == "learning":
        command = [sys.executable, "-m", "kvgraft_cli", "work", *options]
        own = os.environ | environment | {"KVGRAFT_HOME": str(folder / "work")}
        depositor = stack.enter_context(subprocess.Popen(command, env=own, stdout=subprocess.DEVNULL))
        stack.callback(depositor.kill)
    return [
        stack.enter_context(
            servers.ModelServer(
                folder / name, *options, *flags.get(arm, ()), KVGRAFT_HOME=str(folder / name), **environment
            )
        )
        for name in ("first", "second", "replacement")
    ]


def replay(requests, folder, model, arm):
    """Send a trace to two servers, kill one half way, and return how many prompt tokens were cached."""
    folder.mkdir()
    with ExitStack() as stack:
        fleet = _start_fleet(stack, folder, model, arm)
        clients = [openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) for server in fleet]
        last_of = {}
        homes = {}
        cached = 0
        for number, request in enumerate(requests):
            if number == len(requests) // 2:
                fleet[1].stop()
                clients[1] = clients[2]
            if request.caller in last_of:
                in_trace, here = last_of[request.caller]
                time.sleep(max(here + min(request.seconds - in_trace, LONGEST_PAUSE) - time.monotonic(), 0))
            home = homes.setdefault(request.caller, len(homes) % 2)
            complete = clients[home if arm == "sticky" else number % 2].completions.create
            fields = {"model": fleet[0].model, "max_tokens": 1, "prompt": request.tokens}
            reply = complete(**fields, extra_body={"user": request.caller})
            cached += reply.usage.prompt_tokens_details.cached_tokens
            last_of[request.caller] = request.seconds, time.monotonic()
            if number % CHECK_EVERY == CHECK_EVERY - 1:
                fresh = complete(**fields, extra_body={"kvgraft": {"fresh": True}})
                if fresh.kvgraft["logits_sha256"] != reply.kvgraft["logits_sha256"]:
                    raise AssertionError(f"request {number} did not give the logits of a fresh run")
    return cached


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--requests", type=int, help="only so many of each trace")
    arguments = parser.parse_args()
    os.environ.update(servers.CREDENTIALS)
    warnings.simplefilter("ignore", DeprecationWarning)  # The openai package deprecates its completions.
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        tiny(num_hidden_layers=1, max_position_embeddings=4096).save_pretrained(model)
        tiny_tokenizer().save_pretrained(model)
        for name, whole in both(arguments.data).items():
            requests = whole[: arguments.requests]
            total = sum(len(request.tokens) for request in requests)
            best = ideal(requests)
            print(f"{name}: {len(requests):,} requests. The ideal: {best / total:.1%}", flush=True)
            for arm in arguments.arms:
                cached = replay(requests, Path(scratch, f"{name} {arm}".replace(" ", "-")), model, arm)
                print(f"  {ARMS[arm]}: {cached / total:.1%}, or {cached / best:.3f} of the ideal", flush=True)


if __name__ == "__main__":
    main()
