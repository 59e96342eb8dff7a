"""How far portable arithmetic and stock bfloat16 each lie from stock float32, on real prompts.

The figure is the Kullback-Leibler divergence of the next token's distribution, at the prompt's end and along
float32's own greedy reply.
"""

import argparse
import tempfile
from statistics import mean

import torch
import transformers

import kvgraft
from benchmarks import questions, workload
from kvgraft_worker import Worker
from kvgraft_worker.engines.transformers import baseline

PROMPTS, POSITIONS = 50, 8


def prompts(folder, tokenizer):
    """A chat for each of XQuAD's first paragraphs of each article, and then its second ones."""
    articles = questions.records(folder, "xquad", None)
    paragraphs = [article["paragraphs"][at] for at in range(3) for article in articles][:PROMPTS]
    for paragraph in paragraphs:
        content = f"{paragraph['text']}\n\n{paragraph['questions'][0]['question']}"
        yield tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )["input_ids"]


def stock_logits(model, prompt, reply):
    """The logits at each position. An empty `reply` is filled greedily."""
    found, cache = [], None
    for position in range(POSITIONS):
        logits, best, cache = baseline.forward(model, [[reply[position - 1]] if position else prompt], cache)
        found.append(logits.native)
        if len(reply) == position:
            reply.append(best)
    return torch.stack(found)


def portable_logits(worker, prompt, reply):
    with worker.core.runner.working():
        context = worker.core.runner.open(len(prompt) + POSITIONS)
        return torch.stack(
            [context.run(tokens).native for tokens in [prompt, *([token] for token in reply[:-1])]]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder with xquad.jsonl")
    folder = parser.parse_args().data
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.MODEL)
    wide, narrow = (workload.load(dtype)[0] for dtype in ("float32", "bfloat16"))
    divergences, agreements = {"portable": [], "stock bfloat16": []}, {"portable": [], "stock bfloat16": []}
    with tempfile.TemporaryDirectory() as home, kvgraft.connect(home=home) as registry:
        worker = Worker.from_pretrained(workload.MODEL, registry=registry, device="cpu", portable=True)
        for prompt in prompts(folder, tokenizer):
            reply = []
            truth = stock_logits(wide, prompt, reply).double().log_softmax(1)
            others = portable_logits(worker, prompt, reply), stock_logits(narrow, prompt, reply)
            for name, logits in zip(divergences, others, strict=True):
                divergences[name].append(
                    float((truth.exp() * (truth - logits.double().log_softmax(1))).sum(1).mean())
                )
                agreements[name] += (logits.argmax(1) == truth.argmax(1)).tolist()
    for name, found in divergences.items():
        same = f"{sum(agreements[name])} of {len(agreements[name])}"
        print(f"{name}: mean {mean(found):.1e}, worst prompt {max(found):.1e}, the same best token in {same}")
    nearer = sum(ours <= theirs for ours, theirs in zip(*divergences.values(), strict=True))
    print(f"portable is at least as near on {nearer} of {len(found)} prompts")
    raise SystemExit(mean(divergences["portable"]) > mean(divergences["stock bfloat16"]))


if __name__ == "__main__":
    main()
