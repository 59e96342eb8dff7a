"""Finding what a request has, and the model would not be shown."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from kvgraft.errors import InvalidInput
from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.template import Template

_EDGE = "\ufdd0"
# Decoding may move spaces, and has no escapes.
_UNCOMPARED = re.compile(r"[\s\ufdd1]")
_MARGIN = 8


class LeftOut(InvalidInput):
    """A chat has something that the model's template would drop without a word."""

    def __init__(self, field: str, message: str, *, whole: bool = True) -> None:
        """Name what would be dropped.

        `field` is the request's. If it is not left out `whole`, only a remark beside a tool call is.
        """
        super().__init__(message)
        self.field = field
        self.whole = whole


def _by_the_template(field: str, what: str, *, whole: bool = True) -> LeftOut:
    return LeftOut(field, f"the model's chat template leaves {what} out of the prompt", whole=whole)


def _renamed(call: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return (
        {**call, "function": {**call["function"], "name": name}}
        if "function" in call
        else {**call, "name": name}
    )


def left_out(template: Template, turns: Sequence[Turn], *, reply: bool) -> Iterator[LeftOut]:
    """What the template drops without a word. Each text and call is given a number, and then looked for."""

    def render(template: Template, turns: Sequence[Turn]) -> str:
        return template.render(turns) if reply else template.before_question(turns)

    bare = template.with_settings(None, template.options)
    asked = [Turn("user", "?")] if reply else []
    if template.tools and render(template, asked) == render(bare, asked):
        yield _by_the_template("tools", "the tools")
    things: list[tuple[str, bool]] = []

    def number(what: str, *, whole: bool = True) -> str:
        things.append((what, whole))
        return f"{_EDGE}{len(things) - 1}{_EDGE}"

    numbered = []
    for turn in turns:
        message = f"message {turn.number} ({turn.role})"
        content = turn.content
        if any(text.strip() for text in turn.texts):
            name = number(f"the text of {message}", whole=False) if turn.calls else number(message)
            content = [name] if isinstance(content, list) else name
        calls = [
            _renamed(call, number(f"tool call {n} of {message}")) for n, call in enumerate(turn.calls, 1)
        ]
        numbered.append(replace(turn, content=content, calls=calls))
    with suppress(InvalidInput):
        shown = set(render(template, numbered).split(_EDGE))
        for whole in (True, False):
            if lost := [
                what for n, (what, kind) in enumerate(things) if kind == whole and str(n) not in shown
            ]:
                more = f" and {len(lost) - 1} more" if lost[1:] else ""
                yield _by_the_template("messages", lost[0] + more, whole=whole)


def require_settings_in(context: str, template: Template) -> None:
    """Refuse tools or options that a stored context was not made with.

    A template shows tools, and some options, before the first question. A stored context is fixed.
    """
    context = _UNCOMPARED.sub("", context)
    options = template.options
    # An option at its default shows only beside another value.
    other_options = [{}, *({**options, k: not v if isinstance(v, bool) else "?"} for k, v in options.items())]

    def head(tools: Any, options: Mapping[str, Any]) -> str:
        other = template.with_settings(tools, options)
        return _UNCOMPARED.sub("", other.before_question([Turn("system", _EDGE)]))

    if context.startswith(_UNCOMPARED.sub("", template.before_question([]))):
        return  # It has no system message.
    wanted = head(template.tools, options)
    for field, what, others in (
        ("tools", "tools", [(None, options)]),
        ("chat_template_kwargs", "template options", [(template.tools, other) for other in other_options]),
    ):
        for other in others:
            try:
                usual = head(*other)
            except InvalidInput:
                continue
            if not _was_made_so(context, wanted, usual):
                raise LeftOut(
                    field, f"the stored context was not made with these {what}: deposit it with them"
                )


def _shared(first: str, second: str) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _was_made_so(context: str, wanted: str, usual: str) -> bool:
    """Whether a context has the stretch in which two renderings differ, as the wanted one has it."""
    start = _shared(wanted, usual)
    end = _shared(wanted[start:][::-1], usual[start:][::-1])

    def differing_pieces(text: str) -> list[str]:
        return text[max(start - _MARGIN, 0) : len(text) - end + _MARGIN].split(_EDGE)

    dropped = [piece for piece in differing_pieces(usual) if piece not in wanted]
    return wanted == usual or (
        all(piece in context for piece in differing_pieces(wanted))
        and not (dropped and all(piece in context for piece in dropped))
    )
