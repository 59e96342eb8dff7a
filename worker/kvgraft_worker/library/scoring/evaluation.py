"""Comparing the plain model, a library's knowledge as prompt text, the same grafted, and direct answers."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from kvgraft.errors import InvalidInput
from kvgraft.transfer.source import Progress
from kvgraft_worker.library import answering
from kvgraft_worker.library.attempts import Attempts
from kvgraft_worker.library.matching import answers, meaning
from kvgraft_worker.library.problems import Row
from kvgraft_worker.library.results import Answer
from kvgraft_worker.library.scoring import receipts
from kvgraft_worker.library.scoring.energy import Meter
from kvgraft_worker.library.scoring.receipts import ARMS, Arm, EvaluationReceipt, EvaluationRun, Scores
from kvgraft_worker.library.workspace import Workspace

_TEMPERATURE = 0.7


def _plain(space: Workspace, question: str, most: int, samples: int) -> Answer:
    """Answer with the plain model: greedily, or with the reply whose final answer most samples share."""
    attempts = Attempts(lambda: space.worker, space.store, fresh=True)
    temperature = _TEMPERATURE if samples > 1 else 0.0
    replies = [
        attempts.run(None, question, "", most, temperature=temperature, seed=seed) for seed in range(samples)
    ]
    finals = [answers.final(reply) for reply in replies]
    votes = [sum(answers.same(final, other) for other in finals) for final in finals]
    return attempts.answer(replies[votes.index(max(votes))], "unverified")


def _cpu_seconds() -> float:
    """Return the processor time of this process and of the programs that it has run."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def questions(rows: Sequence[Row]) -> list[tuple[int, str, str]]:
    """List each row's line, question and answer.

    A score with rows left out would mislead, so a faulty row stops the run.
    """
    found = []
    for row in rows:
        if row.problem is None or row.problem.answer is None:
            raise InvalidInput(f"line {row.line}: {row.fault or 'it has no answer to score against'}")
        if len({each.answer for each in row.readings}) > 1:
            raise InvalidInput(f"line {row.line}: {row.doubt}")
        found.append((row.line, row.problem.question, row.problem.answer))
    return found


def evaluate(
    space: Workspace,
    rows: Sequence[Row],
    output: str | os.PathLike[str] | None,
    most: int,
    samples: int,
    progress: Progress | None,
    *,
    adapt: bool,
) -> Scores:
    asked = questions(rows)
    meter = Meter()
    done: list[EvaluationReceipt] = []
    if samples < 1:
        raise InvalidInput("there must be at least one sample")
    if output is not None and (Path(output).is_dir() or not os.access(Path(output).parent, os.W_OK)):
        raise InvalidInput(f"cannot write the receipts to {output}")
    current = space.store.load()
    key = space.store.connection.home.signing_key()
    worker = space.worker
    space.embedder(current)  # Its loading is no arm's cost.

    def measure(arm: Arm, line: int, question: str, expected: str) -> EvaluationReceipt:
        energy = meter.start()
        cpu = _cpu_seconds()
        started = time.perf_counter()
        if arm == "plain":
            found = _plain(space, question, most, samples)
        elif arm == "direct":
            found = answering.ask(
                space, question, answering.AnswerOptions(most, meaning.THRESHOLD, adapt=adapt)
            )
        else:
            options = answering.AnswerOptions(most, threshold=None, fresh=arm == "text", read_out=True)
            found = answering.ask(space, question, options)
        return EvaluationReceipt(
            microseconds=round(1e6 * (time.perf_counter() - started)),
            cpu_microseconds=round(1e6 * (_cpu_seconds() - cpu)),
            microjoules=energy(),
            arm=arm,
            line=line,
            question=question,
            expected=expected,
            output=found.answer,
            mode=found.mode,
            entry=found.entry,
            correct=receipts.is_correct(found.answer, expected, found.mode),
            input_sha256=receipts.sha256(question),
            prompt_sha256=found.prompt_sha256,
            artifact=found.artifact,
            logits_sha256=found.logits_sha256,
            output_sha256=receipts.sha256(found.answer),
            tokens_grafted=found.tokens_grafted,
            tokens_computed=found.tokens_computed,
            decode_tokens=found.decode_tokens,
            proof=json.dumps(found.receipt, ensure_ascii=False) if found.receipt and arm == "direct" else "",
            verified=found.verified,
            date=found.date,
        )

    try:
        for number, case in enumerate(asked, 1):
            done += [measure(arm, *case) for arm in ARMS]
            if progress:
                progress(number, len(asked))
    finally:  # An interrupted run keeps the receipts of the questions that it finished.
        model = worker.core.runner.engine.origin.model
        run = EvaluationRun(
            space.store.name, model, worker.fingerprint.digest, tuple(meter.sources), tuple(done)
        )
        if output is not None and done:
            receipts.write(output, run, key)
    return receipts.score(run, key.id)
