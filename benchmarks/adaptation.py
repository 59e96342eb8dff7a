"""Whether a grafted solution helps a model to write a program for a related problem. See docs/library.md."""

import random
import time
from collections import Counter, defaultdict

from benchmarks import library as bench
from benchmarks import questions
from kvgraft_worker import Library, Worker
from kvgraft_worker.library import Rejected, adapting, finding
from kvgraft_worker.library.attempts import Attempts

_RELATED = ("One more operation", "Reversed", "Another question (SVAMP)")


def measure(registry, arguments):
    worker = Worker.from_pretrained(arguments.model, registry=registry, threads=arguments.threads)
    every, chance = list(questions.cases(arguments.data, arguments.split)), random.Random(0)
    cases = []
    for kind in _RELATED:
        # Copying the entry's answer must not count as solving.
        fitting = [case for case in every if case.kind == kind and case.answer != case.entry["answer"]]
        cases += chance.sample(fitting, min(arguments.most or len(fitting), len(fitting)))
    entries = list({case.entry["question"]: case.entry for case in cases}.values())
    space, counts = bench.fill(Library(worker), entries).workspace, defaultdict(Counter)
    for case in cases:
        current = space.store.load()
        nearest = finding.nearest(space, current, case.question)[0]
        other = chance.choice([entry for entry in current.entries.values() if entry != nearest])
        for arm, example in (("The nearest entry", nearest), ("A random entry", other), ("No graft", None)):
            attempts, started = Attempts(lambda: worker, space.store, fresh=False), time.process_time()
            try:
                written = adapting.write(attempts, example, case.question, arguments.max_new_tokens)
                output = space.sandbox.solve(written.program, written.arguments)
            except Rejected:
                output = None
            spent = attempts.answer("", "adapted")
            counts[arm].update({case.kind: bench.is_right(output, case), "ran": output is not None})
            counts[arm].update(
                tokens=spent.decode_tokens,
                grafted=spent.tokens_grafted,
                seconds=time.process_time() - started,
            )
    asked = Counter(case.kind for case in cases)
    bench.table(
        ["With", *_RELATED, "Programs that ran", "Tokens written", "Tokens grafted", "CPU seconds"],
        [
            [
                arm,
                *(f"{count[kind]:d} of {asked[kind]}" for kind in _RELATED),
                f"{count['ran']:d} of {len(cases)}",
                *(f"{count[name] / len(cases):.3g}" for name in ("tokens", "grafted", "seconds")),
            ]
            for arm, count in counts.items()
        ],
    )


if __name__ == "__main__":
    bench.run(measure, bench.options(__doc__).parse_args())
