"""Corpora far past the context window: citations on XQuAD's questions, and scale."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import kvgraft
from benchmarks import library as bench
from benchmarks import questions
from kvgraft.base import text
from kvgraft_worker import Library, Worker
from kvgraft_worker.library.pages import citing


def _open(home, model, **options):
    worker = Worker.from_pretrained(
        str(model), registry=kvgraft.connect(Path(home, "registry"), home=home), **options
    )
    return worker, Library(
        worker, embedder=Path(home, "embedder") if Path(home, "embedder").exists() else None
    )


def _indexed(registry, name, articles, folder):
    folder.mkdir()
    for number, article in enumerate(articles):
        (folder / f"{number}.txt").write_text(
            "\n\n".join(each["text"] for each in article["paragraphs"]), "utf-8"
        )
    library = bench.small_library(registry, name)
    print(f"{name}: {library.index(folder).pages} pages")
    return library.workspace


def _is_right(page, paragraph, answer):
    """It has a piece of the question's own paragraph, with the answer in it."""
    return any(
        piece.strip() in paragraph and answer in piece for piece in text.normalise(page.text).split("\n\n")
    )


def xquad(home, data, split):
    """The split's questions are asked of all the articles, and of a corpus without their own."""
    every, asked = questions.records(data, "xquad", None), questions.records(data, "xquad", split)
    cases = [
        (text.normalise(p["text"]), q)
        for article in asked
        for p in article["paragraphs"]
        for q in p["questions"]
    ]
    with kvgraft.connect(home / "registry", home=home) as registry:
        space = _indexed(registry, "all", every, home / "all")
        without = _indexed(registry, "others", [each for each in every if each not in asked], home / "others")
        current, first, best, rivals = space.store.load(), 0, [], []
        for paragraph, case in cases:
            ranked = citing.ranked(space, current, case["question"])
            marked = [(score, _is_right(page, paragraph, case["answer"])) for score, page in ranked]
            best.append(marked[0])
            rivals.append(
                max((score for score, page in ranked if case["answer"] not in page.text), default=-99)
            )
            top = space.router.nearest(current, case["question"], space.embedder(current), "pages")[0]
            first += _is_right(space.store.shelf(top.shelf).pages[top.place], paragraph, case["answer"])
        absent = [
            citing.ranked(without, without.store.load(), case["question"])[0][0] for _, case in cases[::4]
        ]
    print(f"Of {len(cases)} questions, the search alone puts the right page first for {first}.")
    bench.table(
        [
            "Least relevance",
            "Right page",
            "Wrong page",
            "None",
            f"No article, of {len(absent)}: none",
            "No such page: none",
        ],
        [
            [
                f"{least}{' (in use)' * (least == citing.LEAST_RELEVANCE)}",
                *(
                    sum(score >= least and right == wanted for score, right in best)
                    for wanted in (True, False)
                ),
                *(
                    sum(score < least for score in scores)
                    for scores in ([s for s, _ in best], absent, rivals)
                ),
            ]
            for least in range(-10, 1)
        ],
    )


_PAGE_SIZE, _FILE_SIZE, _STEP, _QUESTIONS = 4_000, 100_000, 4_096, 60


def _sentence(chance):
    """Made-up words, some common and most rare. The tiny tokenizer takes each byte as a token."""
    return " ".join(f"w{int(chance.paretovariate(0.3)) % 100_000:x}" for _ in range(12)) + "."


def _build(home, tokens):
    from tests.support.embedders import tiny_embedder
    from tests.support.models import tiny, tiny_tokenizer

    small = dict(
        num_hidden_layers=2, num_attention_heads=1, num_key_value_heads=1, hidden_size=16, head_dim=16
    )
    tiny(max_position_embeddings=8192, intermediate_size=16, **small).save_pretrained(home / "model")
    tiny_tokenizer().save_pretrained(home / "model")
    tiny_embedder(home / "embedder")
    (home / "corpus").mkdir()
    chance, asked = random.Random(0), []
    for number in range(tokens // _FILE_SIZE):
        lines = []
        while sum(map(len, lines)) < _FILE_SIZE:
            lines.append(" ".join(_sentence(chance) for _ in range(6)) + "\n\n")
        asked += [line.partition(".")[0] for line in chance.sample(lines, _QUESTIONS)]
        (home / f"corpus/{number}.txt").write_text("".join(lines))
    (home / "questions.json").write_text(json.dumps(chance.sample(asked, _QUESTIONS)))
    library, started = _open(home, home / "model", step=_STEP)[1], time.perf_counter()
    done = library.index(home / "corpus", page_size=_PAGE_SIZE)
    seconds = time.perf_counter() - started
    library.ask(asked[0], max_new_tokens=1)  # The first question builds this machine's routing file.
    return {
        "tokens": done.tokens_computed,
        "pages": done.pages,
        "index seconds": round(seconds),
        "first question seconds": round(time.perf_counter() - started - seconds, 1),
    }


def _answer(home):
    """In a process of its own, so that its peak memory is that of asking."""
    library, grafts, routes = _open(home, home / "model", step=_STEP)[1], [], []
    space = library.workspace
    for question in json.loads((home / "questions.json").read_text()):
        found = library.ask(question, max_new_tokens=1)
        if found.tokens_grafted:
            grafts.append(found.seconds_to_first_token)
        started, index = time.perf_counter(), space.store.load()
        citing.cite(space, index, question)
        routes.append(time.perf_counter() - started)
    if len(grafts) < _QUESTIONS / 2:
        raise AssertionError(f"only {len(grafts)} questions were answered from a page")
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return {
        "graft ms": 1000 * statistics.median(grafts),
        "route ms": 1000 * statistics.median(routes),
        "peak MB": int(peak.split()[1]) * 1024 / 1e6,
    }


def scale(home, tokens):
    sizes, runs = (100_000, tokens), defaultdict(list)
    built = {size: _build(home / str(size), size) for size in sizes}
    for size in sizes * 3:
        command = [sys.executable, "-m", "benchmarks.corpus", "answer", "--home", home / str(size)]
        runs[size].append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    medians = {
        size: {n: round(statistics.median(run[n] for run in runs[size]), 1) for n in runs[size][0]}
        for size in sizes
    }
    return {size: built[size] | medians[size] for size in sizes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("xquad", "scale", "answer"))
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--data", help="the folder with xquad.jsonl")
    parser.add_argument("--split", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--home", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = arguments.home or Path(scratch)
        if arguments.what == "xquad":
            return xquad(home, arguments.data or parser.error("xquad needs --data"), arguments.split)
        result = scale(home, arguments.tokens or 10_000_000) if arguments.what == "scale" else _answer(home)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
