"""A chat as segments.

The model's own template renders it. It is cut where each user message's text starts and where each
reply starts, so the tokens before a question never depend on the question.
"""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from kvgraft.errors import InvalidInput, KvgraftWarning
from kvgraft_worker.base.engine import Engine
from kvgraft_worker.base.prompt import Message, Prompt, Tokenizer, check_text, require_room

# Stands for a question. A noncharacter: Unicode reserves these for a program's own use.
_MARK = "\ufdd0question\ufdd0"
_ROLES = ("system", "user", "assistant", "tool")


def _text_of(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        return "\n".join(part["text"] for part in content)
    raise InvalidInput(f"{where} has content that is not text, and only text can be grafted")


def _parsed_call(call: Any) -> Any:
    """OpenAI sends a call's arguments as a JSON string, and templates expect the object."""
    try:
        return {
            **call,
            "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])},
        }
    except (KeyError, TypeError, ValueError, RecursionError):
        return call


def normalised(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    if not isinstance(messages, list | tuple):
        raise InvalidInput('messages must be a list such as [{"role": "system", "content": "..."}]')
    for number, message in enumerate(messages, 1):
        role = message.get("role") if isinstance(message, Mapping) else None
        role = "system" if role == "developer" else role
        if role not in _ROLES:
            raise InvalidInput(f"message {number} needs a role, one of {', '.join(_ROLES)}")
        normal = {**message, "role": role, "content": _text_of(message.get("content"), f"message {number}")}
        if isinstance(normal.get("tool_calls"), list):
            normal["tool_calls"] = [_parsed_call(call) for call in normal["tool_calls"]]
        yield normal


def _escaped(value: Any, tokenizer: Tokenizer, engine: Engine) -> Any:
    if isinstance(value, str):
        check_text(value, engine)
        return tokenizer.escape(value)
    if isinstance(value, Mapping):
        return {_escaped(k, tokenizer, engine): _escaped(v, tokenizer, engine) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, tokenizer, engine) for item in value]
    return value


class _Renderer:
    def __init__(self, tokenizer: Tokenizer, tools: Sequence[Message] | None) -> None:
        self._tokenizer = tokenizer
        self._tools = tools

    def whole(self, messages: Sequence[Message]) -> str:
        """Up to the start of the reply."""
        if messages[0]["role"] == "system" and not self._shows_system():
            # The text must reach the model, so it opens the first user message instead.
            system, *messages = messages
            joined = f"{system['content']}\n\n{messages[0]['content']}"
            messages = [{**messages[0], "content": joined}, *messages[1:]]
        return self._tokenizer.render(messages, self._tools, reply=True)

    def _shows_system(self) -> bool:
        probe = [{"role": "system", "content": _MARK}, {"role": "user", "content": "?"}]
        try:
            return _MARK in self._tokenizer.render(probe, self._tools, reply=True)
        except InvalidInput:
            return False

    def before_question(self, messages: Sequence[Message]) -> str:
        before, mark, _ = self.whole([*messages, {"role": "user", "content": _MARK}]).rpartition(_MARK)
        if not mark:
            raise InvalidInput("the model's chat template does not show a user's message as it is: use --raw")
        return before


def prompt(
    tokenizer: Tokenizer, engine: Engine, messages: Sequence[Message], tools: Sequence[Message] | None
) -> Prompt:
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)
    ):
        raise InvalidInput("tools must be a list of JSON schemas")
    try:
        messages, tools = _escaped([list(normalised(messages)), tools or None], tokenizer, engine)
    except RecursionError:
        raise InvalidInput("the messages or tools are nested too deeply") from None
    renderer = _Renderer(tokenizer, tools)
    if tools and renderer.before_question([]) == _Renderer(tokenizer, None).before_question([]):
        warnings.warn(
            "the model's chat template leaves the tools out of the context", KvgraftWarning, stacklevel=3
        )
    awaits_reply = bool(messages) and messages[-1]["role"] in ("user", "tool")
    text = renderer.whole(messages) if awaits_reply else renderer.before_question(messages)
    require_room([text], tokenizer.encode_rendered, engine)
    cuts = {0, len(text)}
    for index, message in enumerate(messages):
        before = messages[:index]
        if message["role"] == "user":
            start = renderer.before_question(before)
        elif message["role"] == "assistant" and before and before[-1]["role"] in ("user", "tool"):
            start = renderer.whole(before)
        else:
            continue
        # Some templates rewrite earlier turns. Those are then not cut, and not shared.
        if text.startswith(start):
            cuts.add(len(start))
    segments = [tokenizer.encode_rendered(text[start:end]) for start, end in pairwise(sorted(cuts))]
    return Prompt(segments, "chat", tokenizer.chat_digest)


def _awaits_reply(tokenizer: Tokenizer, context: Prompt) -> bool:
    turn = [{"role": "user", "content": _MARK}]
    asked, answered = (tokenizer.render(turn, None, reply=reply) for reply in (False, True))
    opener = tokenizer.encode_rendered(answered[len(asked) :])
    return bool(opener) and list(context.segments[-1][-len(opener) :]) == opener


def question(tokenizer: Tokenizer, engine: Engine, context: Prompt, text: str) -> list[int]:
    """The segment that follows a chat context: the question, and the start of the reply."""
    if _awaits_reply(tokenizer, context):
        raise InvalidInput(
            "this context ends where the model's reply starts, so no question can follow it: "
            "deposit a chat that ends with a system or an assistant message"
        )
    renderer = _Renderer(tokenizer, None)
    whole = renderer.whole([{"role": "user", "content": _escaped(text, tokenizer, engine)}])
    require_room([whole], tokenizer.encode_rendered, engine)
    return tokenizer.encode_rendered(whole.removeprefix(renderer.before_question([])))
