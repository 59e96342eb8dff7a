"""How entries and pages are shown to a model. A deposit and a question must agree on every token."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvgraft_worker.base import prompt
from kvgraft_worker.base.prompt import Message, Prompt
from kvgraft_worker.library.problems import Problem
from kvgraft_worker.library.storage.index import LibraryEntry
from kvgraft_worker.worker import Worker

ANSWER = "Answer:"
CALL = "Call: solve("
PROGRAM = "```python\ndef solve("
WRITE_IT = (
    "\n\nWrite a Python function `solve` that takes the numbers in this problem, and returns its answer."
)


def arguments(values: Sequence[Any]) -> str:
    return json.dumps(list(values), ensure_ascii=False)[1:-1]


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def before_the_answer(entry: LibraryEntry) -> list[str]:
    """List the ends of a worked solution, without its answer. A longer one costs more and misleads less."""
    called = f"{CALL}{arguments(entry.values)})\n{ANSWER}"
    return [ANSWER, called, f"```python\n{entry.program}\n```\n{called}"]


def worked(entry: LibraryEntry) -> list[Message]:
    solution = f"{before_the_answer(entry)[-1]} {entry.answer}"
    return [user(entry.question), {"role": "assistant", "content": solution}]


def page(text: str) -> list[Message]:
    return [{"role": "system", "content": f"Answer the question from this text.\n\n{text}"}]


def to_solve(problem: Problem) -> list[Message]:
    """Ask for a problem's program. It never shows the answer, which a program could simply return."""
    call = f"solve({arguments(problem.arguments)})"
    return [
        user(f"{problem.question}\n\nWrite a Python function `solve` so that `{call}` returns the answer.")
    ]


def asking(worker: Worker, messages: Sequence[Message], cue: str = "", date: str | None = None) -> Prompt:
    """Make a chat whose reply is begun with `cue`."""
    chat = worker.chat(messages, date=date)
    begun = prompt.require_tokenizer(worker.core.tokenizer).encode(cue, first=False) if cue else []
    return replace(chat, segments=[*chat.segments[:-1], [*chat.segments[-1], *begun]])
