"""Portable arithmetic against native arithmetic, stock float32 and llama.cpp, on two sizes of SmolLM2."""

import shutil
import time
from statistics import median

import torch
import transformers

import kvgraft
from benchmarks import llama, workload
from benchmarks.limits import Limits
from benchmarks.report import ratio, row
from kvgraft_worker import Worker
from kvgraft_worker.base.tiers import Tier
from kvgraft_worker.bench import interleave, timed
from kvgraft_worker.engines.portable import devices
from kvgraft_worker.engines.transformers import baseline
from tests.support.artifacts import wait_for_cache

SIZES = ("135M", "360M")
DECODED = 32


class Reader:
    """One arithmetic's worker, on a registry with MinIO, and the trials of its deposit of the document."""

    def __init__(self, name, registry, document, question, *, portable):
        self.worker = Worker.from_pretrained(name, device="cpu", registry=registry, portable=portable)
        self.runner = self.worker.core.runner
        self.runner.always_waits = True
        self.runner.engine.stop_tokens = ()
        self.weight_bytes = sum(weight.nbytes for weight in self.runner.engine.model.parameters())
        self.artifact = None
        self._document, self._question, self._hashes, self._memory = document, question, set(), Tier(1 << 62)

    def deposit(self):
        registry = self.worker.registry
        if self.artifact:
            registry.remove(self.artifact.digest)
            registry.collect()
        started = time.perf_counter()
        self.artifact = self.worker.deposit([self._document])
        return time.perf_counter() - started

    def _answer(self, tokens=1):
        """Seconds for the whole call, and until its first token."""
        self.runner.kept.forget()
        started = time.perf_counter()
        reply = self.worker.generate([self._document, self._question], max_new_tokens=tokens)
        seconds = time.perf_counter() - started
        self._hashes.add(reply.logits_sha256)
        if (reply.grafted, len(self._hashes)) != (len(self._document), 1):
            raise AssertionError(f"{reply.grafted} tokens were grafted, with the logits {self._hashes}")
        return seconds, reply.seconds

    def from_memory(self):
        self.runner.reader.memory = self._memory
        return median([self._answer()[0] for _ in range(7)][2:])

    def from_minio(self):
        registry = self.worker.registry
        self.runner.reader.memory = Tier(0)
        seconds = []
        for _ in range(4):
            shutil.rmtree(registry.connection.home.path / "cache", ignore_errors=True)
            seconds.append(self._answer()[0])
            wait_for_cache(registry)
        return median(seconds[1:])

    def decoding(self):
        self.runner.reader.memory = self._memory
        whole, first = self._answer(DECODED + 1)
        return whole - first


class Stock:
    def __init__(self, model, prompt):
        self._model, self._prompt = model, prompt

    def one_pass(self):
        started = time.perf_counter()
        _, self._token, self._cache = baseline.forward(self._model, [self._prompt])
        return time.perf_counter() - started

    def decoding(self):
        token, started = self._token, time.perf_counter()
        for _ in range(DECODED):
            token = baseline.forward(self._model, [[token]], self._cache)[1]
        seconds = time.perf_counter() - started
        self._cache.crop(-DECODED)
        return seconds


def _products(model):
    """Operations a second in the matrix kernel, for a step of 256 tokens through the model's layers."""
    kernels = devices.kernels_for([devices.CPU])
    matrices = [weight.detach() for weight in model.model.layers.parameters() if weight.ndim == 2]
    inputs = {matrix.shape[1]: torch.randn(256, matrix.shape[1]) for matrix in matrices}

    def step():
        for matrix in matrices:
            kernels.linear(inputs[matrix.shape[1]], matrix)

    return 2 * 256 * sum(matrix.numel() for matrix in matrices) / min(timed(step) for _ in range(3))


def _rows(size, folder, registry, rounds):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    model, document, question = workload.load(name=name)
    native, portable = (Reader(name, registry, document, question, portable=each) for each in (False, True))
    native.deposit()
    stock, limits = Stock(model, document + question), Limits(folder, torch.get_num_threads())
    flags = ("--cache-ram", 0, "--slot-save-path", folder)
    with llama.llama_server(folder, model, *flags, kind="F16") as post:

        def peer_decoding():
            reply = post(
                "/completion",
                prompt=document + question,
                n_predict=DECODED + 1,
                ignore_eos=True,
                temperature=0,
            )
            return reply["timings"]["predicted_ms"] / 1000

        peer = llama.slot_trials(post, document, question)
        found = interleave(
            {"one pass": stock.one_pass, "deposit": portable.deposit, "peer": peer.pop("fresh")}, rounds
        )
        quick = {
            "native memory": native.from_memory,
            "memory": portable.from_memory,
            "native minio": native.from_minio,
            "minio": portable.from_minio,
            **peer,
            "stock decoding": stock.decoding,
            "decoding": portable.decoding,
            "peer decoding": peer_decoding,
            "peak": limits.operations_a_second,
            "products": lambda: _products(portable.runner.engine.model),
            "bandwidth": limits.bytes_a_second,
        }
        found |= interleave(quick, 2 * rounds - 1)

    def compared(what, above, below, **target):
        return ratio(f"{size}, {what}", found[above], found[below], **target)

    def share(what, parts, wholes, unit="", **target):
        behind = f"{median(parts) / 1e9:.3g} ÷ {median(wholes) / 1e9:.3g} {unit}"
        shares = [100 * part / whole for part, whole in zip(parts, wholes, strict=True)]
        return row(f"{size}, {what}", shares, "%", behind=behind, **target)

    state = [
        sum(chunk.size for step in each.artifact.state.steps for chunk in step.parts[0])
        for each in (portable, native)
    ]
    read = [DECODED * (portable.weight_bytes + state[0]) / seconds for seconds in found["decoding"]]
    return [
        compared("portable deposit ÷ stock float32 in one pass", "deposit", "one pass", at_most=1),
        compared("llama.cpp's prefill ÷ the same", "peer", "one pass"),
        compared("first token from memory: native ÷ portable", "native memory", "memory", at_least=1.5),
        compared("native ÷ llama.cpp's, from its slot in memory", "native memory", "held"),
        compared("first token from MinIO: native ÷ portable", "native minio", "minio", at_least=1.7),
        compared("native ÷ llama.cpp's, from its slot's file", "native minio", "restore"),
        compared("portable decoding speed ÷ stock float32", "stock decoding", "decoding", at_least=1.5),
        compared("llama.cpp's decoding speed ÷ the same", "stock decoding", "peer decoding"),
        share("bytes of state, portable ÷ native", state[:1], state[1:], "GB", at_most=50),
        share("llama.cpp's slot file ÷ the same", [(folder / "slot").stat().st_size], state[1:], "GB"),
        share(
            "memory for the weights, portable ÷ native",
            [portable.weight_bytes],
            [native.weight_bytes],
            "GB",
            at_most=50,
        ),
        share("the matrix kernel's share of the peak", found["products"], found["peak"], "GFLOP/s"),
        share("decoding's share of the memory bandwidth", read, found["bandwidth"], "GB/s"),
    ]


def run(folder, rounds):
    transformers.logging.set_verbosity_error()
    with workload.shared_registry(folder) as (replica, _), kvgraft.connect(replica.address) as registry:
        return [result for size in SIZES for result in _rows(size, folder, registry, rounds)]
