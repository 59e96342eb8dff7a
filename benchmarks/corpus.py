"""Corpora far past the context window: planted facts with the real model, and scale with a tiny one."""

import argparse
import inspect
import json
import pydoc_data.topics
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import kvgraft
from benchmarks import workload
from benchmarks.families.more_tuning import UNRELATED
from kvgraft_worker import Library, Worker
from kvgraft_worker.library import answering
from kvgraft_worker.library.matching import answers

# Each fact is about one of few subjects, so that the other facts are its nearest rivals. A fact comes with a
# question in its own words, and one in others. The router was tuned on the first set only.
_PLANTED = {
    "tuning": (
        [
            (
                "The access code of the {0} is {1}.",
                "What is the access code of the {0}?",
                "Which code opens the {0}?",
            ),
            (
                "The {0} was built in the year {1}.",
                "In what year was the {0} built?",
                "When was the {0} constructed?",
            ),
            (
                "The {0} employs {1} people.",
                "How many people does the {0} employ?",
                "How large is the staff of the {0}?",
            ),
            (
                "A visit to the {0} costs {1} euros.",
                "How much does a visit to the {0} cost?",
                "What is the price of seeing the {0}?",
            ),
        ],
        [
            f"{a} {b}"
            for a in ("Amber", "Cobalt", "Juniper", "Saffron", "Tundra")
            for b in ("mill", "vault", "observatory")
        ],
    ),
    "held_out": (
        [
            ("The {0} weighs {1} tonnes.", "How many tonnes does the {0} weigh?", "How heavy is the {0}?"),
            (
                "The {0} has seats for {1} passengers.",
                "How many passengers does the {0} have seats for?",
                "How many travellers fit on the {0}?",
            ),
            (
                "The last repair of the {0} took {1} hours.",
                "How many hours did the last repair of the {0} take?",
                "How long did it take to fix the {0}?",
            ),
            (
                "The {0} was sold for {1} crowns.",
                "For how many crowns was the {0} sold?",
                "What did the buyer pay for the {0}?",
            ),
        ],
        [
            f"{a} {b}"
            for a in ("Heron", "Marigold", "Basalt", "Zephyr", "Larch")
            for b in ("ferry", "tram", "airship")
        ],
    ),
}


def _open(home, model, **options):
    worker = Worker.from_pretrained(
        str(model), registry=kvgraft.connect(Path(home, "registry"), home=home), **options
    )
    return worker, Library(
        worker, embedder=Path(home, "embedder") if Path(home, "embedder").exists() else None
    )


def _prose():
    """Text that every Python has: its language reference, and then its library's docstrings."""
    yield from dict.fromkeys(p for text in pydoc_data.topics.topics.values() for p in text.split("\n\n"))
    for name in ("argparse", "decimal", "ipaddress", "logging", "turtle", "difflib", "statistics", "doctest"):
        source = Path(inspect.getfile(inspect)).with_name(f"{'_pydecimal' if name == 'decimal' else name}.py")
        if source.exists():
            yield from (p for text in source.read_text().split('"""')[1::2] for p in text.split("\n\n"))


def facts(home, tokens, which):
    (kinds, places), (worker, library) = _PLANTED[which], _open(home, workload.MODEL)
    chance, paragraphs, count = random.Random(which), [], 0
    for paragraph in _prose():
        paragraphs.append(paragraph)
        count += len(worker._tokenizer.encode(paragraph + "\n\n", first=False))
        if count >= tokens * 1.03:
            break
    planted = [(fact, place, chance.randrange(1100, 1990)) for fact in kinds for place in places]
    for fact, place, value in planted:
        paragraphs.insert(chance.randrange(len(paragraphs)), fact[0].format(place, value))
    text = "\n\n".join(paragraphs)
    Path(home, "corpus.txt").write_text(text)
    started = time.perf_counter()
    done = library.index(Path(home, "corpus.txt"))
    result = {"tokens": len(worker._tokenizer.encode(text, first=False)), "pages": done.pages}
    result["index seconds"], totals = round(time.perf_counter() - started), defaultdict(int)
    for number, (fact, place, value) in enumerate(planted):
        for name, question in zip(("same words", "other words"), fact[1:], strict=True):
            found = library.ask(question.format(place), max_new_tokens=32)
            cited = found.citation
            lines = text.split("\n")[cited.first_line - 1 : cited.last_line] if cited else []
            totals[f"{name}: right page"] += fact[0].format(place, value) in lines
            totals[f"{name}: abstained"] += not cited
            totals[f"{name}: right answer"] += answers.is_right(
                found.answer.replace(",", ""), str(value), free=True
            )
        if number % 10 == 0:
            fresh = library.ask(question.format(place), max_new_tokens=32, fresh=True)
            totals["compared with text"] += 1
            totals["identical"] += (fresh.logits_sha256, fresh.answer) == (found.logits_sha256, found.answer)
    general = [question for question in UNRELATED if not library.ask(question, max_new_tokens=0).citation]
    return result | {
        "facts": len(planted),
        **totals,
        "unrelated refused": f"{len(general)} of {len(UNRELATED)}",
    }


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
    chance, questions = random.Random(0), []
    for number in range(tokens // _FILE_SIZE):
        lines = []
        while sum(map(len, lines)) < _FILE_SIZE:
            lines.append(" ".join(_sentence(chance) for _ in range(6)) + "\n\n")
        questions += [line.partition(".")[0] for line in chance.sample(lines, _QUESTIONS)]
        (home / f"corpus/{number}.txt").write_text("".join(lines))
    (home / "questions.json").write_text(json.dumps(chance.sample(questions, _QUESTIONS)))
    library, started = _open(home, home / "model", step=_STEP)[1], time.perf_counter()
    done = library.index(home / "corpus", page_size=_PAGE_SIZE)
    seconds = time.perf_counter() - started
    library.ask(questions[0], max_new_tokens=1)  # The first question builds this machine's routing file.
    return {
        "tokens": done.tokens_computed,
        "pages": done.pages,
        "index seconds": round(seconds),
        "first question seconds": round(time.perf_counter() - started - seconds, 1),
    }


def _answer(home):
    """In a process of its own, so that its peak memory is that of asking."""
    library, grafts, routes = _open(home, home / "model", step=_STEP)[1], [], []
    space = library._space
    for question in json.loads((home / "questions.json").read_text()):
        found = library.ask(question, max_new_tokens=1)
        if found.tokens_grafted:
            grafts.append(found.seconds_to_first_token)
        started, index = time.perf_counter(), space.store.load()
        answering.cite(
            space,
            index,
            question,
        )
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
    parser.add_argument("what", choices=("facts", "scale", "answer"))
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--facts", choices=_PLANTED, default="held_out")
    parser.add_argument("--home", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = arguments.home or Path(scratch)
        if arguments.what == "facts":
            result = facts(home, arguments.tokens or 131_072, arguments.facts)
        else:
            result = (
                scale(home, arguments.tokens or 10_000_000) if arguments.what == "scale" else _answer(home)
            )
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
