"""A transformers tokenizer."""

import threading
from collections.abc import Sequence
from typing import Any

import jinja2

from kvgraft.errors import InvalidInput
from kvgraft_worker.base import tokenizing
from kvgraft_worker.base.prompt import Message

# A tokenizer keeps `split_special_tokens` as state for the length of a call.
_lock = threading.Lock()


class TransformersTokenizer(tokenizing.GuardedTokenizer):
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise InvalidInput(f"expected a transformers tokenizer, not a {type(tokenizer).__name__}")
        self._tokenizer = tokenizer
        added = {t.content: (number, t.special) for number, t in tokenizer.added_tokens_decoder.items()}
        marked, bare = tokenizer("a")["input_ids"], self._native("a")
        start: list[int] = next(
            (marked[:n] for n in range(len(marked)) if marked[n : n + len(bare)] == bare), []
        )
        super().__init__(tokenizer.get_vocab(), str(tokenizer.chat_template or ""), added, start)

    def _native(self, text: str, *, as_text: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": as_text, "verbose": False}
        with _lock:
            return list(self._tokenizer(text, **options)["input_ids"]) if text else []

    def decode(self, tokens: Sequence[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def render(self, messages: Sequence[Message], tools: Sequence[Message] | None, *, reply: bool) -> str:
        if not self._tokenizer.chat_template:
            raise tokenizing.no_template()
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages),
                    tools=tools,
                    add_generation_prompt=reply,
                    tokenize=False,
                    chat_template=tokenizing.without_today(self._tokenizer.get_chat_template(tools=tools)),
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"the model's chat template rejects these messages: {error}") from None
