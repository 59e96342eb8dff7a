"""A GGUF file's own vocabulary and chat template."""

import ctypes
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import llama_cpp
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgraft_worker.base import tokenizing
from kvgraft_worker.base.prompt import Message
from kvgraft_worker.engines.llama.native import Model

# It marks a reply for training, and shows nothing.
_GENERATION = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Write JSON for a template. Jinja's filter escapes HTML and sorts keys, which no model has seen."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class LlamaTokenizer(tokenizing.GuardedTokenizer):
    """llama.cpp's tokenizer for a GGUF file, with the file's chat template run in Jinja's sandbox."""

    def __init__(self, model: Model) -> None:
        self._model = model
        vocabulary = model.vocabulary
        self._source = model.metadata.get("tokenizer.chat_template", "")
        texts = [
            llama_cpp.llama_vocab_get_text(vocabulary, t).decode(errors="replace") for t in range(model.size)
        ]
        special = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
        defined = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        kinds = [llama_cpp.llama_vocab_get_attr(vocabulary, token) for token in range(model.size)]
        added = {
            texts[t]: (t, bool(kind & special)) for t, kind in enumerate(kinds) if kind & (special | defined)
        }
        ends = {
            "bos_token": llama_cpp.llama_vocab_bos(vocabulary),
            "eos_token": llama_cpp.llama_vocab_eos(vocabulary),
        }
        self._names = {name: texts[token] if token >= 0 else "" for name, token in ends.items()}
        start = [ends["bos_token"]] if llama_cpp.llama_vocab_get_add_bos(vocabulary) else []
        # llama.cpp fills a vocabulary up to the embedding's size.
        unused = llama_cpp.LLAMA_TOKEN_ATTR_UNUSED
        used = {text: token for token, text in enumerate(texts) if not kinds[token] & unused}
        super().__init__(used, self._source, added, start)

    def _native(self, text: str, *, as_text: bool = False) -> list[int]:
        data = text.encode()
        room = len(text) + 8
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self._model.vocabulary, data, len(data), tokens, room, False, not as_text
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def decode(self, tokens: Sequence[int], *, markers: bool = False) -> str:
        # llama_detokenize would tidy the spaces, and so change text that has already been streamed.
        return b"".join(self._piece(token, markers=markers) for token in tokens).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        return self._piece(token, markers=False)

    def _piece(self, token: int, *, markers: bool) -> bytes:
        room = 64
        while True:
            buffer = ctypes.create_string_buffer(room)
            size = llama_cpp.llama_token_to_piece(self._model.vocabulary, token, buffer, room, 0, markers)
            if size >= 0:
                return buffer.raw[:size]
            room = -size

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        source = _GENERATION.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], self._source
        )
        return environment.from_string(source)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None,
        *,
        reply: bool,
        options: Mapping[str, Any],
        time: datetime,
    ) -> str:
        if not self._source:
            raise tokenizing.no_template()
        tokenizing.check_options(options)
        given = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": reply,
            "strftime_now": time.strftime,
        }
        try:
            return self._template.render({"documents": None, **self._names, **options, **given})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise tokenizing.rejected(error) from None
