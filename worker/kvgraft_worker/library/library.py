"""The public class."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import kvgraft
from kvgraft.config.home import Home
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.transfer.source import Progress
from kvgraft_worker.library import answering, corpus, entries, paging
from kvgraft_worker.library.problems import Problem, Problems, check_question, read
from kvgraft_worker.library.programs.sandbox import Sandbox
from kvgraft_worker.library.programs.verifiers import Verifier, require_verifiers
from kvgraft_worker.library.results import Answer, Indexed, Outcome, StoredEntry, StoredFile
from kvgraft_worker.library.scoring import evaluation
from kvgraft_worker.library.scoring import receipts as receipt_files
from kvgraft_worker.library.scoring.receipts import Scores
from kvgraft_worker.library.workspace import Workspace
from kvgraft_worker.worker import Worker

OnOutcome: TypeAlias = Callable[[Outcome], None] | None
_Path: TypeAlias = str | os.PathLike[str]

DEFAULT_BUDGET = 2_048
DEFAULT_REPLY = 128


def _collected(outcomes: Iterable[Outcome], on_outcome: OnOutcome) -> list[Outcome]:
    found = []
    for outcome in outcomes:
        found.append(outcome)
        if on_outcome:
            on_outcome(outcome)
    return found


class Library:
    """Verified solutions and paged files, in a worker's registry. With only a registry, it runs no model."""

    def __init__(
        self,
        worker: Worker | kvgraft.Registry,
        name: str = "default",
        *,
        verifiers: Sequence[Verifier] = (),
        sandbox: Sandbox | None = None,
        embedder: str | None = None,
        load_worker: Callable[[], Worker] | None = None,
    ) -> None:
        """With a registry, `load_worker` is called when a model is needed, after the input is checked."""
        if not isinstance(worker, Worker | kvgraft.Registry):
            raise InvalidInput(f"a library takes a Worker or a Registry, not a {type(worker).__name__}")
        require_verifiers(verifiers)
        self._space = Workspace(
            worker, name, verifiers, sandbox or Sandbox(), embedder and str(embedder), load_worker
        )

    def add(
        self, problems: Problems, *, encoding: str | None = None, on_outcome: OnOutcome = None
    ) -> list[Outcome]:
        """Run each problem's program, and deposit those that give their answer."""
        rows = read(problems, encoding)
        with entries.adding(self._space) as session:
            return _collected(entries.each_row(rows, session.add), on_outcome)

    def solve(
        self,
        problems: Problems,
        *,
        teacher: Worker | Callable[[], Worker] | None = None,
        budget: int = DEFAULT_BUDGET,
        seed: int = 0,
        encoding: str | None = None,
        on_outcome: OnOutcome = None,
    ) -> list[Outcome]:
        """`add`, after the model or a `teacher` writes the missing programs, in `budget` tokens for each."""
        if type(budget) is not int or budget < 1:
            raise InvalidInput(f"the budget must be a number of tokens above zero, not {budget!r}")
        rows, space = read(problems, encoding), self._space
        with entries.adding(space) as session:
            writer = teacher() if callable(teacher) else teacher or space.worker
            handle = partial(entries.solve, session, space, writer=writer, budget=budget, seed=seed)
            return _collected(entries.each_row(rows, handle), on_outcome)

    def recheck(self, *, dry_run: bool = False, on_outcome: OnOutcome = None) -> list[Outcome]:
        """Run the verifiers again, and withdraw the entries that fail."""
        return _collected(entries.recheck(self._space, dry_run), on_outcome)

    def index(
        self,
        *paths: _Path,
        page_size: int = paging.DEFAULT_SIZE,
        encoding: str | None = None,
        progress: Progress | None = None,
    ) -> Indexed:
        """Cut files and folders into pages of at most `page_size` characters, and deposit the new ones."""
        return corpus.index_files(self._space, paths, page_size, encoding, progress)

    def deposit(
        self, *, on_outcome: OnOutcome = None, progress: Progress | None = None
    ) -> tuple[list[Outcome], Indexed]:
        """Deposit every entry and page for this machine's fingerprint."""
        current = self._space.store.load()
        held = list(current.entries.values())
        outcomes = _collected(entries.deposit_here(self._space, held), on_outcome) if held else []
        return outcomes, corpus.deposit_here(self._space, current, progress)

    def ask(self, question: str, *, max_new_tokens: int = DEFAULT_REPLY, fresh: bool = False) -> Answer:
        """`max_new_tokens` bounds a free reply. With `fresh`, the entry or page is prompt text."""
        return answering.ask(self._space, check_question(question), max_new_tokens, fresh=fresh)

    def evaluate(
        self,
        problems: Problems,
        receipts: _Path | None = None,
        *,
        max_new_tokens: int = DEFAULT_REPLY,
        samples: int = 1,
        encoding: str | None = None,
        progress: Progress | None = None,
    ) -> Scores:
        """Ask each question plainly, with prompt text and with a graft. The first votes over `samples`."""
        named = isinstance(problems, str | os.PathLike) and receipts is not None
        if named and os.path.realpath(str(problems)) == os.path.realpath(str(receipts)):
            raise InvalidInput(f"the receipts would overwrite {problems}: choose another file")
        return evaluation.evaluate(
            self._space, read(problems, encoding), receipts, max_new_tokens, samples, progress
        )

    @staticmethod
    def check_receipts(path: _Path, /, *, home: _Path | None = None) -> tuple[Scores, bool]:
        """Check what `evaluate` wrote, and score it again. Also says whether its signer is trusted here."""
        return receipt_files.check(path, Home(home))

    def contents(self) -> tuple[list[StoredEntry], list[StoredFile]]:
        """Its entries, with how they were verified, and its files."""
        held = self._space.store.load()
        return (
            [
                StoredEntry(e.id, e.problem, e.transfers, e.verifiers, e.author or None)
                for e in held.entries.values()
            ],
            [StoredFile(name, file.pages, file.digest) for name, file in held.files.items()],
        )

    def entries(self) -> dict[str, Problem]:
        """Its problems, by the id of their entry."""
        return {name: entry.problem for name, entry in self._space.store.load().entries.items()}

    def remove(self, *names: str) -> None:
        """Remove entries by id, and files by name."""
        current = self._space.store.load()
        if unknown := [name for name in names if name not in current.entries and name not in current.files]:
            raise NotFound(f"the library {self._space.store.name} has no entry or file {unknown[0]!r:.100}")
        entries.withdraw(self._space, [current.entries[n] for n in names if n in current.entries], names)

    def destroy(self) -> None:
        """Remove the whole library, for every fingerprint."""
        self._space.store.remove()
        shutil.rmtree(self._space.routes, ignore_errors=True)
