"""The commands under `library`."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated

import typer
from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput, KvgraftError
from kvgraft_cli.common import model_options, options, output
from kvgraft_cli.library import asking, receipts
from kvgraft_cli.library.opening import Checks, File, LibraryChoice, Limits, Name, opened
from kvgraft_worker.library import Indexed, Library, Outcome

app = typer.Typer(no_args_is_help=True, help="Verified solutions, and corpora far past the context window.")

_BUDGET = inspect.signature(Library.solve).parameters["budget"].default
_PAGE_SIZE = inspect.signature(Library.index).parameters["page_size"].default


def _outcome_printer(as_json: bool) -> Callable[[Outcome], None]:
    """Make the callback that prints each failure as it happens and, on a terminal, each success."""

    def print_outcome(outcome: Outcome) -> None:
        if as_json or (outcome.ok and not sys.stderr.isatty()):
            return
        where = f"line {outcome.line}" if outcome.line else f"entry {outcome.entry}"
        reason = f": {outcome.reason}" if outcome.reason else ""
        output.note(f"{where}: {outcome.status}{reason}")

    return print_outcome


def _finish(
    outcomes: Sequence[Outcome], as_json: bool, pages: Indexed | None = None, remark: str = ""
) -> None:
    """Print a summary, and fail the command if any entry failed."""
    counts = Counter(outcome.status for outcome in outcomes)
    facts = {"counts": counts, "entries": [asdict(outcome) for outcome in outcomes]}
    said = ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "none"
    if decoded := sum(outcome.decode_tokens for outcome in outcomes):
        said += f", with {output.counted(decoded, 'decode token')}"
    text = f"Entries: {said}{remark}"
    if pages:
        facts |= asdict(pages)
        text += f"\n{_describe_pages(pages)}"
    output.report(as_json, facts, text)
    if not all(outcome.ok for outcome in outcomes):
        raise typer.Exit(KvgraftError.exit_code)


def _describe_pages(done: Indexed) -> str:
    lines = [f"Removed {name}, which is gone" for name in done.removed]
    held = f"{output.counted(done.pages, 'page')} in {output.counted(done.files, 'file')}"
    lines.append(f"{held}: {done.pages_computed:,} computed, of {done.tokens_computed:,} tokens")
    return "\n".join(lines)


@app.command()
@options.grouped
def add(
    file: File,
    which: LibraryChoice,
    choice: model_options.ModelChoice,
    limits: Limits,
    checks: Checks,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Run each entry's program, and deposit those that give their answer."""
    with opened(which, choice, limits, checks) as library:
        _finish(library.add(file, encoding=encoding, on_outcome=_outcome_printer(as_json)), as_json)


@app.command()
@options.grouped
def solve(
    file: File,
    which: LibraryChoice,
    choice: model_options.ModelChoice,
    limits: Limits,
    checks: Checks,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="A larger model to write the programs.")
    ] = None,
    budget: Annotated[int, Option(min=1, help="Decode tokens for each problem.")] = _BUDGET,
    seed: Annotated[int, Option(min=0, help="Another seed gives other candidates.")] = 0,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Have a model write the missing programs, and deposit those that verify."""
    with opened(which, choice, limits, checks) as library, kvgraft.connect() as registry:
        load_teacher = None
        if teacher:
            load_teacher = partial(replace(choice, model=teacher, revision=None, adapter=None).load, registry)
        outcomes = library.solve(
            file,
            teacher=load_teacher,
            budget=budget,
            seed=seed,
            encoding=encoding,
            on_outcome=_outcome_printer(as_json),
        )
    _finish(outcomes, as_json)


@app.command()
@options.grouped
def recheck(
    limits: Limits,
    checks: Checks,
    name: Name = "default",
    dry_run: Annotated[bool, Option("--dry-run", help="Withdraw nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run the verifiers again, and withdraw the entries that fail. It needs no model."""
    with opened(LibraryChoice(name), None, limits, checks) as library:
        outcomes = library.recheck(dry_run=dry_run, on_outcome=_outcome_printer(as_json))
    _finish(outcomes, as_json, remark=" (a dry run: nothing was changed)" if dry_run else "")


@app.command()
@options.grouped
def index(
    paths: Annotated[list[str], Argument(metavar="PATH…", help="Text, PDF, HTML or Word files, or folders.")],
    which: LibraryChoice,
    choice: model_options.ModelChoice,
    page_size: Annotated[int, Option(help="The most characters in a page.")] = _PAGE_SIZE,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Cut a corpus into pages, and deposit those that are new."""
    with opened(which, choice) as library, output.progress("Indexing") as progress:
        done = library.index(*paths, page_size=page_size, encoding=encoding, progress=progress)
    for refusal in done.erased:
        output.note(f"error: {refusal}")
    output.report(as_json, asdict(done), _describe_pages(done))
    if done.erased:
        raise typer.Exit(KvgraftError.exit_code)


@app.command()
@options.grouped
def deposit(
    which: LibraryChoice,
    choice: model_options.ModelChoice,
    limits: Limits,
    checks: Checks,
    as_json: options.Json = False,
) -> None:
    """Deposit every entry and page for this machine's fingerprint."""
    with opened(which, choice, limits, checks) as library, output.progress("Depositing") as progress:
        outcomes, pages = library.deposit(on_outcome=_outcome_printer(as_json), progress=progress)
    _finish(outcomes, as_json, pages)


app.command()(asking.ask)
app.command()(asking.correct)
app.command("eval")(asking.evaluate)
app.command()(receipts.check)


@app.command()
def ls(name: Name = "default", as_json: options.Json = False) -> None:
    """List a library's entries and files."""
    with opened(LibraryChoice(name)) as library:
        held, indexed = library.contents()
    entries = [
        {
            "id": entry.id,
            **asdict(entry.problem),
            "transfers": entry.transfers,
            "verifiers": entry.verifiers,
            "author": entry.author,
        }
        for entry in held
    ]
    files = [asdict(file) for file in indexed]
    tables = []
    if held:
        rows = [
            (
                entry.id,
                "yes" if entry.transfers else "no",
                str(entry.problem.answer)[:24],
                entry.problem.question[:80],
            )
            for entry in held
        ]
        tables.append(output.table([("ENTRY", "TRANSFERS", "ANSWER", "QUESTION"), *rows]))
    if files:
        tables.append(output.table([("FILE", "PAGES"), *((file["name"], file["pages"]) for file in files)]))
    output.report(
        as_json, {"entries": entries, "files": files}, "\n\n".join(tables) or "The library is empty."
    )


@app.command()
def rm(
    names: Annotated[
        list[str] | None, Argument(metavar="ENTRY_OR_FILE…", help="As `library ls` shows them.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="The whole library.")] = False,
    name: Name = "default",
    as_json: options.Json = False,
) -> None:
    """Remove entries or files, or the whole library."""
    if bool(names) == everything:
        raise InvalidInput("name entries or files, or give --all")
    with opened(LibraryChoice(name)) as library:
        if names:
            library.remove(*names)
        else:
            library.destroy()
    removed = ", ".join(names) if names else f"the library {name}"
    output.report(as_json, {"removed": names or [name]}, f"Removed {removed}")
