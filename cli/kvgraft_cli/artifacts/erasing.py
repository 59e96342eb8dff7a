"""The commands `grep` and `erase`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput, KvgraftError
from kvgraft.base import units
from kvgraft.types import Erasure, Holder
from kvgraft_cli.artifacts import conversations
from kvgraft_cli.common import environment, options, output

_MOST_LISTED = 20

_Models = Annotated[
    list[str] | None,
    Option(
        "--model",
        "-m",
        envvar="KVGRAFT_MODEL",
        help="A model whose tokenizer is not found by itself. Can be repeated.",
    ),
]


def grep(
    text: Annotated[str, Argument(metavar="TEXT", help="Plain text, and no pattern.")],
    models: _Models = None,
    ignore_case: Annotated[
        bool, Option("--ignore-case", "-i", help="Match capitals and small letters.")
    ] = False,
    namespace: options.Namespace = None,
    all_namespaces: Annotated[bool, Option("--all-namespaces", help="Each that you can read.")] = False,
    as_json: options.Json = False,
) -> None:
    """Find the artifacts whose prompt contains a text. It fails if any could not be searched."""
    environment.quieten_model_libraries()
    from kvgraft_worker import find_text

    with kvgraft.connect(namespace=namespace) as registry, output.progress("Searching") as progress:
        found = find_text(
            registry,
            text,
            models=models or (),
            ignore_case=ignore_case,
            all_namespaces=all_namespaces,
            progress=progress,
        )
    rows = [
        (f"{each.namespace}/{each.digest:.19}", ", ".join(each.tags) or "-", each.excerpt)
        for each in found
        if each.excerpt
    ]
    if as_json or rows:
        shown = output.table([("ARTIFACT", "TAGS", "TEXT"), *rows])
        output.report(as_json, [asdict(each) for each in found], shown)
    if problems := Counter(each.problem for each in found if each.problem):
        reasons = "; ".join(str(problem) for problem, _ in problems.most_common(3))
        raise KvgraftError(f"{output.counted(problems.total(), 'artifact')} could not be searched: {reasons}")
    if not (rows or as_json):
        where = "any namespace" if all_namespaces else registry.namespace
        output.note(f"No artifact in {where} has that text.")


def _table(holders: Sequence[Holder]) -> str:
    rows = ((f"{h.namespace}/{h.digest:.19}", ", ".join(h.tags) or "-", h.reason) for h in holders)
    return output.table([("ARTIFACT", "TAGS", "WHY"), *rows], "  ")


def _describe_plan(planned: Erasure) -> str:
    """List what an erasure would take, and the similar artifacts that it would keep."""
    lines = ["To erase:", _table(planned.artifacts)]
    unknown = [holder for holder in planned.kept if holder.holds == "unknown"]
    alike = [holder for holder in planned.kept if holder.holds != "unknown"]
    for heading, holders in (
        ("Kept, unless you name them too or give the secret with --text:", alike),
        ("These cannot be searched, so the erasure will end with an error:", unknown),
    ):
        if holders:
            lines += [heading, _table(holders[:_MOST_LISTED])]
        if len(holders) > _MOST_LISTED:
            lines.append(f"  and {len(holders) - _MOST_LISTED:,} more: see --dry-run --json")
    return "\n".join(lines)


def _summary(done: Erasure) -> str:
    erased = output.counted(len(done.artifacts), "artifact")
    freed = f"{output.counted(done.chunks, 'chunk')} ({units.spell_size(done.chunk_bytes)})"
    return (
        f"Erased {erased} and {freed}. No artifact in {', '.join(done.namespaces)} has the text.\n"
        "Clients and mirrors follow when they next read the log, and a new deposit of it is refused."
    )


def erase(
    references: Annotated[
        list[str] | None, Argument(metavar="REF…", help="Tags or digests.", autocompletion=options.tags)
    ] = None,
    caller: Annotated[
        str | None,
        Option(metavar="ID", help="Erase this caller's conversations instead, such as those of a `user`."),
    ] = None,
    texts: Annotated[
        list[str] | None,
        Option("--text", help="Also erase each artifact that contains this text. Can be repeated."),
    ] = None,
    models: _Models = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    namespace: options.Namespace = None,
    all_namespaces: Annotated[
        bool, Option("--all-namespaces", help="Also erase the prompt from every other namespace.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Destroy every artifact that holds a prompt, here and in caches and mirrors. This cannot be undone.

    It ends with a search, and fails unless that shows the text to be gone.
    """
    if caller is not None and not (references or texts):
        with kvgraft.connect(namespace=namespace) as registry:
            namespaces = registry.namespaces.list() if all_namespaces else [registry.namespace]
        return conversations.erase(namespaces, caller, dry_run=dry_run, is_confirmed=yes, as_json=as_json)
    if caller is not None or not references:
        raise InvalidInput("give either the REF of a prompt to erase, or only --caller ID")
    environment.quieten_model_libraries()
    with kvgraft.connect(namespace=namespace) as registry:
        with output.progress("Searching") as progress:
            planned = registry.erase(
                references,
                text=texts or (),
                models=models or (),
                dry_run=True,
                all_namespaces=all_namespaces,
                progress=progress,
            )
        if dry_run:
            return output.report(as_json, asdict(planned) | {"dry_run": True}, _describe_plan(planned))
        output.note(_describe_plan(planned))
        if storing := [
            name for name in planned.namespaces if registry.namespaces.conversations(name).enabled
        ]:
            output.note(f"Every conversation in {', '.join(storing)} goes too, since any may quote the text.")
        count = output.counted(len(planned.artifacts), "artifact")
        if not (yes or output.consents(f"Erase {count} for good?")):
            raise InvalidInput("nothing was erased: confirm on a terminal, or pass --yes")
        with output.progress("Erasing") as progress:
            done = registry.erase(planned, models=models or (), wait=True, progress=progress)
    output.report(as_json, asdict(done) | {"dry_run": False}, _summary(done))
