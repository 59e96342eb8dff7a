"""Real models, across processes: does a graft give the logits of stock transformers?

One process deposits a document. A second grafts it for each question. This one runs stock transformers
on the same schedule, with no kvgraft code. The control takes state that was computed at another
position, and re-rotates its keys into place.
"""

import argparse
import copy
import hashlib
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from transformers.models.llama.modeling_llama import rotate_half

import kvgraft
from benchmarks import workload
from kvgraft_cli.models import demo
from kvgraft_worker import Worker

MODELS = (workload.MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct")
STEP, NEW_TOKENS, OFFSET = 256, 16, 256

_TOPICS = ("probation", "opening hours", "quarantine", "germination tests", "fees", "holidays", "safety",
           "gifts", "the cold store", "complaints")  # fmt: skip
_FORMS = ("What does it say about {}?", "{}?", "Explain the rules on {} to a child, in one sentence.",
          "Is there any exception on {}, and who may rely on it?", "Quote a line on {}.")  # fmt: skip
QUESTIONS = [form.format(topic) for topic in _TOPICS for form in _FORMS]


def _worker(name, home):
    return Worker.from_pretrained(name, device="cpu", registry=kvgraft.connect(f"{home}/registry", home=home))


def _deposit(name, home, system):
    worker = _worker(name, home)
    return worker.deposit(worker.chat([system])).tokens


def _graft(name, home, system, questions):
    worker = _worker(name, home)
    prompts = [worker.chat([system, {"role": "user", "content": question}]) for question in questions]
    replies = [worker.generate(prompt, max_new_tokens=NEW_TOKENS) for prompt in prompts]
    return [
        (p.segments, r.grafted, r.logits.numpy(), r.token_ids) for p, r in zip(prompts, replies, strict=True)
    ]


def _in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _run(model, cache, tokens, offset=0):
    for start in range(0, len(tokens), STEP):
        step = torch.tensor([tokens[start : start + STEP]])
        moved = {"position_ids": torch.arange(step.shape[1])[None] + start + offset} if offset else {}
        logits = model(step, cache=cache, logits_to_keep=1, **moved).logits[0, -1]
    return logits


def _answer(model, cache, question):
    cache = copy.deepcopy(cache)
    first = logits = _run(model, cache, question)
    reply = []
    while len(reply) < NEW_TOKENS and (token := int(logits.argmax())) != model.config.eos_token_id:
        reply.append(token)
        logits = _run(model, cache, [token])
    return first, reply


def _moved(model, context):
    """The context's state, computed OFFSET positions later and rotated back."""
    cache = transformers.DynamicCache(config=model.config)
    _run(model, cache, context, OFFSET)
    cos, sin = model.model.rotary_emb(cache.layers[0].keys, torch.tensor([[-OFFSET]]))
    for layer in cache.layers:
        layer.keys = layer.keys * cos + rotate_half(layer.keys) * sin
    return cache


def _compare(answers, expected):
    def sha256(logits):
        return hashlib.sha256(logits.numpy().tobytes()).digest()

    def kl(p, q):
        p, q = p.double().log_softmax(0), q.double().log_softmax(0)
        return float((p.exp() * (p - q)).sum())

    pairs = list(zip(answers, expected, strict=True))
    return {
        "equal_hashes": sum(sha256(a[0]) == sha256(e[0]) for a, e in pairs),
        "equal_texts": sum(a[1] == e[1] for a, e in pairs),
        "largest_kl": max(kl(e[0], a[0]) for a, e in pairs),
        "largest_difference": max(float((a[0] - e[0]).abs().max()) for a, e in pairs),
    }


@torch.no_grad()
def measure(name, characters=None, questions=50):
    text = demo.handbook()[:characters]
    system = {"role": "system", "content": text}
    with tempfile.TemporaryDirectory() as home:
        tokens = _in_a_new_process(_deposit, name, home, system)
        grafts = _in_a_new_process(_graft, name, home, system, QUESTIONS[:questions])
    if any(grafted != tokens for _, grafted, _, _ in grafts):
        raise AssertionError("a question did not graft the whole document")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    context, asked = grafts[0][0][0], [segments[1] for segments, *_ in grafts]
    cache = transformers.DynamicCache(config=model.config)
    _run(model, cache, context)
    expected, moved = [_answer(model, cache, question) for question in asked], _moved(model, context)
    return {
        "model": name,
        "tokens": tokens,
        "questions": len(asked),
        **_compare([(torch.from_numpy(logits), reply) for _, _, logits, reply in grafts], expected),
        "moved": _compare([_answer(model, moved, question) for question in asked], expected),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    for name in parser.parse_args().models:
        print(json.dumps(measure(name)), flush=True)
