"""`Library`, the public class: verified solutions and paged files that answer questions."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import kvgraft
from kvgraft.config.home import Home
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.transfer.source import Progress
from kvgraft_worker.library import answer_receipts, answering, correcting, entries
from kvgraft_worker.library.matching import meaning
from kvgraft_worker.library.pages import indexing, paging
from kvgraft_worker.library.problems import Problem, Problems, check_question, read
from kvgraft_worker.library.programs.sandbox import Sandbox
from kvgraft_worker.library.programs.verifiers import Verifier, require_verifiers
from kvgraft_worker.library.results import Answer, CheckedAnswer, Indexed, Outcome, StoredEntry, StoredFile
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
        judge: str | None = None,
        reranker: str | None = None,
    ) -> None:
        """Open the library `name`, which need not exist yet.

        With a registry, `load_worker` is called when a model is needed, after the input is checked.
        `embedder`, `judge` and `reranker` are hub names or folders of the small models that search and match.
        """
        if not isinstance(worker, Worker | kvgraft.Registry):
            raise InvalidInput(f"a library takes a Worker or a Registry, not a {type(worker).__name__}")
        require_verifiers(verifiers)
        self.workspace = Workspace(
            worker,
            name,
            verifiers,
            sandbox or Sandbox(),
            embedder and str(embedder),
            load_worker,
            judge and str(judge),
            reranker and str(reranker),
        )

    def add(
        self, problems: Problems, *, encoding: str | None = None, on_outcome: OnOutcome = None
    ) -> list[Outcome]:
        """Run each problem's program, and deposit those that give their answer."""
        rows = read(problems, encoding)
        with entries.adding(self.workspace) as session:
            return _collected(entries.each_row(rows, self.workspace.sandbox, session.add), on_outcome)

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
        """Have the model or a `teacher` write each missing program in `budget` tokens, and then `add`."""
        if type(budget) is not int or budget < 1:
            raise InvalidInput(f"the budget must be a number of tokens above zero, not {budget!r}")
        rows = read(problems, encoding)
        space = self.workspace
        with entries.adding(space) as session:
            writer = teacher() if callable(teacher) else teacher or space.worker
            handle = partial(entries.solve, session, space, writer=writer, budget=budget, seed=seed)
            return _collected(entries.each_row(rows, space.sandbox, handle), on_outcome)

    def recheck(self, *, dry_run: bool = False, on_outcome: OnOutcome = None) -> list[Outcome]:
        """Run the verifiers again, and withdraw the entries that fail."""
        return _collected(entries.recheck(self.workspace, dry_run), on_outcome)

    def index(
        self,
        *paths: _Path,
        page_size: int = paging.DEFAULT_SIZE,
        encoding: str | None = None,
        progress: Progress | None = None,
    ) -> Indexed:
        """Cut files and folders into pages of at most `page_size` characters, and deposit the new ones."""
        return indexing.index_files(self.workspace, paths, page_size, encoding, progress)

    def deposit(
        self, *, on_outcome: OnOutcome = None, progress: Progress | None = None
    ) -> tuple[list[Outcome], Indexed]:
        """Deposit every entry and page for this machine's fingerprint."""
        current = self.workspace.store.load()
        held = list(current.entries.values())
        outcomes = _collected(entries.deposit_here(self.workspace, held), on_outcome) if held else []
        return outcomes, indexing.deposit_here(self.workspace, current, progress)

    def ask(
        self,
        question: str,
        *,
        max_new_tokens: int = DEFAULT_REPLY,
        fresh: bool = False,
        verified_only: bool = False,
        threshold: float | None = None,
        adapt: bool = False,
        read_out: bool = False,
    ) -> Answer:
        """Answer a question from an entry, from a page, or with the plain model.

        `max_new_tokens` bounds a free reply or a program. With `fresh`, nothing is grafted.
        With `verified_only`, an answer that is not verified is empty. `threshold` is the least confidence of
        a match by meaning. `adapt` lets the model write a program if no entry fits. With `read_out`, the
        model must also read the entry's answer or arguments out.
        """
        if threshold is not None and not (isinstance(threshold, int | float) and 0 < threshold <= 1):
            raise InvalidInput(f"the threshold must be above 0 and at most 1, not {threshold!r}")
        least = None if verified_only else threshold or meaning.THRESHOLD
        options = answering.AnswerOptions(
            max_new_tokens, least, fresh=fresh, read_out=read_out, adapt=adapt, verified_only=verified_only
        )
        return answering.ask(self.workspace, check_question(question), options)

    def correct(
        self, question: str, entry: str, *, same: bool, arguments: Sequence[Any] | None = None
    ) -> list[Any] | None:
        """Remember that a question asks the `same` as an entry, or does not.

        Returns the arguments that it gives the entry. Pass them if they cannot be told from the question.
        """
        return correcting.correct(
            self.workspace, check_question(question), entry, same=same, arguments=arguments
        )

    @staticmethod
    def check_answer(
        receipt: Mapping[str, Any], /, *, sandbox: Sandbox | None = None, home: _Path | None = None
    ) -> bool:
        """Check an answer's receipt. Says whether trusted keys gave the answer and verified its program."""
        checked = Library.inspect_receipt(receipt, sandbox=sandbox, home=home)
        return checked.trusted and checked.verifier is not None

    @staticmethod
    def inspect_receipt(
        receipt: Mapping[str, Any], /, *, sandbox: Sandbox | None = None, home: _Path | None = None
    ) -> CheckedAnswer:
        """Check an answer's receipt, run its program again, and say what that shows.

        Raises `IntegrityError` if the receipt was edited.
        """
        if not isinstance(receipt, Mapping):
            raise InvalidInput("there is no receipt: only an answer that a program gave has one")
        return answer_receipts.check(receipt, sandbox or Sandbox(), Home(home))

    def evaluate(
        self,
        problems: Problems,
        receipts: _Path | None = None,
        *,
        max_new_tokens: int = DEFAULT_REPLY,
        samples: int = 1,
        encoding: str | None = None,
        progress: Progress | None = None,
        adapt: bool = False,
    ) -> Scores:
        """Ask each question plainly, with prompt text, with a graft, and as `ask` does.

        The first votes over `samples`, and the last may `adapt`.
        """
        named = isinstance(problems, str | os.PathLike) and receipts is not None
        if named and os.path.realpath(str(problems)) == os.path.realpath(str(receipts)):
            raise InvalidInput(f"the receipts would overwrite {problems}: choose another file")
        return evaluation.evaluate(
            self.workspace, read(problems, encoding), receipts, max_new_tokens, samples, progress, adapt=adapt
        )

    @staticmethod
    def check_receipts(path: _Path, /, *, home: _Path | None = None) -> tuple[Scores, bool]:
        """Check what `evaluate` wrote, and score it again. Also says whether its signer is trusted here."""
        return receipt_files.check(path, Home(home))

    def contents(self) -> tuple[list[StoredEntry], list[StoredFile]]:
        """List the library's entries, with how they were verified, and its files."""
        held = self.workspace.store.load()
        return (
            [
                StoredEntry(e.id, e.problem, e.transfers, e.verifiers, e.author or None)
                for e in held.entries.values()
            ],
            [StoredFile(name, file.pages, file.digest) for name, file in held.files.items()],
        )

    def entries(self) -> dict[str, Problem]:
        """Return the library's problems, by the id of their entry."""
        return {name: entry.problem for name, entry in self.workspace.store.load().entries.items()}

    def remove(self, *names: str) -> None:
        """Remove entries by id, and files by name."""
        current = self.workspace.store.load()
        if unknown := [name for name in names if name not in current.entries and name not in current.files]:
            raise NotFound(
                f"the library {self.workspace.store.name} has no entry or file {unknown[0]!r:.100}"
            )
        entries.withdraw(self.workspace, [current.entries[n] for n in names if n in current.entries], names)

    def destroy(self) -> None:
        """Remove the whole library, for every fingerprint."""
        self.workspace.store.remove()
        shutil.rmtree(self.workspace.routes, ignore_errors=True)
