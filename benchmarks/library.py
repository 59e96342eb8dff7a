"""The library on public questions, beside a semantic cache and the model alone. See docs/library.md."""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial

import msgspec
import numpy as np

import kvgraft
from benchmarks import questions, workload
from benchmarks.questions import KINDS, OTHER_VALUES, OWN, REWORDED
from kvgraft_worker import Library, Worker
from kvgraft_worker.bench import interleave, timed
from kvgraft_worker.library import answering, finding
from kvgraft_worker.library.matching import answers, meaning, template
from kvgraft_worker.library.storage import index
from tests.support.models import tiny, tiny_tokenizer

_LOWEST, _TUNING_ERROR, _STATED_ERROR = 0.9, 0.025, 0.05
_STANDINGS = ["verified", "unproved", "matched"]
_COLUMNS = ["asked", *_STANDINGS, *(f"{standing} wrong" for standing in _STANDINGS), "declined"]


def small_library(registry, name="default"):
    """An entry's answer does not depend on the language model, so a tiny one saves time."""
    model = tiny(max_position_embeddings=4096)
    return Library(Worker.from_transformers(model, tiny_tokenizer(), registry=registry), name)


def fill(library, entries):
    if refused := [each for each in library.add(entries) if not each.ok]:
        print(f"{len(refused)} of {len(entries)} entries were refused; the first: {refused[0].reason}")
    return library


def is_right(output, case):
    """The sources round to two places."""
    if case.answer is None or output is None:
        return False
    numbers = re.fullmatch(r"-?\d+\.\d{3,}", output) and re.fullmatch(r"-?\d+\.\d\d", case.answer)
    return answers.same(f"{float(output):.2f}" if numbers else output, case.answer)


def table(header, rows):
    print(
        "",
        *("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)),
        sep="\n",
    )


def _ask(space, question, threshold):
    """As `ask`, but for the plain model's reply."""
    try:
        match = finding.find(space, question, threshold)
        return match and answering.from_entry(space, match, question, time.perf_counter())
    except answering.DECLINED:
        return None


def _cache(space, cases):
    """The nearest entry's stored answer, at the lowest threshold at which these very questions allow it."""
    held, embedder = list(space.store.load().entries.values()), space.embedder(space.store.load())

    def unit(vectors):
        rows = np.array([np.frombuffer(vector, np.int8) for vector in vectors], np.float32)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    cosines = (
        unit([embedder.embed(case.question)[0] for case in cases]) @ unit([e.vectors[0] for e in held]).T
    )
    found = [
        (row.max(), case, is_right(held[row.argmax()].answer, case))
        for row, case in zip(cosines, cases, strict=True)
    ]
    others = sorted((each for each in found if each[1].kind != OWN), key=lambda each: -each[0])
    wrong = np.cumsum([not right for *_, right in others])
    taken = max((n for n in range(1, len(others) + 1) if wrong[n - 1] <= _STATED_ERROR * n), default=0)
    reworded = sorted((cosine for cosine, case, _ in others if case.kind == REWORDED), reverse=True)
    loose = [right for cosine, _, right in others if cosine >= reworded[round(0.6 * len(reworded)) - 1]]
    print(f"\nTaking 60% of rewordings, a cache is wrong in {loose.count(False)} of {len(loose)} hits.")
    hits = others[:taken] + [each for each in found if each[1].kind == OWN]
    return Counter(case.kind for _, case, right in hits if right)


def _standing(found):
    """An answer is `unproved` if the question is an entry's, and there is no evidence for its values."""
    if not found:
        return "declined"
    if found.verified:
        return "verified"
    return "matched" if found.mode == "matched" else "unproved"


def _count(counts, case, found):
    standing = _standing(found)
    if found:
        Library.check_answer(found.receipt)
    if found and not is_right(found.answer, case):
        print(f"Wrong and {standing}: {found.answer}, not {case.answer}, for: {case.question}")
        standing += " wrong"
    counts[case.kind].update(["asked", standing])


def matching(registry, arguments):
    space = fill(small_library(registry), questions.entries(arguments.data)).workspace
    cases, is_tuning = list(questions.cases(arguments.data, arguments.split)), arguments.split == "tuning"
    counts, judged, seconds = defaultdict(Counter), [], defaultdict(list)
    for case in cases:
        started = time.process_time()
        found = _ask(space, case.question, _LOWEST if is_tuning else meaning.THRESHOLD)
        right = bool(found) and is_right(found.answer, case)
        if found and found.mode == "matched":
            judged.append((found.confidence, right))
            found = found if found.confidence >= meaning.THRESHOLD else None
        seconds[_standing(found)].append(time.process_time() - started)
        _count(counts, case, found)
    cached = _cache(space, cases)
    rows = [[kind, *(counts[kind][name] for name in _COLUMNS), cached[kind]] for kind in KINDS]
    table(
        ["Questions", *_COLUMNS, "semantic cache: right"],
        [*rows, ["All", *map(sum, list(zip(*rows, strict=True))[1:])]],
    )
    print(
        "\nMedian CPU seconds:", {mode: round(statistics.median(spent), 3) for mode, spent in seconds.items()}
    )
    if is_tuning:
        taken = {t / 1000: [right for sure, right in judged if sure >= t / 1000] for t in range(900, 1000, 5)}
        table(
            ["Threshold", "Matched", "Wrong"],
            [[t, len(rights), rights.count(False)] for t, rights in taken.items()],
        )
        fitting = [t for t, rights in taken.items() if rights.count(False) <= _TUNING_ERROR * len(rights)]
        print(f"\nThe lowest threshold with at most {_TUNING_ERROR:.1%} wrong is {min(fitting, default=1)}.")


def with_examples(registry, arguments):
    """The sources' entries have no examples. Here one variant becomes the example, and the rest are asked."""
    entries = {}
    asked = []
    for case in questions.cases(arguments.data, arguments.split):
        entry = case.entry
        given = template.arguments_for(entry["question"], entry["arguments"], case.question, entry["program"])
        if case.kind == OTHER_VALUES and given and entry["question"] not in entries:
            entries[entry["question"]] = entry | {"examples": [{"arguments": given, "answer": case.answer}]}
        else:
            asked.append(case)
    space = fill(small_library(registry), list(entries.values())).workspace
    counts = defaultdict(Counter)
    for case in asked:
        if case.entry["question"] in entries:
            _count(counts, case, _ask(space, case.question, None))
    rows = [[kind, *(count[name] for name in _COLUMNS)] for kind, count in counts.items()]
    table([f"Questions for {len(entries)} entries with an example", *_COLUMNS], rows)


def alone(registry, arguments):
    worker, rows = Worker.from_pretrained(arguments.model, registry=registry, threads=arguments.threads), []
    for kind in (OWN, OTHER_VALUES, REWORDED):
        cases = [case for case in questions.cases(arguments.data, arguments.split) if case.kind == kind][
            : arguments.most
        ]
        started = time.process_time()
        chats = (worker.chat([{"role": "user", "content": case.question}]) for case in cases)
        replies = [
            worker.generate(chat, fresh=True, max_new_tokens=arguments.max_new_tokens) for chat in chats
        ]
        spent, tokens = time.process_time() - started, sum(reply.token_count for reply in replies)
        right = sum(is_right(answers.final(r.text), case) for r, case in zip(replies, cases, strict=True))
        rows.append(
            [kind, f"{right} of {len(cases)}", round(tokens / len(cases)), f"{spent / len(cases):.2f}"]
        )
    table(["The model alone", "Right", "Tokens for each", "CPU seconds for each"], rows)


def _padded(library, count):
    """Only the index grows: its other entries have no artifact."""
    first = next(iter(library.workspace.store.load().entries.values()))
    names = ("".join(chr(97 + int(digit)) for digit in str(number)) for number in range(count - 1))
    more = [msgspec.structs.replace(first, question=f"In {name}town: {first.question}") for name in names]
    library.workspace.update(
        lambda old: msgspec.structs.replace(old, entries=old.entries | {e.id: e for e in more})
    )
    return library


def scale(registry, arguments):
    cases = list(questions.cases(arguments.data, arguments.split))
    own = cases[0]
    other = next(case for case in cases if case.kind == OTHER_VALUES and case.entry == own.entry)
    libraries = {
        n: _padded(fill(small_library(registry, f"of-{n}"), [own.entry]), n)
        for n in (100, index.MOST_ENTRIES)
    }
    worker = Worker.from_pretrained(arguments.model, registry=registry, threads=arguments.threads)
    chat = worker.chat([{"role": "user", "content": own.question}])
    solving = statistics.median(
        timed(partial(worker.generate, chat, fresh=True, max_new_tokens=arguments.max_new_tokens))
        for _ in range(3)
    )

    def ask(library, case):
        if not library.ask(case.question).receipt:
            raise AssertionError(f"no entry answers it: {case.question}")

    rows = []
    for case, is_new in ((own, False), (other, False), (own, True), (other, True)):
        trials = {
            n: lambda n=n, case=case, is_new=is_new: timed(
                lambda: ask(Library(registry, f"of-{n}") if is_new else libraries[n], case)
            )
            for n in libraries
        }
        few, many = (statistics.median(samples[1:]) for samples in interleave(trials, 22).values())
        name = case.kind + ", opening the library each time" * is_new
        rows.append(
            [
                name,
                f"{1000 * few:.1f} ms",
                f"{1000 * many:.1f} ms",
                f"{many / few:.2f}",
                f"1/{solving / many:.0f}",
            ]
        )
    table(["Recurrence", "100 entries", "10,000", "Ratio", f"Of the model's {solving:.1f} s"], rows)


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", help="the folder with gsm-plus.jsonl and svamp.jsonl")
    parser.add_argument("--split", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--model", default=workload.MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--most", type=int, help="questions of each kind for the language model")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    return parser


def run(measure, arguments):
    with tempfile.TemporaryDirectory() as home:
        os.environ["KVGRAFT_HOME"] = home
        with kvgraft.connect(f"{home}/registry") as registry:
            measure(registry, arguments)


if __name__ == "__main__":
    parts = {"matching": matching, "examples": with_examples, "alone": alone, "scale": scale}
    parser = options(__doc__)
    parser.add_argument("--only", choices=parts)
    given = parser.parse_args()
    for part in [given.only] if given.only else parts:
        run(parts[part], given)
