"""Which template options a question can have after a stored chat.

An option such as `enable_thinking` may change how the stored turns are rendered, and their tokens are fixed.
So the depositor tries each likely value, and signs those that fit. An asker is refused any other.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, TypeAlias

from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft_worker.chat import variables
from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.omissions import LeftOut
from kvgraft_worker.chat.template import Template

_Option: TypeAlias = tuple[str, Any]

_EFFORTS = frozenset({"none", "minimal", "low", "medium", "high", "xhigh", "max"})
_MARK = "\ufdd0"
_SAMPLE = [Turn("system", _MARK), Turn("user", _MARK), Turn("assistant", _MARK)]
# Decoding may move spaces.
_SPACES = re.compile(r"\s+")


def _label(name: str, value: Any) -> str:
    """An option as it is signed. Any value but a switch's may be a user's text, and so is hashed."""
    if isinstance(value, bool):
        return f"{name}={json.dumps(value)}"
    return f"{name}={Digest.of(ascii(value).encode()).hex[:16]}"


def _likely_values(template: Template, name: str) -> list[Any]:
    words = variables.of(template.tokenizer.template).options.get(name, frozenset())
    if "effort" in name:
        return sorted(words | _EFFORTS)
    return [True, False, *sorted(words)]


def _given(template: Template) -> list[_Option]:
    """Return those of a template's options that can have any effect."""
    undeclared = variables.of(template.tokenizer.template).undeclared
    return [(name, value) for name, value in template.options.items() if name in undeclared]


def _context_with(template: Template, turns: Sequence[Turn], options: Mapping[str, Any]) -> str | None:
    try:
        return template.with_settings(template.tools, options).before_question(turns)
    except InvalidInput:
        return None


def tried(
    template: Template, turns: Sequence[Turn], can_follow: Callable[[Mapping[str, Any]], bool]
) -> tuple[str, ...]:
    """The labels of the options that fit a chat. `can_follow` says whether a question with some is right."""
    context = template.before_question(turns)
    given = [_label(*option) for option in _given(template)]

    def keeps_the_context(*options: _Option) -> bool:
        return _context_with(template, turns, {**template.options, **dict(options)}) == context

    others = [
        (name, value)
        for name in sorted(variables.of(template.tokenizer.template).options)
        for value in _likely_values(template, name)
        if _label(name, value) not in given and keeps_the_context((name, value)) and can_follow({name: value})
    ]
    clashing = {
        _label(*option)
        for first, second in combinations(others, 2)
        if first[0] != second[0] and not keeps_the_context(first, second)
        for option in (first, second)
    }
    return (*given, *(_label(*option) for option in others if _label(*option) not in clashing))


def _frames(template: Template, options: Mapping[str, Any], sample: Sequence[Turn] = _SAMPLE) -> list[str]:
    """The template's text before, between and after the messages of a sample chat."""
    return _SPACES.sub("", _context_with(template, sample, options) or "").split(_MARK)


def _may_have_replies(template: Template, context: str) -> bool:
    controls_in = template.tokenizer.controls_in
    frames = _frames(template, template.options)
    of_replies = {*controls_in("".join(frames[-2:]))} - {*controls_in("".join(frames[:-2]))}
    if of_replies:
        return any(control in context for control in of_replies)
    return len(frames) < 2 or frames[-2] in context or frames[-1] in context.removesuffix(frames[-1])


def _rivals(template: Template, name: str) -> Iterator[Mapping[str, Any]]:
    yield {other: value for other, value in template.options.items() if other != name}
    for value in _likely_values(template, name):
        yield {**template.options, name: value}


def _starts_otherwise(template: Template, rival: Mapping[str, Any], context: str) -> bool:
    """Whether a context starts as the `rival` options start a chat, and not as the template's own do."""
    for sample in (_SAMPLE, _SAMPLE[1:]):
        usual_start = _frames(template, template.options, sample)[0]
        rival_start = _frames(template, rival, sample)[0]
        if context.startswith(rival_start) and not (
            usual_start.startswith(rival_start) and context.startswith(usual_start)
        ):
            return True
    return False


def _seems_to_fit(template: Template, name: str, context: str) -> bool:
    around_a_reply = _frames(template, template.options)[-2:]
    for rival in _rivals(template, name):
        frames = _frames(template, rival)
        if not frames[1:]:
            continue  # The template rejects that value.
        if _starts_otherwise(template, rival, context):
            return False
        if frames[-2:] != around_a_reply and _may_have_replies(template, context):
            return False
    return True


def guessed(template: Template, context: str) -> tuple[str, ...]:
    """The labels of the template's options that fit a chat of which only the text is known."""
    context = _SPACES.sub("", context)
    return tuple(
        _label(name, value) for name, value in _given(template) if _seems_to_fit(template, name, context)
    )


def require(template: Template, fit: Sequence[str]) -> None:
    """Refuse a question with an option that is not known to `fit` the stored chat."""
    for name, value in _given(template):
        if _label(name, value) not in fit:
            raise LeftOut(
                "chat_template_kwargs",
                f"the stored context was not made with these template options, and {name}={value!r:.40} may "
                "change its tokens: deposit it with them, or send the whole chat",
            )
