"""Running a program through the `tracer` package in the sandbox, and reading what that reports."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from importlib import resources
from typing import Any

import msgspec

from kvgraft_worker.library.matching import answers
from kvgraft_worker.library.programs.sandbox import UNREADABLE, Rejected, Sandbox, answer_of

_TRACER_PACKAGE = "kvgraft_tracer"
"""What the tracer is called in the sandbox, where it must not hide a module that a program imports."""
_TRACER_PROGRAM = f"from {_TRACER_PACKAGE}.runs import solve"


@dataclass(frozen=True, slots=True)
class Trace:
    """One run of a program in exact arithmetic."""

    answer: str
    outcomes: tuple[tuple[int, str], ...]
    """Each step's number with what it gave, such as "`n / seats` is a positive fraction". The answer is 0."""
    is_rounded: bool
    """Whether a number may have had more digits than the float that held it."""
    has_rounded_half: bool
    """Whether it rounded an exact half, which plain floats may take to the other side."""
    unfollowed: tuple[str, ...]
    """The steps that may have rounded a number where the tracer cannot see it."""


class _Reported(msgspec.Struct):
    """One run as the tracer reports it, in JSON. `exact` is the result as a fraction, if it is one."""

    result: Any
    exact: str | None
    outcomes: tuple[tuple[int, str], ...]
    is_rounded: bool
    has_rounded_half: bool
    unfollowed: tuple[str, ...]

    def trace(self) -> Trace:
        answer = answers.written(Fraction(self.exact)) if self.exact else answer_of(self.result)
        return Trace(answer, self.outcomes, self.is_rounded, self.has_rounded_half, self.unfollowed)


@cache
def _tracer_files() -> dict[str, str]:
    """Return the source of each of the tracer's modules, by its path in the sandbox."""
    return {
        f"{_TRACER_PACKAGE}/{file.name}": file.read_text("utf-8")
        for file in resources.files(__package__).joinpath("tracer").iterdir()
        if file.name.endswith(".py")
    }


def trace_each(sandbox: Sandbox, runs: Sequence[tuple[str, Sequence[Any]]]) -> list[Trace | Rejected]:
    """Trace each program on its arguments, or say why it failed. They share one run of the sandbox."""
    output = sandbox.solve(_TRACER_PROGRAM, [runs], files=_tracer_files())
    try:
        reports = msgspec.convert(json.loads(output), list[_Reported | str])
    except (ValueError, msgspec.ValidationError):
        raise Rejected(UNREADABLE) from None
    if len(reports) != len(runs):
        raise Rejected(UNREADABLE)
    return [_trace_of(report) for report in reports]


def _trace_of(report: _Reported | str) -> Trace | Rejected:
    if isinstance(report, str):
        return Rejected(report)
    try:
        return report.trace()
    except (ValueError, ZeroDivisionError):
        return Rejected(UNREADABLE)
    except Rejected as error:
        return error


def trace(sandbox: Sandbox, program: str, cases: Sequence[Sequence[Any]]) -> list[Trace]:
    """Trace a program on each list of arguments. Raises `Rejected` if any run fails."""
    traces = []
    for found in trace_each(sandbox, [(program, arguments) for arguments in cases]):
        if isinstance(found, Rejected):
            raise found
        traces.append(found)
    return traces


def answer(sandbox: Sandbox, program: str, arguments: Sequence[Any], traced: Trace) -> str:
    """Return a trace's exact answer or, if it rounded a half, plain Python's, which the author saw."""
    if traced.has_rounded_half:
        plain = sandbox.solve(program, arguments)
        is_precise = not answers.has_many_digits(f"{list(arguments)} {plain}")
        if is_precise and not answers.gives(traced.answer, plain):
            return plain
    return traced.answer


def solve(sandbox: Sandbox, program: str, arguments: Sequence[Any]) -> str:
    """Return the program's exact answer or, if it cannot be traced, what plain Python gives."""
    try:
        [traced] = trace(sandbox, program, [arguments])
    except Rejected:
        return sandbox.solve(program, arguments)
    return answer(sandbox, program, arguments, traced)
