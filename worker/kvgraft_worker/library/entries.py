"""Growing a library, only through verification, and withdrawing what no longer passes."""

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import msgspec

from kvgraft.errors import Erased, InvalidInput, LimitExceeded, NotFound, TrustError
from kvgraft_worker.library import prompts
from kvgraft_worker.library.matching import answers, template
from kvgraft_worker.library.matching.programs import traits
from kvgraft_worker.library.problems import Problem, Row, with_numbers
from kvgraft_worker.library.programs import verifiers
from kvgraft_worker.library.programs.sandbox import Inconclusive, Rejected, Sandbox
from kvgraft_worker.library.results import Outcome
from kvgraft_worker.library.storage import index, state_dates
from kvgraft_worker.library.storage.index import Index, LibraryEntry
from kvgraft_worker.library.workspace import Workspace
from kvgraft_worker.worker import Worker

_SAVE_SECONDS = 30
_TEMPERATURE = 0.8
_CANDIDATE_TOKENS = 2_048


class EntryWriter:
    """Verifies and deposits entries, and saves them to the index now and then, and at the end.

    `known` has the library's entries by id, with those that are not saved yet. It also remembers which tags
    have state for this machine.
    """

    def __init__(self, space: Workspace) -> None:
        self._space = space
        current = space.store.find()
        self._embedder = space.embedder(current)
        self.known = dict(current.entries) if current else {}
        self._stored = space.store.tags(space.worker.fingerprint.digest)
        self._unsaved: dict[str, LibraryEntry] = {}
        self._saved_at = time.monotonic()

    def save(self) -> None:
        if self._unsaved:
            self._space.update(lambda old: msgspec.structs.replace(old, entries=old.entries | self._unsaved))
        self._unsaved = {}
        self._saved_at = time.monotonic()

    def deposit(self, entry: LibraryEntry, *, renew: bool = False) -> bool:
        """Store a verified entry's state for this machine. Returns False if it was there already.

        With `renew`, state that has an earlier day's date is stored again.
        """
        store = self._space.store
        worker = self._space.worker
        if entry.tag in self._stored and not (renew and state_dates.is_stale(worker.core, store, entry.tag)):
            with suppress(TrustError, NotFound):
                store.require_verified(entry)
                return False
        store.pin()
        try:
            artifact = worker.deposit(worker.chat(prompts.worked(entry)), store.target(entry.tag))
        except (LimitExceeded, Erased) as error:
            raise Rejected(str(error)) from None
        store.attest(entry, artifact)
        self._stored.add(entry.tag)
        return True

    def add(self, problem: Problem, author: str = "") -> Outcome:
        """Verify a problem's program, and make it an entry. Raises `Rejected` unless it verifies."""
        space = self._space
        name = index.entry_id(problem.question)
        if name not in self.known and len(self.known) >= index.MOST_ENTRIES:
            raise Rejected(f"the library is at its limit of {index.MOST_ENTRIES:,} entries")
        output = verifiers.verify(problem, space.sandbox, space.verifiers)
        entry = LibraryEntry(
            question=problem.question,
            program=problem.program,
            arguments=json.dumps(problem.arguments, ensure_ascii=False),
            answer=output,
            examples=json.dumps(problem.examples, ensure_ascii=False),
            verifiers=tuple(verifier.name for verifier in space.verifiers),
            transfers=False,
            author=author,
            vectors=self._embedder.embed(problem.question),
        )
        if entry.is_general and traits(problem.program).reads_all:
            entry = msgspec.structs.replace(
                entry, transfers=template.can_vary(problem.question, problem.arguments)
            )
        changed = self.deposit(entry)
        known = self.known.get(name)
        if known is None or msgspec.structs.replace(known, vectors=entry.vectors) != entry:
            self.known[name] = entry
            self._unsaved[name] = entry
            changed = True
        if time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self.save()
        return Outcome("added" if changed else "unchanged", name)


@contextmanager
def adding(space: Workspace) -> Iterator[EntryWriter]:
    space.sandbox.require()
    session = EntryWriter(space)
    try:
        yield session
    finally:
        session.save()


def _runs(problem: Problem, sandbox: Sandbox) -> bool:
    try:
        return bool(verifiers.verify(problem, sandbox, ()))
    except Rejected:
        return False


def _meant(row: Row, sandbox: Sandbox) -> Problem:
    """Choose, of the ways to read a row's numbers, the one with which its program gives its answer."""
    if row.problem is None:
        raise Rejected(row.fault)
    # A reading may have two forms: with its arguments as numbers, which is preferred, and as they were given.
    groups = [[with_numbers(each), each] if with_numbers(each) != each else [each] for each in row.readings]
    if sum(map(len, groups)) > 1 and row.problem.program and row.problem.answer is not None:
        first_to_run = (next((form for form in group if _runs(form, sandbox)), None) for group in groups)
        candidates = [problem for problem in first_to_run if problem]
    else:
        candidates = [group[0] for group in groups]
    arguments_differ = len({repr(problem.arguments) for problem in candidates}) > 1
    if arguments_differ or (len(candidates) > 1 and not row.problem.program):
        raise Rejected(Row(row.line, candidates[0], others=tuple(candidates[1:])).doubt)
    return candidates[0] if candidates else row.problem


def each_row(
    rows: Sequence[Row], sandbox: Sandbox, handle: Callable[[Problem], Outcome]
) -> Iterator[Outcome]:
    """Handle each row's problem, and yield its outcome. A question with a second solution is rejected."""
    accepted: dict[str, tuple[int, Problem]] = {}
    for row in rows:
        try:
            problem = _meant(row, sandbox)
            name = index.entry_id(problem.question)
            line, earlier = accepted.get(name, (row.line, problem))
            if earlier != problem:
                raise Rejected(f"line {line} has the same question, with another solution")
            outcome = handle(problem)
        except Rejected as error:
            outcome = Outcome("rejected", reason=str(error))
        else:
            if outcome.ok:
                accepted[name] = line, problem
        yield replace(outcome, line=row.line)


def author(writer: Worker) -> str:
    return writer.core.runner.engine.origin.model or "a model"


def program_in(reply: str) -> str:
    """Return a reply's code up to its closing fence, without the calls that show it off."""
    code = prompts.PROGRAM.partition("\n")[2] + reply.partition("```")[0]
    return re.split(r"\n(?=print\(|if __name__|# (?:Test|Example))", code)[0].strip()


def solve(
    session: EntryWriter, space: Workspace, problem: Problem, writer: Worker, budget: int, seed: int
) -> Outcome:
    """Have a model write programs until one verifies. The first is greedy, and the rest are sampled."""
    if problem.program:
        return session.add(problem)
    verifiers.require_checkable(problem, space.verifiers)
    known = session.known.get(index.entry_id(problem.question))
    if known and problem.answer is not None and answers.same(known.answer, problem.answer):
        with suppress(Rejected):
            given = replace(problem, program=known.program, arguments=known.problem.arguments)
            return session.add(
                replace(given, examples=given.examples or known.problem.examples), known.author
            )
    asked = prompts.asking(writer, prompts.to_solve(problem), prompts.PROGRAM)
    spent = 0
    attempts = 0
    failures: dict[str, str] = {}
    while spent < budget:
        try:
            reply = writer.generate(
                asked,
                max_new_tokens=min(budget - spent, _CANDIDATE_TOKENS, max(budget // 4, 256)),
                temperature=_TEMPERATURE if attempts else 0,
                seed=seed + attempts,
                until=lambda text: "```" in text,
            )
        except LimitExceeded as error:
            raise Rejected(str(error)) from None
        spent += max(reply.token_count, 1)
        attempts += 1
        program = program_in(reply.text)
        try:
            if program not in failures:
                return replace(
                    session.add(replace(problem, program=program), author(writer)), decode_tokens=spent
                )
        except Rejected as error:
            failures[program] = str(error)
    reason = f"none of {attempts} candidates verified; the first: {next(iter(failures.values()))}"
    return Outcome("unsolved", reason=reason, decode_tokens=spent)


def check_again(space: Workspace, entry: LibraryEntry) -> Outcome:
    """Verify an entry again, with those of its verifiers that were given. Raises `Rejected` if one fails."""
    given = [verifier for verifier in space.verifiers if verifier.name in entry.verifiers]
    verifiers.verify(entry.problem, space.sandbox, given)
    if missing := [name for name in entry.verifiers if name not in {verifier.name for verifier in given}]:
        return Outcome(
            "unchecked", entry.id, reason=f"its program passes, but its verifier {missing[0]!r} was not given"
        )
    return Outcome("passed", entry.id)


def recheck(space: Workspace, dry_run: bool) -> Iterator[Outcome]:
    for entry in space.store.load().entries.values():
        try:
            outcome = check_again(space, entry)
        except Inconclusive as error:
            outcome = Outcome("unchecked", entry.id, reason=str(error))
        except Rejected as error:
            outcome = Outcome("withdrawn", entry.id, reason=str(error))
            if not dry_run:
                withdraw(space, [entry], [])
        yield outcome


def withdraw(space: Workspace, entries: Sequence[LibraryEntry], files: Sequence[str]) -> None:
    """Remove entries and files from the index. An entry that has been replaced meanwhile stays."""

    def without(old: Index | None) -> Index:
        if old is None:
            raise InvalidInput(f"the library {space.store.name} was removed meanwhile")
        kept = {name: entry for name, entry in old.entries.items() if entry not in entries}
        return msgspec.structs.replace(
            old, entries=kept, files={n: f for n, f in old.files.items() if n not in files}
        )

    space.store.update(without)


def deposit_here(space: Workspace, entries: Sequence[LibraryEntry]) -> Iterator[Outcome]:
    """Deposit entries for this machine. A key signs only what it saw pass, so each is verified again."""
    with adding(space) as session:
        for entry in entries:
            try:
                outcome = check_again(space, entry)
                if outcome.ok:
                    outcome = Outcome(
                        "added" if session.deposit(entry, renew=True) else "unchanged", entry.id
                    )
            except Rejected as error:
                outcome = Outcome("rejected", entry.id, reason=str(error))
            yield outcome
