"""Every causal architecture in transformers, on a tiny config: is it grafted exactly, or refused?

With `--write`, the result replaces the table in docs/exactness.md.
"""

import tempfile
import warnings
from pathlib import Path

import transformers

import kvgraft
from kvgraft_worker import Worker
from tests.support import architectures
from tests.support.models import STEP, as_bytes, ids, reference

PAGE = Path(__file__).parents[1] / "docs/exactness.md"
# The first segment passes a restore point, and ends inside a step and inside a compressed group.
DOCUMENT, QUESTION = [ids(17 * STEP + 5), ids(STEP + 2, seed=1)], ids(7, seed=2)
PROMPTS = (
    ([*DOCUMENT, QUESTION], sum(map(len, DOCUMENT))),
    ([DOCUMENT[0][: 16 * STEP + 3], QUESTION], 16 * STEP),
    ([QUESTION, QUESTION], 0),
)


def _stock(model, prompt):
    """The logits after the prompt, and after one more token."""
    logits, cache = reference(model, prompt)
    return as_bytes(logits), as_bytes(reference(model, [[5]], cache=cache)[0])


def verdict(build, folder):
    """One of `not run by stock`, `refused`, `inexact`, `crashed` and `exact`, and the reason."""
    try:
        model = build()
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    try:
        expected = [_stock(model, prompt) for prompt, _ in PROMPTS]
    except Exception as error:
        expected, stock_error = None, f"{type(error).__name__}: {error}"
    try:
        with kvgraft.connect(Path(folder, "registry"), home=folder) as registry:
            Worker.from_transformers(build(), registry=registry, step=STEP).deposit(DOCUMENT)
            if expected is None:
                return "inexact", f"it was deposited, though stock fails: {stock_error}"
            model = build()
            worker = Worker.from_transformers(model, registry=registry, step=STEP)
            for (prompt, grafted), wanted in zip(PROMPTS, expected, strict=True):
                result = worker.prefill(prompt)
                after = reference(model, [[5]], cache=result.cache)[0]
                if (result.grafted, as_bytes(result.logits), as_bytes(after)) != (grafted, *wanted):
                    return "inexact", f"where {grafted} tokens should graft, and {result.grafted} did"
    except kvgraft.UnsupportedModel as error:
        return "refused" if expected else "not run by stock", str(error)
    except Exception as error:
        return "crashed", repr(error)
    return "exact", ""


def run(kinds=()):
    transformers.logging.set_verbosity_error()
    results = {}
    for kind in kinds or architectures.causal():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            results[kind] = verdict(lambda kind=kind: architectures.tiny_model(kind), folder)
    return results
