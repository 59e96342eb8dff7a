"""How a question follows a stored chat, so that the two have the tokens of the whole chat.

A stored chat is only tokens. What follows it is rendered by itself, as if it were a new chat, and joined on.
That is wrong if the template frames a question by what came before, as after a system prompt that says
`/no_think`. So the depositor, who still has the messages, tries it both ways. It signs the result as a
`Sequel`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import msgspec

from kvgraft.errors import InvalidInput
from kvgraft.formats.attestation import Sequel
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.chat import cutting, fitting
from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.template import QUESTION, SAMPLE_CALL, SAMPLE_RESULT, Template

NOTHING = Sequel(takes="nothing")

_ASKED = Turn("user", QUESTION)
_REPLIED = Turn("assistant", "\ufdd0reply\ufdd0")
_SAMPLES = {
    "question": [_ASKED],
    "messages": [_ASKED, _REPLIED, _ASKED],
    "tool calls": [_ASKED, SAMPLE_CALL, SAMPLE_RESULT],
}
"""What stands for each kind of sequel. Each kind allows those before it."""
_MOST_FRAMING = 256
"""In characters."""
_THINKING_SWITCHES = [{}, *({name: on} for name in ("enable_thinking", "thinking") for on in (True, False))]
_SPACES = re.compile(r"\s+")


def _is_only_framing(text: str, tokenizer: Tokenizer) -> bool:
    """Whether a text is the template's own. An attestation must hold nothing of a message."""
    for control in tokenizer.controls_in(text):
        text = text.replace(control, " ")
    words = set(re.findall(r"\w+", text)) - {_ASKED.role, _REPLIED.role}
    return len(text) <= _MOST_FRAMING and all(word in tokenizer.template for word in words)


def _close(template: Template, before: Sequence[Turn]) -> str:
    """The text from the end of a question to the start of its reply."""
    return template.render([*before, _ASKED]).rpartition(QUESTION)[2]


def _askers(template: Template, turns: Sequence[Turn]) -> Iterator[Template]:
    """The settings with which the chat may be continued. An asker need not repeat the tools or options."""
    yield template
    yield template.with_settings(None, template.options)
    plain = template.with_settings(template.tools, {})
    # Options that the context shows must hold for the reply too.
    if template.options and plain.before_question(turns) != template.before_question(turns):
        yield plain


def _joins_rightly(template: Template, turns: Sequence[Turn], more: Sequence[Turn]) -> bool:
    """Whether `more`, rendered by itself, is what the whole chat has after its `turns`."""
    try:
        whole = template.render([*turns, *more])
    except InvalidInput:
        return False
    context = template.before_question(turns)
    for alone in _askers(template, turns):
        text = alone.render(more)
        head = alone.before_question([])
        # If it does not start so, the asker refuses it.
        if text.startswith(head) and whole != context + text[len(head) :]:
            return False
    return True


def _can_follow(
    template: Template, turns: Sequence[Turn], sequel: Sequel, options: Mapping[str, Any]
) -> bool:
    """Whether an asker with these options gets the whole chat's text. It may leave out the stored ones."""
    context = template.before_question(turns)
    asker = template.with_settings(template.tools, options)
    both = template.with_settings(template.tools, {**template.options, **options})
    for kind, more in _SAMPLES.items():
        try:
            text = context + render_after(asker, more, sequel).removeprefix(asker.before_question([]))
            if all(text != whole.render([*turns, *more]) for whole in (both, asker)):
                return False
        except InvalidInput:
            return False
        if kind == sequel.takes:
            break
    return True


def describe(
    template: Template, turns: Sequence[Turn], stored: Prompt, context: Prompt, opening: str
) -> Sequel:
    """The sequel of the `stored` prompt.

    `context` is the same chat up to its next question, to which it leaves the text `opening`.
    """
    tokenizer = template.tokenizer
    *earlier, last = stored.segments or [[]]
    *wanted_earlier, wanted = context.segments or [[]]
    kept = next((at for at, pair in enumerate(zip(last, wanted, strict=False)) if len({*pair}) > 1), None)
    kept = min(len(last), len(wanted)) if kept is None else kept
    lead = tuple(wanted[kept:])
    if earlier != wanted_earlier or not _is_only_framing(tokenizer.decode(lead, markers=True), tokenizer):
        return NOTHING
    sequel = Sequel(takes="question", drop=len(last) - kept, lead=lead, opening=opening)
    sequel = _with_what_it_takes(template, turns, sequel)
    if sequel == NOTHING:
        return NOTHING
    fit = fitting.tried(template, turns, partial(_can_follow, template, turns, sequel))
    return msgspec.structs.replace(sequel, fit_options=fit)


def _with_what_it_takes(template: Template, turns: Sequence[Turn], sequel: Sequel) -> Sequel:
    tokenizer = template.tokenizer
    if not _joins_rightly(template, turns, _SAMPLES["question"]):
        close = _close(template, turns)
        return msgspec.structs.replace(sequel, close=close) if _is_only_framing(close, tokenizer) else NOTHING
    with suppress(InvalidInput):
        if _joins_rightly(template, turns, _SAMPLES["messages"]):
            sequel = msgspec.structs.replace(sequel, takes="messages")
            if _joins_rightly(template, turns, _SAMPLES["tool calls"]):
                sequel = msgspec.structs.replace(sequel, takes="tool calls")
    return sequel


def _endings(tokenizer: Tokenizer, *, at_reply: bool) -> Iterator[str]:
    """The texts with which the template ends a chat, at a reply's start or else at a question's."""
    chats: list[list[Turn]] = [[_ASKED], [_ASKED, SAMPLE_CALL, replace(SAMPLE_RESULT, content=QUESTION)]]
    if not at_reply:
        chats = [[Turn("system", QUESTION)], [_ASKED, Turn("assistant", QUESTION)]]
    for chat, options in product(chats, _THINKING_SWITCHES if at_reply else [{}]):
        template = Template(tokenizer, None, options)
        with suppress(InvalidInput):
            text = template.render(chat) if at_reply else template.before_question(chat)
            yield _SPACES.sub("", text.rpartition(QUESTION)[2])


def guess(template: Template, stored: Prompt, opening: str) -> Sequel:
    """The sequel of a chat whose depositor signed none, from its tokens. `template` is the asker's."""
    tokenizer = template.tokenizer
    tail = tokenizer.decode(stored.token_ids[-cutting.NEARBY :], markers=True) + opening
    tail = _SPACES.sub("", tail)

    def longest_match(*, at_reply: bool) -> int:
        endings = _endings(tokenizer, at_reply=at_reply)
        return max((len(ending) for ending in endings if tail.endswith(ending)), default=0)

    if longest_match(at_reply=True) > longest_match(at_reply=False):
        return NOTHING
    text = tokenizer.decode(stored.token_ids, markers=True) + opening if template.options else ""
    return Sequel(takes="tool calls", opening=opening, fit_options=fitting.guessed(template, text))


def context_of(stored: Prompt, sequel: Sequel) -> list[Sequence[int]]:
    """The stored chat's segments, changed so that they end where a question starts."""
    if sequel.takes == "nothing":
        raise InvalidInput(
            "no question can follow this context, since it ends where the model's reply starts or the chat "
            "template would rewrite it: send the whole chat. If it ends with a tool's "
            "result, remove its digest with `kvgraft rm`, and then deposit it again"
        )
    *earlier, last = stored.segments
    return [*earlier, [*last[: max(len(last) - sequel.drop, 0)], *sequel.lead]]


def render_after(template: Template, turns: Sequence[Turn], sequel: Sequel) -> str:
    """The text of the `turns` that follow a context, still with the head that a new chat has."""
    needed = "tool calls" if any(turn.calls or turn.role == "tool" for turn in turns) else "messages"
    if turns[1:] and sequel.takes not in (needed, "tool calls"):
        raise InvalidInput(
            f"the model's chat template frames {needed} by what came before, so they cannot follow this "
            "context: leave out the context, and put its messages first"
        )
    text = template.render(turns)
    if sequel.close is None or text.endswith(sequel.close):
        return text
    usual = _close(template.with_settings(template.tools, {}), [])
    if template.options or not text.endswith(usual):
        raise InvalidInput(
            "the stored context has settled how a reply starts, and this question would change that"
        )
    return text.removesuffix(usual) + sequel.close
