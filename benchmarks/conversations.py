"""What stored conversations cost: a server that never hits, the bucket, and the registry."""

import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import openai
import psutil
import transformers

import kvgraft
from benchmarks import workload
from benchmarks.report import ratio
from kvgraft_worker.bench import interleave
from tests.support import outages, servers
from tests.support.artifacts import put
from tests.support.conversations import Fleet, run_turn
from tests.support.models import STEP, ids, tiny
from tests.support.turns import MadeTurns

REQUESTS, REPLY_TOKENS = 16, 16
TURN_BYTES, BATCH, WRITERS, SECONDS = 16_384, 32, 4, 5

_serial = itertools.count()


def _misses(server, requests):
    """Send new callers' chats of about 400 tokens, each as the last ends. Return first token and rate."""
    client = openai.OpenAI(base_url=server.url, api_key="none")
    words = workload.document().split()
    firsts = []
    started = time.perf_counter()
    for number in itertools.islice(_serial, requests):
        messages = [
            {"role": "user", "content": " ".join(random.Random(number % requests).sample(words, 280))}
        ]
        asked = time.perf_counter()
        chunks = client.chat.completions.create(
            model=server.model,
            messages=messages,
            user=f"user {number}",
            max_tokens=REPLY_TOKENS,
            temperature=0,
            logit_bias={"2": -100},  # So that every reply has its whole length.
            stream=True,
        )
        next(chunks)
        firsts.append(time.perf_counter() - asked)
        list(chunks)
    rate = requests / (time.perf_counter() - started)
    time.sleep(3)  # What is still to be stored must not slow the other server.
    return statistics.median(firsts), rate


def _serving(folder, rounds):
    """Each server has one thread, which leaves the registry, its database and its bucket the other core."""
    flags = ["--model", workload.MODEL, "--device", "cpu", "--threads", "1"]
    with outages.Deployment(folder) as deployment, ExitStack() as stack:
        admin = stack.enter_context(kvgraft.connect(deployment.address))
        admin.namespaces.set_conversations(True)
        on, off = (
            stack.enter_context(
                servers.ModelServer(folder / name, *flags, *more, KVGRAFT_REGISTRY=deployment.address)
            )
            for name, more in (("on", ["--conversations"]), ("off", []))
        )

        @contextmanager
        def full():
            admin.quotas.set(1)
            yield
            admin.quotas.set(None)

        states = {
            "": nullcontext,
            ", with the registry stopped": partial(deployment.broken, "registry", "stopped"),
            ", with the bucket stopped": partial(deployment.broken, "bucket", "stopped"),
            ", with the namespace full": full,
        }
        both = (("on", on), ("off", off))
        rows = []
        for state, broken in states.items():
            count = rounds if state else 3 * rounds  # Storing costs about as much as the machine drifts.
            with broken():
                arms = {
                    name: partial(_misses, server, REQUESTS // (2 if state else 1)) for name, server in both
                }
                found = interleave(arms, count)
            (first_on, rate_on), (first_off, rate_off) = (
                zip(*found[name], strict=True) for name in ("on", "off")
            )
            name = f"with `--conversations` ÷ without, when nothing hits{state}"
            rows.append(ratio(f"Requests a second {name}", rate_on, rate_off, "requests/s", at_least=0.95))
            if not state:
                rows.append(ratio(f"First token {name}", first_on, first_off, at_most=1.05))
                if (stored := len(list(admin.conversations.list()))) != REQUESTS * count:
                    raise AssertionError(f"{stored} conversations were stored")
    return rows


def _stored_bytes(folder):
    """A real chat, which moves to the other of two workers at each turn."""
    model, _, _ = workload.load()
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.MODEL)
    sentences = (sentence + "." for sentence in workload.document().split(".") if len(sentence) > 40)
    with Fleet(folder) as fleet:
        workers = [workload.worker(model, fleet.connect(), tokenizer) for _ in range(2)]
        messages = []
        for number in range(50):
            worker = workers[number % 2]
            worker.store_conversations()
            messages.append({"role": "user", "content": next(sentences)})
            prompt = worker.chat(messages)
            run_turn(worker, prompt)
            messages.append({"role": "assistant", "content": next(sentences)})
        state = sum(part.size(prompt.token_count) for part in worker.core.runner.engine.layout)
        name = "Bytes stored for a conversation of 50 turns ÷ its last turn's state"
        return ratio(name, [fleet.stored_bytes() / 1e6], [state / 1e6], "MB", at_most=1.1)


def _processor_seconds(*roots):
    """The time that some processes and their children have run, by the scheduler's exact count."""
    processes = [each for root in roots for each in (psutil.Process(root), *psutil.Process(root).children())]
    tasks = (task for each in processes for task in Path(f"/proc/{each.pid}/task").glob("*/schedstat"))
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def _work_by_turn(folder, replica, postgres_pid, rounds):
    """The processor time of the registry and its database for a turn: a lookup, a download and a commit."""
    model = tiny(num_hidden_layers=1, max_position_embeddings=1 << 14)
    early, late = [], []
    with Fleet(folder, replica.address) as fleet:
        workers = [fleet.replica(model), fleet.replica(model)]
        for round_number in range(rounds):
            segments = []
            spent = []
            for number in range(205):
                segments += [ids(STEP, number), ids(STEP, -number)]
                before = _processor_seconds(replica.pid, postgres_pid)
                result = run_turn(workers[number % 2], segments, caller=f"round {round_number}")
                spent.append(1000 * (_processor_seconds(replica.pid, postgres_pid) - before))
                if result.computed != 2 * STEP:
                    raise AssertionError(f"turn {number} was not grafted: {result.miss_reason}")
            early.append(statistics.median(spent[15:25]))
            late.append(statistics.median(spent[195:205]))
    return ratio("The registry's processor time for turn 200 ÷ for turn 20", late, early, "ms", at_most=1.5)


def _throughput(replica, rounds):
    """Both kinds of writer store 16 KiB at a time. Each turn of a batch is another caller's."""

    def commit(registry):
        put(registry, [next(_serial)] * 4, row=TURN_BYTES // 4)
        return 1

    def store(made, last):
        upload = made.upload()
        batch = [made.make(upload, f"{id(made)} {number}", last.get(number)) for number in range(BATCH)]
        if upload.commit(batch):
            raise AssertionError("turns were refused")
        last.update(enumerate(new.turn for new in batch))
        return BATCH

    def a_second(writers):
        started = time.perf_counter()

        def keep_writing(write):
            count = 0
            while time.perf_counter() < started + SECONDS:
                count += write()
            return count

        with ThreadPoolExecutor(WRITERS) as threads:
            return sum(threads.map(keep_writing, writers)) / (time.perf_counter() - started)

    with kvgraft.connect(replica.address) as registry:
        registry.namespaces.set_conversations(True)
        writers = {
            "commits": [partial(commit, registry)] * WRITERS,
            "turns": [partial(store, MadeTurns(registry, TURN_BYTES), {}) for _ in range(WRITERS)],
        }
        rates = interleave({name: partial(a_second, each) for name, each in writers.items()}, rounds)
    name = f"Turns stored a second, in batches of {BATCH} ÷ artifacts committed"
    return ratio(name, rates["turns"], rates["commits"], "a second", at_least=10)


def run(folder, rounds):
    rows = [*_serving(folder / "serving", rounds), _stored_bytes(folder / "bytes")]
    return [*rows, *_registry(folder, rounds)]


def _registry(folder, rounds):
    with workload.shared_registry(folder) as (replica, _):
        postgres_pid = int((folder / "postgres/data/postmaster.pid").read_text().split()[0])
        return [_work_by_turn(folder / "turns", replica, postgres_pid, rounds), _throughput(replica, rounds)]
