"""The command `ask`."""

import os
import secrets
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft import IntegrityError, InvalidInput, NotFound
from kvgraft.base import documents, files, text
from kvgraft_cli.common import inputs, model_options, options, output

if TYPE_CHECKING:
    from kvgraft_worker import Generation, Prompt

_SAMPLING = "Sampling"


def _state_size(context: str, registry: kvgraft.Registry) -> int | None:
    """The size of the artifact that `--context` names, or None if it names text to read."""
    if files.is_archive(context):
        return registry.inspect(context)[0].size
    # Unlike Path's, this answers False for a name that is too long.
    if context == documents.STANDARD_INPUT or os.path.exists(context):  # noqa: PTH110
        return None
    try:
        return registry.inspect(context)[0].size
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
    elif reply.grafted:
        verdict = (
            f"The logits are byte-identical, and the graft was {fresh.seconds / reply.seconds:.1f}x sooner."
        )
    else:
        verdict = "The logits are byte-identical, but nothing was grafted."
    return f"\n{output.table(rows)}\n{verdict}"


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
        size = _state_size(context, registry)
        if raw and size is not None:
            raise InvalidInput("--raw goes with a text file: an artifact keeps the framing that it was given")
        read = inputs.read([context], encoding) if size is None else None
        worker = choice.load(registry, reserve=size or 0)

        prompt: Prompt | list[str] | None = None
        if read is not None:
            turn = {"role": "user", "content": question}
            prompt = (
                [*documents.as_segments(read), question]
                if raw
                else worker.chat([*documents.as_messages(read), turn])
            )

        def run(**how: Any) -> "Generation":
            return worker.ask(question, context, **how) if prompt is None else worker.generate(prompt, **how)

        seed = secrets.randbits(32) if seed is None else seed
        with closing(output.Bar("Reading the context")) as bar:

            def show(piece: str) -> None:
                bar.close()
                output.say(piece, end="")

            sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
            on_text = None if as_json else show
            reply = run(fresh=fresh, max_new_tokens=max_new_tokens, on_text=on_text, progress=bar, **sampling)
        if not as_json:
            output.say()
        facts = _facts(reply) | ({"seed": seed} if temperature else {})
        if explain:
            output.note(f"Grafted from {reply.artifact}" if reply.artifact else "Nothing was grafted")
            if reply.miss_reason:
                output.note(f"Why: {reply.miss_reason}")
            elif prompt is not None and (departure := worker.find_departure(prompt)):
                output.note(f"The prompt leaves the stored one {departure}")
                facts["departure"] = asdict(departure)
        if not check:
            if as_json:
                output.emit_json(facts)
            else:
                hint = "" if reply.grafted or explain or fresh else " (--explain says why)"
                counts = (
                    f"{output.counted(reply.grafted, 'token')} grafted{hint}, {reply.computed:,} computed"
                )
                output.note(f"{counts}; first token in {reply.seconds:.3f} s")
            return
        with output.progress("Computing it fresh") as progress:
            again = run(fresh=True, max_new_tokens=0, progress=progress)

    facts["check"] = {
        "equal": again.logits_sha256 == reply.logits_sha256,
        "logits_sha256": again.logits_sha256,
        "seconds_to_first_token": round(again.seconds, 4),
    }
    output.report(as_json, facts, _comparison(reply, again))
    if again.logits_sha256 != reply.logits_sha256:
        raise IntegrityError(f"the graft of {reply.artifact} does not give the logits of a fresh computation")
