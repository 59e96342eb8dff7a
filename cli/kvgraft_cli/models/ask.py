"""The command `ask`."""

import os
import secrets
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft import IntegrityError, InvalidInput, NotFound
from kvgraft.base import documents, files, text
from kvgraft_cli.common import inputs, model_options, options, output

if TYPE_CHECKING:
    from kvgraft_worker import Generation, Prompt, Worker

_SAMPLING = "Sampling"


def _stored(context: str, registry: kvgraft.Registry) -> list[kvgraft.Artifact]:
    """Return the artifacts that `--context` names, or none if it names text to read."""
    if files.is_archive(context):
        return registry.inspect(context)
    # Unlike Path's, this answers False for a name that is too long.
    if context == documents.STANDARD_INPUT or os.path.exists(context):  # noqa: PTH110
        return []
    try:
        return registry.inspect(context)
    except (InvalidInput, NotFound) as error:
        if ":" in context:
            raise
        raise NotFound(f"there is no file {context}, and {error}") from None


def _facts(reply: "Generation") -> dict[str, Any]:
    return {
        "text": reply.text,
        "tokens_grafted": reply.grafted,
        "tokens_computed": reply.computed,
        "logits_sha256": reply.logits_sha256,
        "seconds_to_first_token": round(reply.seconds, 4),
        "artifact": reply.artifact,
        "miss_reason": reply.miss_reason,
        "finish_reason": reply.finish_reason,
    }


def _comparison(reply: "Generation", fresh: "Generation") -> str:
    rows = [("", "grafted", "computed", "first token", "SHA-256 of the logits")]
    for name, run in (("graft", reply), ("fresh", fresh)):
        rows.append(
            (name, f"{run.grafted:,}", f"{run.computed:,}", f"{run.seconds:.3f} s", run.logits_sha256)
        )
    if reply.logits_sha256 != fresh.logits_sha256:
        verdict = "The logits DIFFER."
    elif reply.grafted and reply.seconds >= fresh.seconds:
        verdict = "The logits are byte-identical, and the graft was no sooner."
    elif reply.grafted:
        verdict = (
            f"The logits are byte-identical, and the graft was {fresh.seconds / reply.seconds:.1f}x sooner."
        )
    else:
        verdict = "The logits are byte-identical, but nothing was grafted."
    return f"\n{output.table(rows)}\n{verdict}"


def _prompt(
    worker: "Worker", read: list[documents.Document], question: str, raw: bool
) -> "Prompt | list[str]":
    """Make the prompt that `deposit` makes of these documents, with the question after it."""
    if raw:
        return [*documents.as_segments(read), question]
    return worker.chat([*documents.as_messages(read), {"role": "user", "content": question}])


def _stream(generate: Callable[..., "Generation"], as_json: bool, **settings: Any) -> "Generation":
    """Generate a reply. A bar shows until its first piece, and without `as_json` each piece is printed."""
    with closing(output.Bar("Reading the context")) as bar:

        def show(piece: str) -> None:
            bar.close()
            output.say(piece, end="")

        reply = generate(on_text=None if as_json else show, progress=bar, **settings)
    if not as_json:
        output.say()
    return reply


def _explain(reply: "Generation", worker: "Worker", prompt: "Prompt | list[str] | None") -> dict[str, Any]:
    """Say what was grafted, and why no more was. Returns what that adds to the JSON."""
    output.note(f"Grafted from {reply.artifact}" if reply.artifact else "Nothing was grafted")
    if reply.miss_reason:
        output.note(f"Why: {reply.miss_reason}")
    elif prompt is not None and (departure := worker.find_departure(prompt)):
        output.note(f"The prompt leaves the stored one {departure}")
        return {"departure": asdict(departure)}
    return {}


def _check(
    generate: Callable[..., "Generation"], reply: "Generation", facts: dict[str, Any], as_json: bool
) -> None:
    """Compute the prompt fresh, print the comparison, and fail if the logits differ."""
    with output.progress("Computing it fresh") as progress:
        fresh = generate(fresh=True, max_new_tokens=0, progress=progress)
    is_equal = fresh.logits_sha256 == reply.logits_sha256
    check = {
        "equal": is_equal,
        "logits_sha256": fresh.logits_sha256,
        "seconds_to_first_token": round(fresh.seconds, 4),
    }
    output.report(as_json, facts | {"check": check}, _comparison(reply, fresh))
    if not is_equal:
        raise IntegrityError(f"the graft of {reply.artifact} does not give the logits of a fresh computation")


@options.grouped
def ask(
    question: Annotated[str, Argument(help="What to ask.")],
    choice: model_options.ModelChoice,
    context: Annotated[
        str,
        Option(
            "--context",
            "-c",
            metavar="REF_OR_FILE",
            help="A reference, an archive, or text to look up.",
            autocompletion=options.tags,
        ),
    ],
    fresh: Annotated[bool, Option("--fresh", help="Graft nothing.")] = False,
    check: Annotated[bool, Option("--check", help="Also compute it fresh, and compare the logits.")] = False,
    explain: Annotated[bool, Option("--explain", help="Say what was grafted, or why a miss missed.")] = False,
    raw: Annotated[bool, Option("--raw", help="With a text file: no chat template.")] = False,
    encoding: options.Encoding = None,
    max_new_tokens: Annotated[int, Option(min=0, help="The longest reply.", rich_help_panel=_SAMPLING)] = 128,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.", rich_help_panel=_SAMPLING)] = 0.0,
    top_k: Annotated[int, Option(min=0, help="0 keeps every token.", rich_help_panel=_SAMPLING)] = 0,
    top_p: Annotated[
        float, Option(min=0, max=1, help="1 keeps every token.", rich_help_panel=_SAMPLING)
    ] = 1.0,
    seed: Annotated[
        int | None, Option(min=0, help="Makes sampling repeatable.", rich_help_panel=_SAMPLING)
    ] = None,
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """Graft a context and answer a question."""
    question = text.normalise(question)
    if not question.strip():
        raise InvalidInput("the question is empty")
    if fresh and check:
        raise InvalidInput("--check compares a graft with a fresh run: leave out --fresh")
    with kvgraft.connect(namespace=namespace) as registry:
        stored = _stored(context, registry)
        if raw and stored:
            raise InvalidInput("--raw goes with a text file: an artifact keeps the framing that it was given")
        read = None if stored else inputs.read([context], encoding)
        worker = choice.to_read(stored).load(registry, reserve=stored[0].size if stored else 0)

        prompt = None if read is None else _prompt(worker, read, question, raw)
        generate: Callable[..., Generation]
        if prompt is None:
            generate = partial(worker.ask, question, context)
        else:
            generate = partial(worker.generate, prompt)
        if seed is None:
            seed = secrets.randbits(32)

        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        reply = _stream(generate, as_json, fresh=fresh, max_new_tokens=max_new_tokens, **sampling)
        facts = _facts(reply)
        if temperature:
            facts["seed"] = seed
        if explain:
            facts |= _explain(reply, worker, prompt)

        if check:
            _check(generate, reply, facts, as_json)
        elif as_json:
            output.emit_json(facts)
        else:
            hint = "" if reply.grafted or explain or fresh else " (--explain says why)"
            counts = f"{output.counted(reply.grafted, 'token')} grafted{hint}, {reply.computed:,} computed"
            output.note(f"{counts}; first token in {reply.seconds:.3f} s")
