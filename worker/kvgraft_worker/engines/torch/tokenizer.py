"""A transformers tokenizer."""

import inspect
import re
import threading
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvgraft.errors import InvalidInput
from kvgraft_worker.base import tokenizing
from kvgraft_worker.base.prompt import Message

# A tokenizer keeps `split_special_tokens` as state for the length of a call.
_lock = threading.Lock()
# SentencePiece has a token for each byte. A byte-level vocabulary spells each byte with a character.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
_FORMAT_CODES = [flag + letter for letter in "aAbBcCdDeFgGhHIjklmMpPrRsStTuUVwWxXyYzZ" for flag in ("", "-")]
# transformers' own `strftime_now` reads the local clock, and it lets no function be passed in. So a template
# gets this macro, and a variable with the value of each code. Its text is then the same at any time, and
# transformers compiles it once.
_CLOCK_VARIABLE = "kvgraft_clock"
_CLOCK_MACRO = """{% macro strftime_now(format) %}
{%- for run in format.split("%%") %}
  {%- if not loop.first %}%{% endif %}
  {%- for piece in run.split("%") %}
    {%- set code = piece[:2] if piece[:1] == "-" else piece[:1] %}
    {%- if loop.first %}{{ piece }}
    {%- elif code in kvgraft_clock %}{{ kvgraft_clock[code] }}{{ piece[code | length:] }}
    {%- else %}%{{ piece }}
    {%- endif %}
  {%- endfor %}
{%- endfor %}{% endmacro %}
"""


class TransformersTokenizer(tokenizing.GuardedTokenizer):
    """A transformers tokenizer and its chat template, behind kvgraft's `Tokenizer` interface."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise InvalidInput(f"expected a transformers tokenizer, not a {type(tokenizer).__name__}")
        self._tokenizer = tokenizer
        self._arguments = {*inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        added = {t.content: (number, t.special) for number, t in tokenizer.added_tokens_decoder.items()}
        marked = tokenizer("a")["input_ids"]
        bare = self._native("a")
        start: list[int] = next(
            (marked[:n] for n in range(len(marked)) if marked[n : n + len(bare)] == bare), []
        )
        super().__init__(tokenizer.get_vocab(), str(tokenizer.chat_template or ""), added, start)

    def _native(self, text: str, *, as_text: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": as_text, "verbose": False}
        with _lock:
            return list(self._tokenizer(text, **options)["input_ids"]) if text else []

    def decode(self, tokens: Sequence[int], *, markers: bool = False) -> str:
        options = {"skip_special_tokens": not markers, "clean_up_tokenization_spaces": False}
        with _lock:
            return str(self._tokenizer.decode(list(tokens), **options))

    def bytes_of(self, token: int) -> bytes:
        with _lock:
            piece: str = self._tokenizer.convert_ids_to_tokens(token)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        return piece.replace("▁", " ").encode()

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None,
        *,
        reply: bool,
        options: Mapping[str, Any],
        time: datetime,
    ) -> str:
        if not self._tokenizer.chat_template:
            raise tokenizing.no_template()
        tokenizing.check_options(options, {*self._arguments, _CLOCK_VARIABLE})
        source = self._tokenizer.get_chat_template(tools=tools)
        if "strftime_now" in source:
            source = _CLOCK_MACRO + source
            clock = {code: time.strftime(f"%{code}") for code in _FORMAT_CODES}
            options = {**options, _CLOCK_VARIABLE: clock}
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages),
                    tools=tools,
                    add_generation_prompt=reply,
                    tokenize=False,
                    chat_template=source,
                    **options,
                )
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise tokenizing.rejected(error) from None

    def response_parser(self, prompt: str, tools: Sequence[Message] | None) -> Any:
        if getattr(self._tokenizer, "response_template", None) is None:
            return None
        return self._tokenizer.get_response_parser(prefix=prompt, tools=tools)
