"""A chat as a prompt.

It is cut where each question starts, where each reply starts, and after each part with `cache_control`.
So the tokens before a question never depend on the question.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft_worker.base.engine import Engine
from kvgraft_worker.base.prompt import Prompt, Tokenizer, check_text, require_room
from kvgraft_worker.core.chat import cutting, messages, omissions
from kvgraft_worker.core.chat.messages import Turn
from kvgraft_worker.core.chat.template import QUESTION, Template

_ASKING = ("user", "tool")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_MARK = "\ufdd0mark\ufdd0"
_QUESTION_STARTS = ("What", "a", "7", "\u5b57")
_SPACED_STARTS = ("\nA", "\n\nA", " A")
_OTHER_STARTS = ("A", "s", "e", "ing", "7", ".", "(", '"')
_MOST_BACK = 8
_REWRITTEN = (
    "the model's chat template rewrites earlier turns as a chat grows, for example by moving the system "
    "prompt to the last question, so this turn does not start as the one before did"
)


@dataclass(frozen=True, slots=True)
class Question:
    """What follows a context, framed as that context was."""

    text: str
    fields: Mapping[str, Any]


def _escaped(value: Any, tokenizer: Tokenizer, engine: Engine, only: Collection[str] | None = None) -> Any:
    if isinstance(value, str):
        check_text(value, engine)
        return tokenizer.escape(value, only)
    if isinstance(value, Mapping):
        return {
            _escaped(k, tokenizer, engine): _escaped(v, tokenizer, engine, only) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [_escaped(item, tokenizer, engine, only) for item in value]
    return value


def _options(fields: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    given = fields.get("chat_template_kwargs")
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(k, str) for k in given)):
        raise InvalidInput("chat_template_kwargs must map the names of options to their values")
    effort = fields.get("reasoning_effort")
    wanted = effort is not None and Template(tokenizer).reads("reasoning_effort")
    return ({"reasoning_effort": effort} if wanted else {}) | dict(given or {})


def _question_openings(tokenizer: Tokenizer) -> set[str]:
    """The template's last characters before a question, which may join its first token as a space does."""
    found = {""}
    for turns in ([], [Turn("system", _MARK)], [Turn("user", "?"), Turn("assistant", _MARK)]):
        try:
            framing = Template(tokenizer).before_question(turns).rpartition(_MARK)[2]
        except InvalidInput:
            continue
        found |= {framing[-size:] for size in range(1, _MOST_BACK + 1)}
    return found


def _digest(tokenizer: Tokenizer, opening: str) -> Digest:
    """A context that leaves an opening to its question says so in its tokenizer's digest."""
    return Digest.of(tokenizer.chat_digest.raw + opening.encode()) if opening else tokenizer.chat_digest


def opening_after(tokenizer: Tokenizer, digest: Digest | None) -> str | None:
    """What a stored context leaves to its question. None if another tokenizer or template made it."""
    if digest in (None, tokenizer.digest, tokenizer.chat_digest):
        return ""
    return next((text for text in _question_openings(tokenizer) if _digest(tokenizer, text) == digest), None)


class Chat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        engine: Engine,
        given: Sequence[Any],
        tools: Any,
        fields: Mapping[str, Any],
    ) -> None:
        """`fields` are the others of an OpenAI request."""
        self._tokenizer, self._engine = tokenizer, engine
        try:
            settings = [messages.tools(tools), _options(fields, tokenizer)]
            self.template = Template(tokenizer, *_escaped(settings, tokenizer, engine))
            self.turns = [self._guarded(turn) for turn in messages.turns(given)]
        except RecursionError:
            raise InvalidInput("the messages or tools are nested too deeply") from None

    @property
    def awaits_reply(self) -> bool:
        return bool(self.turns) and self.turns[-1].role in _ASKING

    def _guarded(self, turn: Turn) -> Turn:
        """A reply keeps its own markers, such as those around reasoning, but cannot start another's turn."""
        tokenizer, engine = self._tokenizer, self._engine
        only = self.template.turn_markers if turn.role == "assistant" else None
        as_text = bool(turn.calls) and self.template.takes_arguments_as_text
        # Parsed first, since JSON can spell a control token in escapes.
        calls = [messages.with_arguments(call, as_text=as_text) for call in turn.calls]
        return replace(
            turn,
            content=_escaped(turn.content, tokenizer, engine, only),
            calls=_escaped(calls, tokenizer, engine),
            fields={
                name: _escaped(value, tokenizer, engine, only if name in _REASONING else None)
                for name, value in turn.fields.items()
            },
        )

    def prompt(self, *, reply: bool) -> Prompt:
        """Up to the start of the `reply`, or else of the next question."""
        text = self._text(self.turns, reply)
        require_room([text], self._tokenizer.encode_rendered, self._engine)
        questions, others, rewritten = self._cuts(text, reply)
        end = len(text) if reply else self._context_end(text, len(text))
        cuts = ([at for at in places if at < end] for places in (questions, others))
        segments = cutting.segments(self._tokenizer, text[:end], *cuts)
        return Prompt(
            segments, "chat", _digest(self._tokenizer, text[end:]), _REWRITTEN if rewritten else None
        )

    def after(self, context: Prompt) -> list[list[int]]:
        """The segments that go on from a stored chat context, up to the start of the reply."""
        tokenizer = self._tokenizer
        tail = tokenizer.decode(
            [t for s in context for t in s[-cutting.NEARBY :]][-cutting.NEARBY :], markers=True
        )
        if _awaits_reply(tokenizer, context):
            raise InvalidInput(
                "this context ends where the model's reply starts, so no question can follow it: "
                "deposit a chat that ends with a system or an assistant message"
            )
        if not self.turns or self.turns[0].role != "user":
            raise InvalidInput(
                "a stored context ends where a question starts, so a user's message comes first"
            )
        text = self.template.render(self.turns)
        require_room([text], tokenizer.encode_rendered, self._engine)
        head = self.template.before_question([], in_parts=isinstance(self.turns[0].content, list))
        if not text.startswith(head):
            raise InvalidInput(f"these messages cannot follow a stored context: {_REWRITTEN}")
        opening = opening_after(tokenizer, context.tokenizer) or ""
        if self.template.tools or self.template.options:
            omissions.require_settings_in(
                tokenizer.decode(context.token_ids, markers=True) + opening, self.template
            )
        lead = tail + opening
        questions, others = (
            [at - len(head) + len(lead) for at in places if at > len(head)]
            for places in self._cuts(text, True)[:2]
        )
        return cutting.segments(tokenizer, lead + text[len(head) :], questions, others, start=len(tail))

    def left_out(self, *, reply: bool) -> list[omissions.LeftOut]:
        return list(omissions.left_out(self.template, self.turns, reply=reply))

    def _text(self, turns: Sequence[Turn], reply: bool) -> str:
        return self.template.render(turns) if reply else self.template.before_question(turns)

    @cached_property
    def _openings(self) -> set[str]:
        return _question_openings(self._tokenizer)

    def _context_end(self, text: str, question: int) -> int:
        backs = (n for n in range(_MOST_BACK + 1) if not n or text[question - n : question] in self._openings)
        return cutting.stable_end(self._tokenizer, text, question, _QUESTION_STARTS, backs)

    def _cuts(self, text: str, reply: bool) -> tuple[list[int], list[int], bool]:
        """Where questions start, the other cuts, and whether the template has rewritten a turn."""
        questions, others, rewritten = [], list(self._marks(text, reply)), False
        for index, turn in enumerate(self.turns):
            before = self.turns[:index]
            try:
                if turn.role == "user":
                    start = self.template.before_question(before, in_parts=isinstance(turn.content, list))
                    if text.startswith(start):
                        questions.append(self._context_end(text, len(start)))
                    else:
                        rewritten = True
                elif turn.role == "assistant" and before and before[-1].role in _ASKING:
                    start = self.template.render(before)
                    others += [len(start)] * text.startswith(start)
            except InvalidInput:
                continue  # The template takes the whole chat, but not this start of it.
        return questions, others, rewritten

    def _marks(self, text: str, reply: bool) -> Iterator[int]:
        if not any(turn.marked for turn in self.turns):
            return
        pieces = self._text([_marked(turn) for turn in self.turns], reply).split(_MARK)
        # A template that takes parts may join them with nothing, so any character can follow one.
        joined = any(turn.marked and self.template.takes_parts(turn) for turn in self.turns)
        followers = (*_SPACED_STARTS, *_OTHER_STARTS) if joined else _SPACED_STARTS
        for count, at in enumerate(accumulate(map(len, pieces[:-1])), 1):
            if text.startswith("".join(pieces[:count])):
                yield cutting.stable_end(self._tokenizer, text, at, followers, range(cutting.NEARBY // 2))


def _marked(turn: Turn) -> Turn:
    """Before a part's trailing spaces, which a template may trim."""
    texts = [
        text.rstrip() + _MARK + text[len(text.rstrip()) :] if number in turn.marked else text
        for number, text in enumerate(turn.texts)
    ]
    return (
        replace(turn, content=texts if isinstance(turn.content, list) else "".join(texts)) if texts else turn
    )


def _awaits_reply(tokenizer: Tokenizer, context: Prompt) -> bool:
    asked, answered = (Template(tokenizer).render([Turn("user", QUESTION)], reply=r) for r in (False, True))
    opener = tokenizer.encode_rendered(answered[len(asked) :], joined=True)
    return bool(opener) and list(context.segments[-1][-len(opener) :]) == opener
