"""What the defaults for CUDA should rest on: the time of each step size, and what the mask costs."""

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu import shapes
from benchmarks.report import row
from kvgraft.base.digest import Digest
from kvgraft.formats import schedule
from kvgraft_worker.bench import timed
from kvgraft_worker.engines.transformers.engine import TransformersEngine

GOOD_ENOUGH = 1.1
"""A smaller step shares more between prompts, so the smallest wins that is this close to the fastest."""


def _without_the_mask(model, rows, count):
    """One layer's attention with stock's explicit mask, and with a causal kernel that needs none."""
    shape = (1, model.config.num_attention_heads, count, model.config.head_dim)
    query, key, value = (torch.randn(shape, dtype=model.dtype, device=model.device) for _ in range(3))
    explicit = torch.ones(rows, count, dtype=torch.bool, device=model.device).tril(count - rows)[None, None]

    def attend(mask):
        return scaled_dot_product_attention(query[:, :, -rows:], key, value, mask)

    masks = {"with": explicit, "without": causal_lower_right(rows, count)}
    seconds = {
        name: min(timed(lambda m=m: attend(m).sum().item()) for _ in range(5)) for name, m in masks.items()
    }
    return {"rows": rows, "equal_bits": torch.equal(*map(attend, masks.values())), "seconds": seconds}


def run(name, tiny):
    """The largest step comes first, since small ones have many shapes and may use up the time."""
    model, count, times = shapes.build(name, tiny), shapes.tokens(tiny), {}
    engine, document = TransformersEngine(model), [n % 300 for n in range(count)]
    facts = {
        "rows": [],
        "mask": [_without_the_mask(model, rows, count) for rows in (14, count // shapes.STEPS)],
    }

    def miss(step):
        *steps, last = schedule.plan(Digest.of(b""), [document], step)

        def compute():
            context = engine.open(count)
            for earlier in steps:
                context.advance(earlier.tokens)
            context.run(last.tokens).digest()

        return timed(compute)

    with engine.working():
        engine.describe()
        for step in (count >> shift for shift in range(3, 8)):
            cold, times[step] = (
                miss(step),
                miss(step),
            )  # The first run of a shape chooses and checks its kernels.
            behind = f"{cold:.3g} s the first time"
            facts["rows"].append(row(f"A miss in steps of {step:,}", [times[step]], "s", behind=behind))
            facts["best_step"] = min(
                s for s, warm in times.items() if warm <= GOOD_ENOUGH * min(times.values())
            )
            yield facts
