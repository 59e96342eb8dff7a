"""What `kvgraft serve-model` adds to a first token, and its memory over many requests."""

import itertools
import statistics
import time

import openai
import psutil

from benchmarks import workload
from benchmarks.report import ratio
from kvgraft_worker import Worker
from tests.support import servers

PAIRS, REQUESTS, WARM = 20, 2000, 300


def _first_token(folder, rounds):
    worker = Worker.from_pretrained(workload.MODEL, device="cpu")
    system = {"role": "system", "content": workload.document()}
    stored = worker.deposit(worker.chat([system]), "doc").tokens
    chats = ([system, {"role": "user", "content": f"May I sell {n} copies?"}] for n in itertools.count(100))

    def in_process(messages):
        started = time.perf_counter()
        prompt = worker.chat(messages)
        rendered = time.perf_counter() - started
        reply = worker.generate(prompt, max_new_tokens=1)
        return rendered + reply.seconds, reply.grafted, reply.logits_sha256

    def served(messages):
        started = time.perf_counter()
        chunks = client.chat.completions.create(
            model=server.model,
            messages=messages,
            max_tokens=1,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        next(chunk for chunk in chunks if chunk.choices[0].delta.content)
        seconds, (last, usage) = time.perf_counter() - started, chunks
        return seconds, usage.usage.prompt_tokens_details.cached_tokens, last.kvgraft["logits_sha256"]

    def pair():
        messages, found = next(chats), []
        for call in (in_process, served):
            time.sleep(0.3)  # Until the other process's threads have stopped spinning.
            found.append(call(messages))
        if found[0][1:] != found[1][1:] or found[0][1] != stored:
            raise AssertionError(f"the server and the SDK differ: {found}")
        return found[0][0], found[1][0]

    with servers.ModelServer(
        folder / "first", "--model", workload.MODEL, "--device", "cpu", "--preload", "doc"
    ) as server:
        client = openai.OpenAI(base_url=server.url, api_key="none")
        ours, theirs = zip(*[pair() for _ in range(3 + PAIRS * rounds)][3:], strict=True)
    ours, theirs = ([statistics.median(s[at::rounds]) for at in range(rounds)] for s in (ours, theirs))
    return ratio("`serve-model`, first token from memory ÷ the SDK's", theirs, ours, at_most=1.05)


def _memory(folder):
    """Every prompt is new, so the memory tier is soon full. Some requests stream, fail or are abandoned."""
    flags, sizes = ["--model", workload.MODEL, "--device", "cpu"], []
    with servers.ModelServer(folder / "memory", *flags, KVGRAFT_MEMORY_CACHE_SIZE="100MB") as server:
        client, process = (
            openai.OpenAI(base_url=server.url, api_key="none"),
            psutil.Process(server.process.pid),
        )
        for number in range(REQUESTS):
            request = {
                "model": server.model,
                "messages": [{"role": "user", "content": f"{number}?"}],
                "max_tokens": 1,
            }
            try:
                reply = client.chat.completions.create(
                    **request, stream=number % 3 == 0, n=1 + (number % 50 == 1)
                )
            except openai.BadRequestError:
                continue
            if number % 3 == 0:
                list(reply) if number % 2 else reply.close()
            sizes.append(process.memory_info().rss / 1e6)
    late, early = statistics.median(sizes[-100:]), statistics.median(sizes[WARM - 100 : WARM])
    return ratio(
        f"`serve-model`, memory after {REQUESTS:,} requests ÷ after {WARM}",
        [late],
        [early],
        "MB",
        at_most=1.02,
    )


def run(folder, rounds):
    return [_first_token(folder, rounds), _memory(folder)]
