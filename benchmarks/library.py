"""How often a library answers right, and how often it rightly abstains. It prints docs/library.md's tables.

Every question goes through routing and the checks. Those that pass are answered by the model, once grafted
and once as prompt text. The plain model, which is slow, gets one recurrence and one variant of each family.
"""

import argparse
import importlib
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import kvgraft
from benchmarks import workload
from kvgraft_worker import Library, Worker
from kvgraft_worker.library import answering
from kvgraft_worker.library.matching import answers

PLAIN_TOKENS, SOLVE_TOKENS = 128, 256


def cases(families, unrelated):
    """Each with its kind, its family, its question and its answer, which is None if it must be refused."""
    for f in families:
        yield "recurrence, same wording", f, f.ask(f.question, 0), f.answer(0)
        yield from (("recurrence, reworded", f, f.ask(wording, 0), f.answer(0)) for wording in f.reworded)
        yield "recurrence, paraphrased", f, f.ask(f.paraphrase, 0), f.answer(0)
        yield from (("transfer, same wording", f, f.ask(f.question, n), f.answer(n)) for n in (1, 2))
        yield from (("transfer, reworded", f, f.ask(w, n), f.answer(n)) for n, w in enumerate(f.reworded, 3))
        yield "transfer, paraphrased", f, f.ask(f.paraphrase, 1), f.answer(1)
        yield from (("look-alike", f, f.ask(wording, n), None) for n, wording in enumerate(f.look_alikes))
    yield from (("unrelated", None, question, None) for question in unrelated)


def _right(found, expected):
    return expected is not None and answers.is_right(
        found.answer, answers.written(expected), free=not found.verified
    )


def measure(library, families, unrelated, plain, verbose):
    outcomes = library.add([family.entry() for family in families])
    if not all(outcome.ok for outcome in outcomes):
        raise AssertionError([outcome for outcome in outcomes if not outcome.ok])
    space, totals = library._space, defaultdict(lambda: defaultdict(int))
    index = space.store.load()
    embedder, stored, cosines = space.embedder(index), list(index.entries.values()), defaultdict(list)
    for kind, family, question, expected in cases(families, unrelated):
        row, nearest = totals[kind], space.router.nearest(index, question, embedder, "entries")[0]
        cosines[kind].append(nearest.cosine)
        row["questions"] += 1
        row["routed first"] += bool(family) and stored[nearest.place].program == family.program.strip()
        # What the plain model says after an abstention is measured below, so here it is cut short.
        found = library.ask(question, max_new_tokens=0)
        row["right"] += found.verified and _right(found, expected)
        row["wrong"] += found.verified and not _right(found, expected)
        row["abstained"] += not found.verified
        row["misread"] += "misread" in (found.reason or "")
        if found.verified:
            text = library.ask(question, fresh=True)
            row["identical"] += (text.logits_sha256, text.answer) == (found.logits_sha256, found.answer)
            for name in ("decode_tokens", "tokens_grafted", "tokens_computed", "seconds_to_first_token"):
                row[name] += getattr(found, name)
            row["text tokens"] += text.tokens_computed
            row["text seconds"] += text.seconds_to_first_token
        if verbose and (
            found.verified != (expected is not None) or found.verified != _right(found, expected)
        ):
            print(f"{kind}: {question} -> {found.answer} {found.reason}", flush=True)
    for number, kind in enumerate(("plain, recurrence", "plain, variant") if plain else ()):
        for family in families:
            attempts = answering.Attempts(space.worker, fresh=True)
            reply = attempts.run([], family.ask(family.question, number), "", PLAIN_TOKENS)
            found = attempts.answer(reply, "unverified")
            totals[kind]["questions"] += 1
            totals[kind]["right"] += _right(found, family.answer(number))
            totals[kind]["decode_tokens"] += found.decode_tokens
    # What a threshold on the embeddings alone would do, set to take 85% of the paraphrases.
    paraphrases = sorted(cosines["transfer, paraphrased"])
    threshold = paraphrases[int(0.15 * len(paraphrases))]
    totals["look-alike"]["past a threshold"] = sum(cosine >= threshold for cosine in cosines["look-alike"])
    return totals


def solving(library, families, teacher):
    """The teacher sees no answer. A program must also pass a second case, and is then asked a third."""
    problems = [
        f.entry() | {"program": "", "examples": [{"arguments": list(f.values[1]), "answer": f.answer(1)}]}
        for f in families
    ]
    outcomes = library.solve(problems, teacher=teacher, budget=SOLVE_TOKENS)
    variants = [(f, library.ask(f.ask(f.question, 2), max_new_tokens=0)) for f in families]
    verified = [_right(found, f.answer(2)) for f, found in variants if found.verified]
    facts = {"problems": len(families), "solved": sum(outcome.ok for outcome in outcomes)}
    facts["decode_tokens"] = sum(outcome.decode_tokens for outcome in outcomes)
    return {"solve": facts | {"variants right": sum(verified), "variants wrong": verified.count(False)}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "families", nargs="?", choices=("held_out", "tuning", "more_tuning"), default="held_out"
    )
    parser.add_argument("--model", default=workload.MODEL)
    parser.add_argument("--no-plain", action="store_true")
    parser.add_argument("--teacher", help="measure `solve` with this model instead")
    arguments = parser.parse_args()
    chosen = importlib.import_module(f"benchmarks.families.{arguments.families}")
    with (
        tempfile.TemporaryDirectory() as home,
        kvgraft.connect(Path(home, "registry"), home=home) as registry,
    ):
        library = Library(Worker.from_pretrained(arguments.model, registry=registry))
        verbose = arguments.families != "held_out"
        if arguments.teacher:
            totals = solving(
                library, chosen.FAMILIES, Worker.from_pretrained(arguments.teacher, registry=registry)
            )
        else:
            totals = measure(library, chosen.FAMILIES, chosen.UNRELATED, not arguments.no_plain, verbose)
    for kind, row in totals.items():
        print(kind, json.dumps({name: round(value, 2) for name, value in row.items()}))


if __name__ == "__main__":
    main()
