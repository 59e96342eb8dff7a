"""What every engine's tokenizer shares: a document's text never becomes a control token."""

import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import datetime

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, KvgraftWarning

# A noncharacter, put inside a control token's text so that nothing matches it.
_BREAK = "\ufdd1"
_TODAY = re.compile(r"strftime_now\s*\(")
_TODAY_IN_A_FORMAT = re.compile(r"""strftime_now\s*\(\s*(['"])([^'"]*)\1\s*\)""")
_FIXED_DATE = datetime(2025, 1, 1)


def without_today(template: str) -> str:
    """A template that shows today's date would make every artifact a miss tomorrow."""
    if not _TODAY.search(template):
        return template
    message = f"the chat template inserts today's date, so it is given {_FIXED_DATE:%Y-%m-%d} instead"
    warnings.warn(message, KvgraftWarning, stacklevel=1)
    template = _TODAY_IN_A_FORMAT.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), template)
    if _TODAY.search(template):  # Its format is not a literal.
        return f"{{% macro strftime_now(format) %}}{_FIXED_DATE:%Y-%m-%d}{{% endmacro %}}{template}"
    return template


def no_template() -> InvalidInput:
    return InvalidInput("this model has no chat template: use --raw, or plain segments in the SDK")


class GuardedTokenizer(ABC):
    def __init__(
        self,
        vocabulary: Mapping[str, int],
        template: str,
        added: Mapping[str, tuple[int, bool]],
        start: list[int],
    ) -> None:
        """`added` has each added token's id, and whether it is special. `start` opens a prompt."""
        self.digest = Digest.of(canonical.encode(vocabulary))
        self.chat_digest = Digest.of(self.digest.raw + template.encode())
        # Markers such as <tool_call> are often not flagged as special, but the template gives them away.
        self._control = {
            text: number
            for text, (number, special) in added.items()
            if len(text.strip()) > 1 and (special or text in template)
        }
        longest_first = sorted(self._control, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._start = start

    @abstractmethod
    def _native(self, text: str, *, as_text: bool = False) -> list[int]:
        """The engine's own tokens, with none added. `as_text` asks it to match no special token."""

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

    def escape(self, text: str) -> str:
        text = text.replace(_BREAK, "")
        while self._pattern.search(text):
            text = self._pattern.sub(lambda found: found[0][:1] + _BREAK + found[0][1:], text)
        return text

    def encode_rendered(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self._native(text)
        ids: list[int] = []
        at = 0
        for found in self._pattern.finditer(text):
            ids += [*self._as_text(text[at : found.start()].replace(_BREAK, "")), self._control[found[0]]]
            at = found.end()
        return ids + self._as_text(text[at:].replace(_BREAK, ""))
