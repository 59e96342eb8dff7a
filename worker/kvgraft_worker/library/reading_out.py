"""Having the model read a grafted entry out, which is how a graft is compared with prompt text."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from kvgraft_worker.library import prompts
from kvgraft_worker.library.attempts import Attempts, call_in
from kvgraft_worker.library.matching import answers
from kvgraft_worker.library.programs.sandbox import Rejected
from kvgraft_worker.library.storage.index import LibraryEntry

_SPARE_TOKENS = 8


def _read(
    attempts: Attempts,
    entry: LibraryEntry,
    question: str,
    cues: Sequence[str],
    length: int,
    done: Callable[[str], bool],
    right: Callable[[str], bool],
) -> None:
    """Have the model write what it should, with each cue in turn. A token has at least one byte."""
    for cue in cues:
        reply = attempts.run(entry, question, cue, length + _SPARE_TOKENS, until=done)
        if right(reply):
            return
    raise Rejected(f"the model misread it as {reply.strip()!r:.60}")


def read_out(attempts: Attempts, entry: LibraryEntry, values: list[Any], question: str) -> None:
    """Raise `Rejected` unless the model writes the entry's answer or, for other values, the arguments."""
    call = prompts.arguments(values)
    if values == entry.values:
        lines = entry.answer.strip().count("\n") + 1

        def reads_out(reply: str) -> bool:
            said = "\n".join(reply.strip().split("\n")[:lines])
            without_unit = re.sub(r"(?<=\d)( [^\W\d]+){1,3}\.?$", "", said)
            return any(
                answers.same(text, entry.answer) for text in (said, said.removesuffix("."), without_unit)
            )

        cues = prompts.before_the_answer(entry)
        length = len(entry.answer.encode())
        _read(
            attempts,
            entry,
            question,
            cues,
            length,
            lambda text: text.lstrip().count("\n") >= lines,
            reads_out,
        )
        return
    # A small model drops the bracket or quote that opens an argument, so it is given.
    opening = call[0] if call[0] in '["' else ""
    cues = [prompts.CALL + opening, f"{question}\n{prompts.CALL}{opening}"]
    length = len(call.encode())
    _read(
        attempts,
        entry,
        question,
        cues,
        length,
        lambda text: call_in(opening + text) is not None,
        lambda text: call_in(opening + text) == values,
    )
