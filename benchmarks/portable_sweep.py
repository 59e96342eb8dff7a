"""Every causal architecture in transformers, on a tiny config: is it portable, or refused?

Each model is deposited here, and grafted by a second process that stands for another machine: it has plain C
kernels, torch's scalar code and three threads. With `--write`, the result replaces the table in
docs/portable.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from torch.overrides import TorchFunctionMode

import kvgraft
from benchmarks.sweep import quiet_and_offline, write_table
from kvgraft_worker import Worker
from kvgraft_worker.engines.portable.kernels import NotPortable
from tests.support import architectures
from tests.support.models import STEP, ids, reference

PAGE = Path(__file__).parents[1] / "docs/portable.md"
ANOTHER_MACHINE = dict(KVGRAFT_INSTRUCTIONS="plain", ATEN_CPU_CAPABILITY="default", OMP_NUM_THREADS="3")
DOCUMENT, QUESTION = [ids(3 * STEP + 5)], ids(7, seed=2)
MOST_ERROR = 1e-3
"""Of the logits against stock float32's, as a share of the largest."""
SOUND = ("portable", "refused", "not grafted", "not built")


class TiesToTheFirst(TorchFunctionMode):
    """Gives stock's top k the portable rule for ties. A tiny model's routers and indexers have many."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def top(x, k, dim=-1, largest=True, sorted=True):
            ordered = x.sort(dim=dim, descending=largest, stable=True)
            return torch.return_types.topk([each.narrow(dim, 0, k).contiguous() for each in ordered])

        return (top if function in (torch.topk, torch.Tensor.topk) else function)(*args, **kwargs or {})


def outcome(model, folder, *, deposits):
    """What a machine makes of a model, and its logits."""
    with kvgraft.connect(Path(folder, "registry"), home=folder) as registry:
        worker = Worker.from_transformers(model, registry=registry, step=STEP, portable=True)
        if deposits:
            worker.deposit(DOCUMENT)
        result = worker.prefill([*DOCUMENT, QUESTION], fresh=deposits)
        return [str(worker.fingerprint.digest), result.logits_sha256, result.grafted], result.logits


@quiet_and_offline()
def on_this_machine(kind, folder):
    """Return a verdict, and either its reason or the outcome that the other machine must have."""
    try:
        model = architectures.tiny_model(kind)
    except Exception:
        return "not built", ""
    try:
        (fingerprint, logits_hash, _), logits = outcome(model, folder, deposits=True)
    except NotPortable as error:
        return "refused", error.operator
    except kvgraft.UnsupportedModel as error:
        try:
            Worker.from_transformers(model, registry=kvgraft.connect(home=folder), step=STEP)
        except kvgraft.UnsupportedModel:
            return "not grafted", ""
        return "refused without an operator", str(error)
    except Exception as error:
        return "crashed", repr(error)
    torch.save(model.state_dict(), Path(folder, "weights.pt"))
    with TiesToTheFirst():
        stock = reference(model, [*DOCUMENT, QUESTION])[0]
    error = float((logits - stock).abs().max() / stock.abs().max())
    if not error <= MOST_ERROR:
        return "far from stock", f"{error:.1e}"
    return "portable", [fingerprint, logits_hash, len(DOCUMENT[0])]


@quiet_and_offline()
def on_the_other_machine(root):
    found = {}
    for weights in Path(root).glob("*/weights.pt"):
        model = architectures.tiny_model(weights.parent.name)
        model.load_state_dict(torch.load(weights))
        found[weights.parent.name] = outcome(model, weights.parent, deposits=False)[0]
    Path(root, "outcomes.json").write_text(json.dumps(found))


def run(kinds=()):
    with tempfile.TemporaryDirectory() as root:
        results = {kind: on_this_machine(kind, Path(root, kind)) for kind in kinds or architectures.causal()}
        command = [sys.executable, "-m", "benchmarks.portable_sweep", "--other-machine", root]
        subprocess.run(command, env=os.environ | ANOTHER_MACHINE, cwd=PAGE.parents[1], check=True)
        there = json.loads(Path(root, "outcomes.json").read_text())
    for kind, (verdict, here) in results.items():
        if verdict == "portable":
            results[kind] = (
                ("portable", "") if there[kind] == here else ("differs", f"{here} and {there[kind]}")
            )
    return results


_WORDS = {
    "portable": "Portable",
    "refused": "Refused, for its use of",
    "not grafted": "Not grafted in native arithmetic either",
    "not built": "Not tried, since no tiny model could be built",
}


def table(results):
    kinds = defaultdict(list)
    for kind, (verdict, why) in results.items():
        kinds[f"{_WORDS.get(verdict, verdict)} {why and f'`{why}`'}".strip()].append(kind)
    rows = [f"| {said} | {len(names)} | {', '.join(names)} |" for said, names in kinds.items()]
    heading = f"| Result with transformers {transformers.__version__} | Count | Architectures |"
    return "\n".join(
        [heading, "|---|---|---|", *sorted(rows, key=lambda row: (not row.startswith("| Portable"), row))]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types; default: all")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--other-machine", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.other_machine:
        return on_the_other_machine(arguments.other_machine)
    results = run(arguments.kinds)
    print(table(results))
    if arguments.write:
        write_table(PAGE, "benchmarks.portable_sweep", table(results))
    raise SystemExit(any(verdict not in SOUND for verdict, _ in results.values()))


if __name__ == "__main__":
    main()
