"""Messages in the many shapes that OpenAI's clients send, brought to one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvgraft.errors import InvalidInput

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MEDIA = ("audio", "images", "image", "video")


@dataclass(frozen=True, slots=True)
class Turn:
    """One message."""

    role: str
    content: str | Sequence[str] | None
    """A text, or the texts of its parts."""
    calls: Sequence[Mapping[str, Any]] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)
    """All the others, such as `name` and `reasoning_content`."""
    marked: Sequence[int] = ()
    """The parts that have `cache_control`."""

    @property
    def texts(self) -> Sequence[str]:
        return [self.content] if isinstance(self.content, str) else self.content or []


def _plain(value: Any) -> Any:
    """A client's own object, such as the message of an earlier reply, as a dictionary."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Clients spell a field that they do not use as null or []. A template would take that for a value."""
    return {name: value for name, value in fields.items() if value is not None and value not in ([], ())}


def _text_of(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    text = part.get("refusal" if kind == "refusal" else "text") if isinstance(part, Mapping) else None
    if not isinstance(text, str):
        raise InvalidInput(
            f"{where} has content that is not text ({kind!s:.40}), and only text can be grafted"
        )
    return text


def _call(given: Any, where: str) -> dict[str, Any]:
    call = _plain(given)
    if not isinstance(call, Mapping) or not isinstance(call.get("function", call), Mapping):
        raise InvalidInput(f"{where} has a tool call that is not an object with a function")
    return _given(call)


def _turn(message: Any, where: str) -> Turn:
    if not isinstance(message, Mapping):
        raise InvalidInput(f"{where} is a {type(message).__name__}, and needs a role and content")
    fields = _given(message)
    role = fields.pop("role", None)
    role = "tool" if role == "function" else role
    if role not in _ROLES:
        raise InvalidInput(f"{where} needs a role, one of {', '.join(_ROLES)}")
    if media := [name for name in _MEDIA if fields.get(name)]:
        raise InvalidInput(f"{where} has {media[0]}, which is not text, and only text can be grafted")
    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise InvalidInput(f"the tool_calls of {where} must be a list")
    if older := fields.pop("function_call", None):
        calls = [*calls, {"type": "function", "function": _plain(older)}]
    content, marked = fields.pop("content", None), []
    if not content and "refusal" in fields:
        content = fields.pop("refusal")
    if not (content is None or isinstance(content, str)):
        parts = [_plain(part) for part in (content if isinstance(content, list | tuple) else [content])]
        content = [_text_of(part, where) for part in parts]
        marked = [
            n for n, part in enumerate(parts) if isinstance(part, Mapping) and part.get("cache_control")
        ]
    if fields.pop("cache_control", None) and content:
        marked.append(0 if isinstance(content, str) else len(content) - 1)
    return Turn(role, content, [_call(call, where) for call in calls], fields, marked)


def turns(messages: Sequence[Any]) -> list[Turn]:
    if not isinstance(messages, list | tuple):
        raise InvalidInput('messages must be a list such as [{"role": "system", "content": "..."}]')
    return [_turn(_plain(message), f"message {number}") for number, message in enumerate(messages, 1)]


def tools(given: Any) -> list[dict[str, Any]] | None:
    if given is not None and not (
        isinstance(given, list | tuple) and all(isinstance(tool, Mapping) for tool in given)
    ):
        raise InvalidInput("tools must be a list of JSON schemas")
    return [{k: v for k, v in tool.items() if k != "cache_control"} for tool in given] if given else None


def with_arguments(call: Mapping[str, Any], *, as_text: bool) -> Mapping[str, Any]:
    """OpenAI sends a call's arguments as a JSON string, and most templates take the object."""
    function = call.get("function", {})
    arguments = function.get("arguments")
    if "arguments" not in function or isinstance(arguments, str) == as_text:
        return call
    try:
        other = (
            json.dumps(arguments, ensure_ascii=False) if as_text else json.loads(arguments.strip() or "{}")
        )
    except (TypeError, ValueError, RecursionError):
        return call
    return {**call, "function": {**function, "arguments": other}}
