"""The gate: nothing enters a library unless its program runs, and every verifier passes it."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Protocol

from kvgraft.base import limits
from kvgraft.errors import InvalidInput, NotFound
from kvgraft_worker.library.matching import answers
from kvgraft_worker.library.problems import FIELD_CHARACTERS, Problem
from kvgraft_worker.library.programs import tracing
from kvgraft_worker.library.programs.sandbox import Inconclusive, Rejected, Sandbox


class Verifier(Protocol):
    """A check of your own, beside the one that a program gives its answer."""

    @property
    def name(self) -> str:
        """The verifier's name, which is signed with each entry that it passes."""

    def check(self, problem: Problem, sandbox: Sandbox) -> None:
        """Raise `Rejected` if the solution is wrong. `problem.answer` is what its program returned."""


class CommandVerifier:
    """Passes a solution if a shell command succeeds beside solution.py, problem.json and `folder`'s files."""

    def __init__(self, command: str, folder: str | os.PathLike[str] | None = None) -> None:
        if not command.strip():
            raise InvalidInput("the test command is empty")
        if folder is not None and not Path(folder).is_dir():
            raise NotFound(f"there is no folder {folder}")
        self.name = f"command: {command}"
        self._command = command
        self._folder = folder

    def check(self, problem: Problem, sandbox: Sandbox) -> None:
        files = {"solution.py": problem.program + "\n", "problem.json": json.dumps(asdict(problem))}
        sandbox.run(self._command, files, self._folder)


def _checked_output(problem: Problem, sandbox: Sandbox) -> str:
    """Run every case, and return the first one's output. Exact arithmetic is tried before Python's floats."""
    cases = [(problem.arguments, problem.answer), *problem.examples]
    exact: Sequence[str | None] = [None] * len(cases)
    with suppress(Rejected):
        traces = tracing.trace(sandbox, problem.program, [arguments for arguments, _ in cases])
        exact = [trace.answer for trace in traces]
    outputs: list[str] = []
    for (arguments, expected), output in zip(cases, exact, strict=True):
        if output is None or (expected is not None and not answers.gives(output, expected)):
            plain = sandbox.solve(problem.program, arguments)
            if expected is not None and not answers.gives(plain, expected):
                where = f" for {list(arguments)!r:.60}" if outputs else ""
                given = output or plain
                raise Rejected(f"the program gives {given:.80}{where}, and the answer is {expected:.80}")
            outputs.append(plain)
        else:
            outputs.append(output)
    return outputs[0]


def verify(problem: Problem, sandbox: Sandbox, verifiers: Sequence[Verifier]) -> str:
    """Run a problem's program and its verifiers. Returns the output, or raises `Rejected`."""
    if not problem.program:
        raise Rejected("it has no program: `kvgraft library solve` can have a model write one")
    require_checkable(problem, verifiers)
    output = _checked_output(problem, sandbox)
    if len(output) > FIELD_CHARACTERS:
        raise Rejected(f"the program's output is over the limit of {FIELD_CHARACTERS:,} characters")
    for verifier in verifiers:
        try:
            verdict = verifier.check(replace(problem, answer=output), sandbox)  # type: ignore[func-returns-value]
        except (Rejected, AssertionError) as error:
            kind = Inconclusive if isinstance(error, Inconclusive) else Rejected
            raise kind(f"{verifier.name}: {str(error) or 'an assertion failed'}") from None
        if verdict is False:
            raise Rejected(f"{verifier.name}: it returned False")
    return output


def require_checkable(problem: Problem, verifiers: Sequence[Verifier]) -> None:
    if problem.answer is None and not verifiers:
        raise Rejected("it has no answer, and there is no other verifier")


def require_verifiers(verifiers: Sequence[Verifier]) -> None:
    for verifier in verifiers:
        if not (isinstance(getattr(verifier, "name", None), str) and hasattr(verifier, "check")):
            raise InvalidInput(
                f"{verifier!r:.80} is no verifier: it needs a name and check(problem, sandbox)"
            )
        limits.require_at_most(1_000, len(verifier.name), "characters in a verifier's name")
