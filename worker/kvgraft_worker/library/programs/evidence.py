"""Whether an entry's known cases are evidence for its program's answer to other values.

The known cases are the entry's own and its examples. They are evidence if:

- The values are those of a known case, or each changed argument has another value in some example.
- A list or a text of a new length has an example whose length is not the entry's.
- The answer, and each step on the way to it, is of a kind that a known case has shown.
- No digit was lost, and no step may have rounded unseen.
- If the answer ignores a changed argument, examples with other values for it have taken the same steps.
- No rival of the program passes the same cases, and gives another answer.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvgraft_worker.library.matching import answers
from kvgraft_worker.library.problems import Problem
from kvgraft_worker.library.programs import rivals, tracing
from kvgraft_worker.library.programs.sandbox import Inconclusive, Rejected, Sandbox
from kvgraft_worker.library.programs.tracing import Trace

_SHORTENED = re.compile(r"-?\d\.\d{14}e\+\d+")
"""A large float that uses all its digits."""
_MOST_RIVALS = 64
_TOO_MANY_DIGITS = "these numbers have more digits than its program's floats keep"


@dataclass(frozen=True, slots=True)
class Weighed:
    """A program's answer, and whether there is evidence for it."""

    answer: str
    doubt: str | None
    """Why it is not verified. None if it is."""
    is_inconclusive: bool = False
    """Whether the doubt comes from this machine's limits."""


def _has_second_case(entry: Problem, place: int) -> bool:
    """Tell whether an example has another value for this argument, and another answer."""
    return any(
        len(arguments) == len(entry.arguments)
        and arguments[place] != entry.arguments[place]
        and not answers.same(answer, entry.answer or "")
        for arguments, answer in entry.examples
    )


def _untried_length(entry: Problem, place: int, asked: Any) -> str | None:
    """What the asked value has a new number of, if every example has as many as the entry."""
    own = rivals.lengths(entry.arguments[place])
    examples = [rivals.lengths(known[place]) for known, _ in entry.examples if len(known) > place]
    for unit, counts in rivals.lengths(asked).items():
        usual = own.get(unit, set())
        if counts - usual and not any(example.get(unit, set()) - usual for example in examples):
            return unit
    return None


def _is_example(entry: Problem, arguments: Sequence[Any]) -> bool:
    return any(list(known) == list(arguments) for known, _ in entry.examples)


def _missing_case(entry: Problem, arguments: Sequence[Any]) -> str | None:
    if _is_example(entry, arguments):
        return None
    for place, (own, asked) in enumerate(zip(entry.arguments, arguments, strict=True)):
        if own != asked and not _has_second_case(entry, place):
            return f"the entry needs an example with another value than {own!r:.40}, and another answer"
        if unit := _untried_length(entry, place, asked):
            return f"the entry needs an example with another length than {own!r:.40}, in {unit}"
    return None


def _doubt_in_traces(entry: Problem, asked: Trace, known: Sequence[Trace | Rejected]) -> str | None:
    expected = [entry.answer or "", *(answer for _, answer in entry.examples)]
    shown: set[tuple[int, str]] = set()
    for trace, answer in zip(known, expected, strict=True):
        if isinstance(trace, Rejected):
            continue  # A case that cannot be followed shows nothing.
        if answers.gives(trace.answer, answer):
            shown.update(trace.outcomes)
        elif trace.has_rounded_half:
            shown.update(outcome for outcome in trace.outcomes if "rounds a half" not in outcome[1])
        else:
            return f"its program now gives {trace.answer:.40} for a case whose answer is {answer:.40}"
    if asked.is_rounded:
        return _TOO_MANY_DIGITS
    if new := [outcome for outcome in asked.outcomes if outcome not in shown]:
        _, first = min(new)
        return f"for these values {first}, as in none of the entry's cases"
    return None


def _doubt_in_constants(
    sandbox: Sandbox, entry: Problem, arguments: Sequence[Any], answer: str
) -> str | None:
    examples = [known for known, _ in entry.examples]
    suspects = rivals.of(entry.program, entry.arguments, examples, arguments)
    if not suspects:
        return None
    if len(suspects) > _MOST_RIVALS:
        return "too many of its program's constants equal its arguments to tell them apart"
    cases = [arguments, *examples]
    runs = [(rival.program_for(case), case) for rival in suspects for case in cases]
    traces = iter(tracing.trace_each(sandbox, runs))
    for rival in suspects:
        asked, *known = (next(traces) for _ in cases)
        passes = all(
            isinstance(trace, Trace) and answers.gives(trace.answer, expected)
            for trace, (_, expected) in zip(known, entry.examples, strict=True)
        )
        if passes and isinstance(asked, Trace) and asked.answer != answer:
            return (
                f"its program's constant {rival.constant} may stand for its argument {rival.place + 1}: "
                "the entry needs an example that tells them apart"
            )
    return None


def _doubt_in_ignored(
    sandbox: Sandbox,
    entry: Problem,
    arguments: Sequence[Any],
    asked: Trace,
    examples: Sequence[Trace | Rejected],
) -> str | None:
    """Look for a constant in a form that no rival has, such as `p * 4 / 5 if d else p` for 20% off."""
    restored: dict[int, list[Any]] = {}
    for place, own in enumerate(entry.arguments):
        shown = {
            outcome
            for (known, _), trace in zip(entry.examples, examples, strict=True)
            if isinstance(trace, Trace) and len(known) > place and known[place] != own
            for outcome in trace.outcomes
        }
        if own != arguments[place] and not shown.issuperset(asked.outcomes):
            restored[place] = [*arguments[:place], own, *arguments[place + 1 :]]
    if not restored:
        return None
    traces = tracing.trace_each(sandbox, [(entry.program, case) for case in restored.values()])
    for place, trace in zip(restored, traces, strict=True):
        if isinstance(trace, Trace) and trace.answer == asked.answer:
            return (
                f"its program answers as it does for {entry.arguments[place]!r:.40}: "
                "the entry needs an example with another value that takes the same steps"
            )
    return None


def _own_answer(sandbox: Sandbox, entry: Problem) -> Weighed:
    """Return the entry's stored answer. No program runs, unless floats may have rounded it."""
    stored = entry.answer or ""
    if not answers.has_many_digits(f"{entry.arguments} {stored}"):
        return Weighed(stored, None)
    exact = tracing.solve(sandbox, entry.program, entry.arguments)
    if not answers.gives(exact, stored):
        return Weighed(exact, f"the entry's answer, {stored:.40}, is not what exact arithmetic gives")
    if _SHORTENED.fullmatch(exact):
        return Weighed(exact, _TOO_MANY_DIGITS)
    return Weighed(exact, None)


def _transfer(sandbox: Sandbox, entry: Problem, arguments: Sequence[Any]) -> Weighed:
    cases = [arguments, entry.arguments, *(known for known, _ in entry.examples)]
    asked, *known = tracing.trace_each(sandbox, [(entry.program, case) for case in cases])
    if isinstance(asked, Rejected):
        raise asked
    answer = tracing.answer(sandbox, entry.program, arguments, asked)
    doubt = _missing_case(entry, arguments) or _doubt_in_traces(entry, asked, known)
    if not doubt and answer != asked.answer:
        doubt = f"it rounds a half, for which exact arithmetic gives {asked.answer:.40}"
    if not doubt and asked.unfollowed and not _is_example(entry, arguments):
        doubt = f"{asked.unfollowed[0]} may round a number, and cannot be followed"
    doubt = doubt or _doubt_in_constants(sandbox, entry, arguments, answer)
    return Weighed(answer, doubt or _doubt_in_ignored(sandbox, entry, arguments, asked, known[1:]))


def weigh(sandbox: Sandbox, entry: Problem, arguments: Sequence[Any]) -> Weighed:
    """Give an entry's answer for these arguments. Raises `Rejected` if its program fails."""
    if list(arguments) == list(entry.arguments):
        return _own_answer(sandbox, entry)
    try:
        return _transfer(sandbox, entry, arguments)
    except Rejected as error:
        answer = tracing.solve(sandbox, entry.program, arguments)
        doubt = f"its program's steps could not be followed: {error}"
        return Weighed(answer, doubt, is_inconclusive=isinstance(error, Inconclusive))
