"""The `library` commands that ask questions, correct matches and evaluate."""

import inspect
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from kvgraft import InvalidInput, KvgraftError
from kvgraft_cli.common import model_options, options, output
from kvgraft_cli.library.opening import Checks, File, LibraryChoice, Limits, Readers, Reply, opened
from kvgraft_worker.library import Answer, Library, Scores

_REPLY_TOKENS = inspect.signature(Library.ask).parameters["max_new_tokens"].default
Adapt = Annotated[
    bool, Option("--adapt", help="If no entry fits, have the model write a program from the nearest.")
]


def _origin(found: Answer) -> str:
    """Say where an answer came from, and whether it is verified."""
    if found.verified:
        return f"verified by entry {found.entry}"
    if found.mode in ("unverified", "adapted"):
        return str(found.reason)
    origin = f"from {found.entry}, not verified"
    return f"{origin}: {found.reason}" if found.reason else origin


@options.grouped
def ask(
    question: Annotated[str, Argument(help="What to ask.")],
    which: LibraryChoice,
    choice: model_options.ModelChoice,
    limits: Limits,
    checks: Checks,
    readers: Readers,
    verified_only: Annotated[
        bool, Option("--verified-only", help="Give no other answer: exit with 1 instead.")
    ] = False,
    threshold: Annotated[
        float | None, Option(help="The least confidence of a match by meaning. Default: 0.98.")
    ] = None,
    adapt: Adapt = False,
    read_out: Annotated[
        bool, Option("--read-out", help="Also graft the entry, for the model to read out.")
    ] = False,
    fresh: Annotated[bool, Option("--fresh", help="Compute the entry or page as prompt text.")] = False,
    max_new_tokens: Reply = _REPLY_TOKENS,
    as_json: options.Json = False,
) -> None:
    """Answer from one entry's program, or from one grafted page. If none fits, the plain model answers."""
    how = {"verified_only": verified_only, "adapt": adapt, "read_out": read_out, "fresh": fresh}
    with opened(which, choice, limits, checks, readers, only_reads=True) as library:
        found = library.ask(question, max_new_tokens=max_new_tokens, threshold=threshold, **how)
    output.report(as_json, asdict(found) | {"verified": found.verified}, found.answer)
    if not as_json:
        origin = _origin(found)
        grafted = output.counted(found.tokens_grafted, "token")
        output.note(f"{found.mode}: {origin}; {grafted} grafted, {found.decode_tokens:,} decoded")
        if found.receipt and found.mode == "matched":
            output.note(f"With confidence {found.confidence}, it asks the same as:")
            output.note(f"  {found.receipt['entry']['question']}")
            for slot in found.alignment:
                output.note(f"  {slot.entry} → {slot.asked}")
    if verified_only and not found.verified:
        raise typer.Exit(KvgraftError.exit_code)


@options.grouped
def correct(
    question: Annotated[str, Argument(help="What was asked.")],
    which: LibraryChoice,
    same: Annotated[
        str | None, Option("--is", metavar="ENTRY", help="It asks the same as this entry.")
    ] = None,
    other: Annotated[
        str | None, Option("--is-not", metavar="ENTRY", help="It only looks like this entry.")
    ] = None,
    arguments: Annotated[
        str | None, Option(metavar="JSON", help="What it gives the entry's program, if that is not clear.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Remember a question as a wording of an entry, or as a near miss. It needs no model."""
    if (same is None) == (other is None):
        raise InvalidInput("give either --is ENTRY or --is-not ENTRY")
    with opened(which) as library:
        values = library.correct(question, same or other or "", same=bool(same), arguments=arguments)
    if same:
        said = f"a wording of the entry {same}, with the arguments {values}"
    else:
        said = f"a near miss of {other}"
    facts = {"entry": same or other, "same": bool(same), "arguments": values}
    output.report(as_json, facts, f"Remembered as {said}")


def describe_scores(scores: Scores) -> str:
    """Lay out an evaluation as a table, with a row for each way of answering."""
    cost = f"joules ({', '.join(scores.energy_sources)})" if scores.energy_sources else "CPU seconds"
    rows = [["", "right", "verified", "of those wrong", "grafted", "prefilled", "decoded", "seconds", cost]]
    arms = {"plain": scores.plain, "text": scores.text, "graft": scores.graft}
    if scores.direct:
        arms["direct"] = scores.direct
    for name, arm in arms.items():
        counts = (
            arm.verified,
            arm.verified_wrong,
            arm.tokens_grafted,
            arm.tokens_computed,
            arm.decode_tokens,
        )
        spent = arm.cpu_seconds if arm.joules is None else arm.joules
        right = f"{arm.correct} of {arm.questions}"
        rows.append(
            [name, right, *(f"{count:,}" for count in counts), f"{arm.seconds:,.1f}", f"{spent:,.1f}"]
        )
    lines = [
        output.table(rows),
        f"Text and graft gave the same logits and output for {scores.identical} of {scores.graft.questions}.",
    ]
    if direct := scores.direct:
        lines.append(
            f"Of the direct answers, {direct.matched} were matched ({direct.matched_wrong} wrong) "
            f"and {direct.adapted} adapted ({direct.adapted_wrong} wrong)."
        )
    return "\n".join(lines)


@options.grouped
def evaluate(
    file: File,
    which: LibraryChoice,
    choice: model_options.ModelChoice,
    limits: Limits,
    readers: Readers,
    adapt: Adapt = False,
    to: Annotated[
        str, Option("--receipts", "-o", metavar="FILE", help="Where to write them.")
    ] = "receipts.json",
    samples: Annotated[int, Option(min=1, help="The plain model votes over this many replies.")] = 1,
    max_new_tokens: Reply = _REPLY_TOKENS,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Compare the plain model, the library as prompt text, the graft, and direct answers."""
    with opened(which, choice, limits, None, readers) as library, output.progress("Evaluating") as progress:
        scores = library.evaluate(
            file,
            to,
            max_new_tokens=max_new_tokens,
            samples=samples,
            encoding=encoding,
            progress=progress,
            adapt=adapt,
        )
    output.report(
        as_json, asdict(scores) | {"receipts": to}, f"{describe_scores(scores)}\nThe receipts are in {to}."
    )
