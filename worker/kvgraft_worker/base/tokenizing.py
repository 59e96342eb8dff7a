"""What every engine's tokenizer shares: a document's text never becomes a control token."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput

# A noncharacter, put inside a control token's text so that nothing matches it.
_BREAK = "\ufdd1"
_NOT_OPTIONS = (
    "self",
    "messages",
    "conversations",
    "tools",
    "add_generation_prompt",
    "chat_template",
    "strftime_now",
)
# One of these stays apart from any text that follows it.
_ANCHORS = ("\n", "0", "\x01")


def check_options(options: Collection[str], more: Collection[str] = ()) -> None:
    """Refuse a template's options that would reach the arguments of the call that renders it."""
    if taken := sorted({*options} & {*_NOT_OPTIONS, *more}):
        raise InvalidInput(f"chat_template_kwargs cannot set {taken[0]}")


def rejected(error: Exception) -> InvalidInput:
    return InvalidInput(f"the model's chat template rejects these messages: {error}")


def no_template() -> InvalidInput:
    return InvalidInput("this model has no chat template: use --raw, or plain segments in the SDK")


class GuardedTokenizer(ABC):
    """The base of each engine's `Tokenizer`, which keeps plain text from becoming a control token.

    `_control` has each control token's id by its text, and `_pattern` finds any of those texts.
    """

    def __init__(
        self,
        vocabulary: Mapping[str, int],
        template: str,
        added: Mapping[str, tuple[int, bool]],
        start: list[int],
    ) -> None:
        """Find a vocabulary's control tokens, and where its tokenizer adds spaces.

        `added` has each added token's id, and whether it is special. `start` opens a prompt.
        """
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
        self.template = template
        self.size = max(vocabulary.values()) + 1
        self.hidden = {number: text for text, (number, special) in added.items() if special}
        # SentencePiece puts a space before a text, and some tokenizers after each control token too.
        spaced = self._native("a")
        self._adds_space = self._native("\na")[len(self._native("\n")) :] != spaced
        self._adds_space_after_control = any(self._native(t + "a")[1:] == spaced for t in longest_first[:1])

    @abstractmethod
    def _native(self, text: str, *, as_text: bool = False) -> list[int]:
        """The engine's own tokens, with none added. `as_text` asks it to match no special token."""

    def response_parser(self, prompt: str, tools: Sequence[Any] | None) -> Any:
        return None

    def _joined(self, encode: Callable[[str], list[int]], text: str) -> list[int]:
        """The tokens of a text that goes on from another, and so gets no space before it."""
        for anchor in _ANCHORS if self._adds_space and text else ():
            before = encode(anchor)
            both = encode(anchor + text)
            if both[: len(before)] == before:
                return both[len(before) :]
        return encode(text)

    def _as_text(self, text: str) -> list[int]:
        ids = self._native(text, as_text=True)
        forbidden = {self._control[found] for found in self._pattern.findall(text)}
        if forbidden.isdisjoint(ids):
            return ids
        # The tokenizer matches it even so. Its two halves cannot be matched.
        first, *rest = self._pattern.sub(_broken, text).split(_BREAK)
        return self._as_text(first) + [
            token for piece in rest for token in self._joined(self._as_text, piece)
        ]

    def encode(self, text: str, *, first: bool) -> list[int]:
        return [*self._start, *self._as_text(text)] if first else self._joined(self._as_text, text)

    def controls_in(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def escape(self, text: str, only: Collection[str] | None = None) -> str:
        escaped = text.replace(_BREAK, "")
        text = ""
        while escaped != text:  # Until a pass finds nothing more to hide.
            text = escaped
            escaped = self._pattern.sub(lambda f: _broken(f) if only is None or f[0] in only else f[0], text)
        return text

    def encode_rendered(self, text: str, *, joined: bool = False) -> list[int]:
        if joined:
            return self._joined(self.encode_rendered, text)
        if _BREAK not in text:
            return self._native(text)
        # Only a run between two control tokens that has an escape in it is tokenised apart.
        ids: list[int] = []
        done = 0
        controls = [found.span() for found in self._pattern.finditer(text)]
        for (_, start), (end, _) in pairwise([(0, 0), *controls, (len(text), 0)]):
            if _BREAK in (run := text[start:end]):
                plain = run.replace(_BREAK, "")
                spaced = not start or self._adds_space_after_control
                ids += self._native(text[done:start])
                ids += self._as_text(plain) if spaced else self._joined(self._as_text, plain)
                done = end
        return ids + self._native(text[done:])


def _broken(control: re.Match[str]) -> str:
    return control[0][:1] + _BREAK + control[0][1:]
