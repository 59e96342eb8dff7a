"""Answering a question from one entry or one page, or with the plain model."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import KvgraftWarning, LimitExceeded, NotFound, TrustError
from kvgraft_worker.base.prompt import Message
from kvgraft_worker.base.results import Generation
from kvgraft_worker.library import prompts
from kvgraft_worker.library.matching import answers, template
from kvgraft_worker.library.programs.sandbox import Rejected
from kvgraft_worker.library.results import Answer, Citation, Mode
from kvgraft_worker.library.storage import index
from kvgraft_worker.library.storage.index import Entry, Index
from kvgraft_worker.library.workspace import Workspace
from kvgraft_worker.worker import Worker

# A page is taken if it is this near in meaning, or has this much of the question's words and is not far.
_NEAR, _NOT_FAR, _COVERED = 0.5, 0.15, 0.55
_SPARE_TOKENS = 8


class Attempts:
    """The model's runs for one question."""

    def __init__(self, worker: Worker, *, fresh: bool) -> None:
        self._worker, self._fresh = worker, fresh
        self._runs: list[Generation] = []
        self._prompt = ""

    def run(self, context: Sequence[Message], question: str, cue: str, most: int, **options: Any) -> str:
        asked = prompts.asking(self._worker, [*context, prompts.user(question)], cue)
        reply = self._worker.generate(asked, fresh=self._fresh or not context, max_new_tokens=most, **options)
        self._runs.append(reply)
        self._prompt = Digest.of(canonical.encode(asked.segments)).hex
        if context and not self._fresh and reply.grafted < asked.tokens - len(asked.segments[-1]):
            warnings.warn(
                "the library's state was computed and not grafted, which gives the same answer later: "
                "`kvgraft library deposit` stores it for this machine",
                KvgraftWarning,
                stacklevel=1,
            )
        return reply.text

    def answer(
        self,
        text: str,
        mode: Mode,
        entry: str | None = None,
        *,
        citation: Citation | None = None,
        reason: str | None = None,
    ) -> Answer:
        last = self._runs[-1]
        return Answer(
            answer=text.strip(),
            mode=mode,
            entry=entry,
            citation=citation,
            reason=reason,
            decode_tokens=sum(len(run.tokens) for run in self._runs),
            tokens_grafted=sum(run.grafted for run in self._runs),
            tokens_computed=sum(run.computed for run in self._runs),
            seconds_to_first_token=last.seconds,
            artifact=last.artifact,
            prompt_sha256=self._prompt,
            logits_sha256=last.logits_sha256,
        )


def match(space: Workspace, current: Index, question: str) -> tuple[Entry, list[Any]] | None:
    """The nearest entry that asks the same thing, and the arguments that this question gives it."""
    own = current.entries.get(index.entry_id(question))
    if own and template.arguments_for(own.question, own.values, question) == own.values:
        return own, own.values
    entries = list(current.entries.values())
    nearest = (
        [
            entries[c.place]
            for c in space.router.nearest(current, question, space.embedder(current), "entries")
        ]
        if entries
        else []
    )
    bound = [(e, template.arguments_for(e.question, e.values, question, e.program)) for e in nearest]
    fitting = [
        (e, values) for e, values in bound if values is not None and (values == e.values or e.transfers)
    ]
    return min(fitting, key=lambda pair: pair[1] != pair[0].values, default=None)


def _call_in(reply: str) -> list[Any] | None:
    """The arguments of a call whose opening has been given."""
    for end in (at for at, character in enumerate(reply) if character == ")"):
        for parse in (json.loads, ast.literal_eval):
            with (
                suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                return list(parse(f"[{reply[:end]}]"))
    return None


def _read(
    attempts: Attempts,
    entry: Entry,
    question: str,
    cues: Sequence[str],
    length: int,
    done: Callable[[str], bool],
    right: Callable[[str], bool],
) -> None:
    """Have the model write what it should, with each cue in turn. A token has at least one byte."""
    for cue in cues:
        reply = attempts.run(prompts.worked(entry), question, cue, length + _SPARE_TOKENS, until=done)
        if right(reply):
            return
    raise Rejected(f"the model misread it as {reply.strip()!r:.60}")


def _from_entry(
    space: Workspace, attempts: Attempts, entry: Entry, values: list[Any], question: str
) -> Answer:
    space.store.require_verified(entry)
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
        return attempts.answer(entry.answer, "recurrence", entry.id)
    space.sandbox.require()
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
        lambda text: _call_in(opening + text) is not None,
        lambda text: _call_in(opening + text) == values,
    )
    return attempts.answer(space.sandbox.solve(entry.program, values), "transfer", entry.id)


def cite(space: Workspace, current: Index, question: str) -> Citation | None:
    best = (
        next(iter(space.router.nearest(current, question, space.embedder(current), "pages")), None)
        if current.files
        else None
    )
    if best is None or not (best.cosine >= _NEAR or (best.cosine >= _NOT_FAR and best.coverage >= _COVERED)):
        return None
    shelf = space.store.shelf(best.shelf)
    page = shelf.pages[best.place]
    return Citation(shelf.file, page.first_line, page.last_line, page.text)


def ask(space: Workspace, question: str, most: int, *, fresh: bool) -> Answer:
    current, attempts = space.store.load(), Attempts(space.worker, fresh=fresh)
    space.embedder(current)  # One that is not the library's own is refused, whatever the question.
    reason = "no entry asks the same thing" + (", and no page is near enough" if current.files else "")
    if found := match(space, current, question):
        try:
            return _from_entry(space, attempts, *found, question)
        except (Rejected, TrustError, NotFound, LimitExceeded) as error:
            reason = f"the entry {found[0].id} matches, but {error}"
    elif citation := cite(space, current, question):
        reply = attempts.run(prompts.page(citation.text), question, "", most)
        return attempts.answer(reply, "page", str(citation), citation=citation)
    return attempts.answer(attempts.run([], question, "", most), "unverified", reason=reason)
