"""The command `bench`."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

import kvgraft
from kvgraft import InvalidInput
from kvgraft.base import documents, units
from kvgraft_cli.common import inputs, model_options, options, output
from kvgraft_cli.models import demo

_LABELS = {
    "one pass": "stock, one pass",
    "stepped": "stock, stepped",
    "portable": "fresh, portable",
    "disk": "graft from disk",
    "copied": "graft from memory, by prefill",
    "memory": "graft from memory, by generate",
    "memory, 1 token": "the same, 1-token question",
    "device": "graft from the device",
}


@options.grouped
def bench(
    choice: model_options.ModelChoice,
    document: Annotated[str | None, Option(metavar="FILE", help="Default: a sample, repeated.")] = None,
    tokens: Annotated[
        int | None, Option(min=1, help="The document's length. Default: its own, or 4,096.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="How often to measure each row.")] = 3,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Read only the model's config.json, and make up the rest.")
    ] = False,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Measure the time to first token on this machine, and check that grafts are exact."""
    from kvgraft_worker import bench as measure
    from kvgraft_worker import is_gguf

    if is_gguf(choice.model):
        raise InvalidInput(
            "bench compares with stock transformers, so it takes no GGUF file: use `ask --check`"
        )
    if random_weights and document:
        raise InvalidInput(
            "--random-weights loads no tokenizer: give a length with --tokens, not a --document"
        )
    if random_weights:
        text = None
    elif document is None:
        text = demo.handbook()
    else:
        text = "".join(documents.as_segments(inputs.read([document], encoding)))
    with (
        tempfile.TemporaryDirectory(prefix="kvgraft-bench-") as home,
        kvgraft.connect(Path(home, "registry"), home=home) as registry,
    ):
        if random_weights:
            model_options.announce(choice.model)
            worker = measure.with_random_weights(choice.model, registry=registry, **choice.settings())
        else:
            worker = choice.load(registry)
        with output.progress("Measuring") as progress:
            facts = measure.first_token(worker, text, tokens, rounds, progress, whole=bool(document))

    rows = [("", "first token", "lowest to highest", "fresh / this")]
    for name, row in facts["rows"].items():
        seconds = row["seconds"]
        spread = f"{seconds['low']:.3f} to {seconds['high']:.3f}"
        rows.append((_LABELS[name], f"{seconds['median']:.3f} s", spread, f"{row['speedup']['median']:.1f}x"))
    state = units.spell_size(facts["size"])
    about = f"{facts['tokens']:,} tokens ({state} of state) and a question of {facts['question_tokens']}"
    reference = "a fresh computation" if choice.portable else "stock transformers on the same schedule"
    verdict = f"Every graft gave the logits of {reference}, byte for byte."
    output.report(as_json, facts | {"exact": True}, f"{about}\n\n{output.table(rows)}\n\n{verdict}")
