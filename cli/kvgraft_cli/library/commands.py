"""The commands under `library`."""

import importlib
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput, KvgraftError
from kvgraft.base import units
from kvgraft_cli.common import model_options, options, output
from kvgraft_worker.library import CommandVerifier, Indexed, Library, Outcome, Sandbox, Scores, Verifier

app = typer.Typer(no_args_is_help=True, help="Verified solutions, and corpora far past the context window.")

_PROGRAMS = "Running programs"
_REPLY = inspect.signature(Library.ask).parameters["max_new_tokens"].default
_BUDGET = inspect.signature(Library.solve).parameters["budget"].default
_PAGE_SIZE = inspect.signature(Library.index).parameters["page_size"].default

Name = Annotated[str, Option("--library", "-l", envvar="KVGRAFT_LIBRARY", help="[namespace/]name")]
File = Annotated[str, Argument(metavar="FILE", help="JSON Lines, JSON or CSV.")]
Reply = Annotated[int, Option(min=1, help="The longest reply of the plain model, or from a page.")]


@dataclass(frozen=True, slots=True)
class Which:
    library: Name = "default"
    embedder: Annotated[
        str | None,
        Option(help="An ONNX encoder's hub name or folder. Default: the library's own, or MiniLM."),
    ] = None


@dataclass(frozen=True, slots=True)
class Limits:
    time_limit: Annotated[float, Option(help="Seconds for each run.", rich_help_panel=_PROGRAMS)] = 10
    memory_limit: Annotated[str, Option(help="Memory for each run.", rich_help_panel=_PROGRAMS)] = "1GiB"
    no_sandbox: Annotated[
        bool, Option("--no-sandbox", help="Run programs with all your rights.", rich_help_panel=_PROGRAMS)
    ] = False

    def sandbox(self) -> Sandbox:
        memory = units.size(self.memory_limit, "--memory-limit")
        return Sandbox(seconds=self.time_limit, memory=memory, isolated=not self.no_sandbox)


@dataclass(frozen=True, slots=True)
class Checks:
    verifier: Annotated[
        list[str] | None,
        Option(metavar="MODULE:NAME", help="A verifier of your own.", rich_help_panel=_PROGRAMS),
    ] = None
    test_command: Annotated[
        str | None, Option(help="A command that must succeed beside solution.py.", rich_help_panel=_PROGRAMS)
    ] = None
    test_folder: Annotated[
        str | None, Option(help="Files that the command needs.", rich_help_panel=_PROGRAMS)
    ] = None

    def verifiers(self) -> list[Verifier]:
        if self.test_folder and self.test_command is None:
            raise InvalidInput("--test-folder goes with --test-command")
        command = [] if self.test_command is None else [CommandVerifier(self.test_command, self.test_folder)]
        return [*map(_imported, self.verifier or ()), *command]


def _imported(path: str) -> Any:
    module, _, name = path.partition(":")
    sys.path.append(os.curdir)
    try:
        found = getattr(importlib.import_module(module), name)
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise InvalidInput(f"cannot load the verifier {path}, which must be MODULE:NAME: {error}") from None
    finally:
        sys.path.remove(os.curdir)


@contextmanager
def _opened(
    which: Which,
    choice: model_options.ModelChoice | None = None,
    limits: Limits | None = None,
    checks: Checks | None = None,
) -> Iterator[Library]:
    with kvgraft.connect() as registry:
        yield Library(
            registry,
            which.library,
            verifiers=checks.verifiers() if checks else [],
            sandbox=(limits or Limits()).sandbox(),
            embedder=which.embedder,
            load_worker=(lambda: choice.load(registry)) if choice else None,
        )


def _teller(as_json: bool) -> Callable[[Outcome], None]:
    def tell(outcome: Outcome) -> None:
        if not as_json and (not outcome.ok or sys.stderr.isatty()):
            where = f"line {outcome.line}" if outcome.line else f"entry {outcome.entry}"
            output.note(f"{where}: {outcome.status}" + (f": {outcome.reason}" if outcome.reason else ""))

    return tell


def _finish(
    outcomes: Sequence[Outcome], as_json: bool, pages: Indexed | None = None, remark: str = ""
) -> None:
    counts, spent = Counter(outcome.status for outcome in outcomes), sum(o.decode_tokens for o in outcomes)
    said = ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "none"
    text = f"Entries: {said}" + (f", with {output.counted(spent, 'decode token')}" if spent else "") + remark
    facts = {"counts": counts, "entries": [asdict(outcome) for outcome in outcomes]}
    output.report(
        as_json, facts | (asdict(pages) if pages else {}), text + (f"\n{_pages(pages)}" if pages else "")
    )
    if not all(outcome.ok for outcome in outcomes):
        raise typer.Exit(KvgraftError.exit_code)


def _pages(done: Indexed) -> str:
    held = f"{output.counted(done.pages, 'page')} in {output.counted(done.files, 'file')}"
    lines = [f"Removed {name}, which is gone" for name in done.removed]
    return "\n".join(
        [*lines, f"{held}: {done.pages_computed:,} computed, of {done.tokens_computed:,} tokens"]
    )


@app.command()
@options.grouped
def add(
    file: File,
    which: Which,
    choice: model_options.ModelChoice,
    limits: Limits,
    checks: Checks,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Run each entry's program, and deposit those that give their answer."""
    with _opened(which, choice, limits, checks) as library:
        _finish(library.add(file, encoding=encoding, on_outcome=_teller(as_json)), as_json)


@app.command()
@options.grouped
def solve(
    file: File,
    which: Which,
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
    with _opened(which, choice, limits, checks) as library, kvgraft.connect() as registry:
        writer = (
            partial(replace(choice, model=teacher, revision=None, adapter=None).load, registry)
            if teacher
            else None
        )
        outcomes = library.solve(
            file, teacher=writer, budget=budget, seed=seed, encoding=encoding, on_outcome=_teller(as_json)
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
    with _opened(Which(name), None, limits, checks) as library:
        outcomes = library.recheck(dry_run=dry_run, on_outcome=_teller(as_json))
    _finish(outcomes, as_json, remark=" (a dry run: nothing was changed)" * dry_run)


@app.command()
@options.grouped
def index(
    paths: Annotated[list[str], Argument(metavar="PATH…", help="Text files or folders.")],
    which: Which,
    choice: model_options.ModelChoice,
    page_size: Annotated[int, Option(help="The most characters in a page.")] = _PAGE_SIZE,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Cut a corpus into pages, and deposit those that are new."""
    with _opened(which, choice) as library, output.progress("Indexing") as progress:
        done = library.index(*paths, page_size=page_size, encoding=encoding, progress=progress)
    output.report(as_json, asdict(done), _pages(done))


@app.command()
@options.grouped
def deposit(
    which: Which,
    choice: model_options.ModelChoice,
    limits: Limits,
    checks: Checks,
    as_json: options.Json = False,
) -> None:
    """Deposit every entry and page for this machine's fingerprint."""
    with _opened(which, choice, limits, checks) as library, output.progress("Depositing") as progress:
        outcomes, pages = library.deposit(on_outcome=_teller(as_json), progress=progress)
    _finish(outcomes, as_json, pages)


@app.command()
@options.grouped
def ask(
    question: Annotated[str, Argument(help="What to ask.")],
    which: Which,
    choice: model_options.ModelChoice,
    limits: Limits,
    fresh: Annotated[bool, Option("--fresh", help="Compute the entry or page as prompt text.")] = False,
    max_new_tokens: Reply = _REPLY,
    as_json: options.Json = False,
) -> None:
    """Route to one entry or page, graft it and answer. If none fits, the plain model answers."""
    with _opened(which, choice, limits) as library:
        found = library.ask(question, max_new_tokens=max_new_tokens, fresh=fresh)
    output.report(as_json, asdict(found) | {"verified": found.verified}, found.answer)
    if not as_json:
        origin = (
            f"verified by entry {found.entry}"
            if found.verified
            else found.reason or f"from {found.entry}, not verified"
        )
        grafted = output.counted(found.tokens_grafted, "token")
        output.note(f"{found.mode}: {origin}; {grafted} grafted, {found.decode_tokens:,} decoded")


def _scores(scores: Scores) -> str:
    cost = f"joules ({', '.join(scores.energy_sources)})" if scores.energy_sources else "CPU seconds"
    rows = [["", "right", "verified", "of those wrong", "grafted", "prefilled", "decoded", "seconds", cost]]
    for arm in ("plain", "text", "graft"):
        s = getattr(scores, arm)
        counts = (s.verified, s.verified_wrong, s.tokens_grafted, s.tokens_computed, s.decode_tokens)
        spent = (s.seconds, s.cpu_seconds if s.joules is None else s.joules)
        rows.append(
            [arm, f"{s.correct} of {s.questions}", *(f"{n:,}" for n in counts), *(f"{n:,.1f}" for n in spent)]
        )
    same = (
        f"Text and graft gave the same logits and output for {scores.identical} of {scores.graft.questions}."
    )
    return f"{output.table(rows)}\n{same}"


@app.command("eval")
@options.grouped
def evaluate(
    file: File,
    which: Which,
    choice: model_options.ModelChoice,
    limits: Limits,
    to: Annotated[
        str, Option("--receipts", "-o", metavar="FILE", help="Where to write them.")
    ] = "receipts.json",
    samples: Annotated[int, Option(min=1, help="The plain model votes over this many replies.")] = 1,
    max_new_tokens: Reply = _REPLY,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Compare the plain model, the library as prompt text, and the graft."""
    with _opened(which, choice, limits) as library, output.progress("Evaluating") as progress:
        scores = library.evaluate(
            file, to, max_new_tokens=max_new_tokens, samples=samples, encoding=encoding, progress=progress
        )
    output.report(as_json, asdict(scores) | {"receipts": to}, f"{_scores(scores)}\nThe receipts are in {to}.")


@app.command()
def check(
    file: Annotated[str, Argument(metavar="RECEIPTS", help="What `library eval` wrote.")],
    as_json: options.Json = False,
) -> None:
    """Check an evaluation's receipts, and score them again. It needs no model."""
    scores, trusted = Library.check_receipts(file)
    signed = f"Signed by key {scores.signer[:16]}, which is {'' if trusted else 'NOT '}trusted here."
    output.report(as_json, asdict(scores) | {"trusted": trusted}, f"{_scores(scores)}\n{signed}")


@app.command()
def ls(name: Name = "default", as_json: options.Json = False) -> None:
    """List a library's entries and files."""
    with _opened(Which(name)) as library:
        held, indexed = library.contents()
    entries = [
        {
            "id": e.id,
            **asdict(e.problem),
            "transfers": e.transfers,
            "verifiers": e.verifiers,
            "author": e.author,
        }
        for e in held
    ]
    files = [asdict(file) for file in indexed]
    rows = [
        (e.id, "yes" if e.transfers else "no", str(e.problem.answer)[:24], e.problem.question[:80])
        for e in held
    ]
    tables: list[list[Sequence[object]]] = [
        [("ENTRY", "TRANSFERS", "ANSWER", "QUESTION"), *rows],
        [("FILE", "PAGES"), *((f["name"], f["pages"]) for f in files)],
    ]
    text = "\n\n".join(output.table(table) for table in tables if len(table) > 1)
    output.report(as_json, {"entries": entries, "files": files}, text or "The library is empty.")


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
    with _opened(Which(name)) as library:
        library.remove(*names) if names else library.destroy()
    output.report(
        as_json, {"removed": names or [name]}, f"Removed {', '.join(names or [f'the library {name}'])}"
    )
