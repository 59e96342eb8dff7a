"""The `library` commands that ask questions, and check answers."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput, KvgraftError
from kvgraft.base import canonical, text
from kvgraft_cli.common import model_options, options, output
from kvgraft_cli.library.opening import Checks, File, Limits, Readers, Reply, Which, opened
from kvgraft_worker.library import Answer, CheckedAnswer, Library, Scores

_REPLY = inspect.signature(Library.ask).parameters["max_new_tokens"].default
Adapt = Annotated[
    bool, Option("--adapt", help="If no entry fits, have the model write a program from the nearest.")
]


def _origin(found: Answer) -> str:
    if found.verified:
        return f"verified by entry {found.entry}"
    if found.mode in ("unverified", "adapted"):
        return str(found.reason)
    origin = f"from {found.entry}, not verified"
    return f"{origin}: {found.reason}" if found.reason else origin


@options.grouped
def ask(
    question: Annotated[str, Argument(help="What to ask.")],
    which: Which,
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
    max_new_tokens: Reply = _REPLY,
    as_json: options.Json = False,
) -> None:
    """Answer from one entry's program, or from one grafted page. If none fits, the plain model answers."""
    how = {"verified_only": verified_only, "adapt": adapt, "read_out": read_out, "fresh": fresh}
    with opened(which, choice, limits, checks, readers) as library:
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
    which: Which,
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
    said = (
        f"a wording of the entry {same}, with the arguments {values}" if same else f"a near miss of {other}"
    )
    output.report(
        as_json, {"entry": same or other, "same": bool(same), "arguments": values}, f"Remembered as {said}"
    )


def _scores(scores: Scores) -> str:
    cost = f"joules ({', '.join(scores.energy_sources)})" if scores.energy_sources else "CPU seconds"
    rows = [["", "right", "verified", "of those wrong", "grafted", "prefilled", "decoded", "seconds", cost]]
    for arm in ("plain", "text", "graft", *["direct"] * bool(scores.direct)):
        s = getattr(scores, arm)
        counts = (s.verified, s.verified_wrong, s.tokens_grafted, s.tokens_computed, s.decode_tokens)
        spent = (s.seconds, s.cpu_seconds if s.joules is None else s.joules)
        rows.append(
            [arm, f"{s.correct} of {s.questions}", *(f"{n:,}" for n in counts), *(f"{n:,.1f}" for n in spent)]
        )
    same = (
        f"Text and graft gave the same logits and output for {scores.identical} of {scores.graft.questions}."
    )
    if s := scores.direct:
        same += f"\nOf the direct answers, {s.matched} were matched ({s.matched_wrong} wrong)"
        same += f" and {s.adapted} adapted ({s.adapted_wrong} wrong)."
    return f"{output.table(rows)}\n{same}"


@options.grouped
def evaluate(
    file: File,
    which: Which,
    choice: model_options.ModelChoice,
    limits: Limits,
    readers: Readers,
    adapt: Adapt = False,
    to: Annotated[
        str, Option("--receipts", "-o", metavar="FILE", help="Where to write them.")
    ] = "receipts.json",
    samples: Annotated[int, Option(min=1, help="The plain model votes over this many replies.")] = 1,
    max_new_tokens: Reply = _REPLY,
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
    output.report(as_json, asdict(scores) | {"receipts": to}, f"{_scores(scores)}\nThe receipts are in {to}.")


def _require_agreement(reply: dict[str, Any], checked: CheckedAnswer, receipt: dict[str, Any]) -> None:
    """What stands around a receipt is not signed, so it must say what the receipt does."""
    signed = {
        "answer": checked.answer.strip(),
        "mode": checked.mode,
        "entry": checked.entry or receipt.get("adapted_from"),
        "confidence": receipt.get("confidence"),
        "alignment": receipt.get("alignment", []),
        "verified": checked.verified,
    }
    if not checked.signer and checked.mode == "transfer":
        del signed["verified"]  # Every transfer was called verified then.
    for name, value in signed.items():
        said = reply.get(name, value)
        if (said.strip() if isinstance(said, str) else said) != value:
            raise kvgraft.IntegrityError(f"the answer was edited: its `{name}` is not what its receipt has")


def _choices(reply: dict[str, Any]) -> list[dict[str, Any]]:
    """What each choice of a served reply gives as the answer."""
    answers = []
    choices = reply.get("choices")
    for choice in choices if isinstance(choices, list) else ():
        with suppress(LookupError, TypeError):
            answers.append({"answer": choice["message"]["content"]})
    return answers


def _unchecked(facts: Sequence[str]) -> list[str]:
    return [
        f"It is from before receipts were signed, so this could not be checked: {fact}." for fact in facts
    ]


def _untrusted(keys: Sequence[str | None]) -> kvgraft.TrustError:
    named = " or ".join(dict.fromkeys(key[:16] for key in keys if key))
    return kvgraft.TrustError(
        f"key {named} is not trusted here, so anyone could have written this: "
        "if you know its owner, add it with `kvgraft key trust`"
    )


def _check_answer(given: dict[str, Any], limits: Limits, as_json: bool) -> None:
    layers = [given]
    for wrapper in ("kvgraft", "library"):  # In a reply of serve-model.
        if isinstance(layers[-1].get(wrapper), dict):
            layers.append(layers[-1][wrapper])
    receipt: Any = layers.pop() if "format" in layers[-1] else layers[-1].get("receipt")
    checked = Library.inspect_receipt(receipt, sandbox=limits.sandbox())
    for layer in [*layers, *_choices(given)]:
        _require_agreement(layer, checked, receipt)

    verdict = "verified" if checked.verified and checked.trusted else "not verified"
    lines = [
        f"Asked: {checked.question}",
        f"Its program gives {checked.answer} again ({checked.mode}, {verdict}).",
    ]
    if checked.signer:
        lines.append(f"Signed by key {checked.signer[:16]}.")
    output.report(as_json, asdict(checked), "\n".join([*lines, *_unchecked(checked.unchecked)]))
    if checked.trusted:
        return
    if not checked.signer and (checked.mode == "matched" or not checked.verifier):
        raise kvgraft.IntegrityError("the receipt is not signed, and no entry proves its answer: ask again")
    raise _untrusted([checked.signer, checked.verifier])


@options.grouped
def check(
    file: Annotated[
        str, Argument(metavar="RECEIPTS", help="From `library eval`, `ask --json` or a served reply.")
    ],
    limits: Limits,
    as_json: options.Json = False,
) -> None:
    """Check an answer's receipt, or an evaluation's, and score those again. It needs no model."""
    given = canonical.decode(
        text.decode(text.read_file(Path(file)), file, compose=False).encode(), dict, file
    )
    if "run" not in given:
        return _check_answer(given, limits, as_json)
    scores, trusted = Library.check_receipts(file)
    signed = f"Signed by key {scores.signer[:16]}, which is {'' if trusted else 'NOT '}trusted here."
    lines = [_scores(scores), signed, *_unchecked(scores.unchecked)]
    output.report(as_json, asdict(scores) | {"trusted": trusted}, "\n".join(lines))
    if not trusted:
        raise _untrusted([scores.signer])
