"""A transformers tokenizer, used so that a document's text never becomes a control token."""

import json
import re
import threading
import warnings
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import jinja2

from kvgraft import canonical
from kvgraft.digest import Digest
from kvgraft.errors import InvalidInput, KvgraftWarning
from kvgraft_worker.prompt import Message

# A noncharacter, put inside a control token's text so that nothing matches it.
_BREAK = "\ufdd1"
_TODAY = re.compile(r"strftime_now\s*\(")
_TODAY_IN_A_FORMAT = re.compile(r"""strftime_now\s*\(\s*(['"])([^'"]*)\1\s*\)""")
_FIXED_DATE = datetime(2025, 1, 1)
# A tokenizer keeps `split_special_tokens` as state for the length of a call.
_lock = threading.Lock()


def _without_today(template: str) -> str:
    """A template that shows today's date would make every artifact a miss tomorrow."""
    if not _TODAY.search(template):
        return template
    message = f"the chat template inserts today's date, so it is given {_FIXED_DATE:%Y-%m-%d} instead"
    warnings.warn(message, KvgraftWarning, stacklevel=1)
    template = _TODAY_IN_A_FORMAT.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), template)
    if _TODAY.search(template):  # Its format is not a literal.
        return f"{{% macro strftime_now(format) %}}{_FIXED_DATE:%Y-%m-%d}{{% endmacro %}}{template}"
    return template


class TransformersTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise InvalidInput(f"expected a transformers tokenizer, not a {type(tokenizer).__name__}")
        self._tokenizer = tokenizer
        self.digest = Digest.of(canonical.encode(tokenizer.get_vocab()))
        template = str(tokenizer.chat_template or "")
        self.chat_digest = Digest.of(self.digest.raw + template.encode())
        # Markers such as <tool_call> are often not flagged as special, but the template gives them away.
        self._control = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1 and (token.special or token.content in template)
        }
        longest_first = sorted(self._control, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        marked, bare = tokenizer("a")["input_ids"], self._native("a")
        self._start: list[int] = next(
            (marked[:n] for n in range(len(marked)) if marked[n : n + len(bare)] == bare), []
        )

    def _native(self, text: str, *, as_text: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": as_text, "verbose": False}
        with _lock:
            return list(self._tokenizer(text, **options)["input_ids"]) if text else []

    def _as_text(self, text: str) -> list[int]:
        ids = self._native(text, as_text=True)
        forbidden = {self._control[found] for found in self._pattern.findall(text)}
        if forbidden.isdisjoint(ids):
            return ids
        # The tokenizer matches it even so. Its two halves cannot be matched.
        pieces = self._pattern.sub(lambda found: found[0][:1] + _BREAK + found[0][1:], text).split(_BREAK)
        return [token for piece in pieces for token in self._as_text(piece)]

    def encode(self, text: str, *, first: bool) -> list[int]:
        return [*(self._start if first else []), *self._as_text(text)]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def escape(self, text: str) -> str:
        text = text.replace(_BREAK, "")
        while self._pattern.search(text):
            text = self._pattern.sub(lambda found: found[0][:1] + _BREAK + found[0][1:], text)
        return text

    def render(self, messages: Sequence[Message], tools: Sequence[Message] | None, *, reply: bool) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidInput("this model has no chat template: use --raw, or plain segments in the SDK")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages),
                    tools=tools,
                    add_generation_prompt=reply,
                    tokenize=False,
                    chat_template=_without_today(self._tokenizer.get_chat_template(tools=tools)),
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"the model's chat template rejects these messages: {error}") from None

    def encode_rendered(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self._native(text)
        ids: list[int] = []
        at = 0
        for found in self._pattern.finditer(text):
            ids += [*self._as_text(text[at : found.start()].replace(_BREAK, "")), self._control[found[0]]]
            at = found.end()
        return ids + self._as_text(text[at:].replace(_BREAK, ""))
