"""Splitting a reply's marked-up text into content and reasoning."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from kvgraft_worker.chat.replies.text import first_of

Field: TypeAlias = Literal["content", "reasoning", "calls"]
Piece: TypeAlias = tuple[Field, str]
"""One of `calls` has no text, and shows where in the reply they come."""

REASONING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|content_thinking|>": "<|end_message|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
"""What opens it, at the start of a reply, and what then closes it."""
# In gpt-oss's form, a reply is a run of messages, and each one's header says what it is.
HEADER_END = "<|message|>"
_HEADER_STARTS = ("<|start|>", "<|channel|>")
_FIRST_HEADER = "to="
_MESSAGE_ENDS = ("<|end|>", "<|eom|>")
_TO_A_TOOL = re.compile(r"to=(?!(self|user)\b)")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PARSER_ERRORS = (ValueError, KeyError, TypeError, SyntaxError, AttributeError, RecursionError)


class Splitter(Protocol):
    """Sorts a reply's text, as it comes, into reasoning, content and calls."""

    @property
    def reasoning_ends(self) -> Sequence[str]:
        """What would end the reasoning. It is empty unless the text so far ends inside that."""

    def add(self, text: str) -> Iterator[Piece]: ...

    def finish(self) -> Iterator[Piece]: ...


class MarkerSplitter:
    """Splits a reply by the markers that current models use."""

    def __init__(self, prompt_end: str, *, headers: bool) -> None:
        self._headers = _HEADER_STARTS if headers else ()
        opened = [close for opener, close in REASONING.items() if prompt_end.rstrip().endswith(opener)]
        self._closers = opened
        self._state = "reasoning" if opened else "start"
        self._text = ""
        self._header_to_a_tool = ""
        """It is shown only before a message that was not taken out as a call."""

    @property
    def reasoning_ends(self) -> Sequence[str]:
        return self._closers if self._state == "reasoning" else ()

    def add(self, text: str) -> Iterator[Piece]:
        self._text += text
        before = None
        while before != (before := (self._state, self._text)):
            if self._state == "start":
                self._start()
            elif self._state == "header":
                self._header()
            else:
                yield self._body()

    def _start(self) -> None:
        openers = list(REASONING)
        if self._headers:
            openers.append(_FIRST_HEADER)
        text = self._text.lstrip()
        at, opener = first_of(text, openers)
        if at:
            self._state = "content"
        elif opener in REASONING:
            self._state = "reasoning"
            self._text = text[len(opener) :]
            self._closers = [REASONING[opener]]
        elif opener:
            self._state = "header"
            self._text = text

    def _header(self) -> None:
        header, ended, rest = self._text.partition(HEADER_END)
        if not ended:
            return
        self._header_to_a_tool = header + ended if _TO_A_TOOL.search(header) else ""
        is_thought = "analysis" in header or "to=self" in header
        self._state = "reasoning" if is_thought and not self._header_to_a_tool else "content"
        self._text = rest
        self._closers = list(_MESSAGE_ENDS)

    def _body(self) -> Piece:
        field: Field = "reasoning" if self._state == "reasoning" else "content"
        at, marker = first_of(self._text, [*self._closers, *self._headers])
        piece = self._text[:at]
        self._text = self._text[at:]
        if piece.strip():
            piece = self._header_to_a_tool + piece
            self._header_to_a_tool = ""
        if marker in self._closers:
            self._state = "start"
            self._text = self._text[len(marker) :]
            self._closers = []
        elif marker:
            self._state = "header"
        return field, piece

    def finish(self) -> Iterator[Piece]:
        if self._state != "header":
            yield "reasoning" if self._state == "reasoning" else "content", self._text


class TokenizersSplitter:
    """Splits a reply with the tokenizer's own `ResponseParser`.

    What that takes for calls is put aside, and not judged.
    """

    def __init__(self, parser: Any, markers: MarkerSplitter) -> None:
        """Wrap a tokenizer's parser.

        `markers` follows the reasoning too, since a parser may hold all of that back until it ends.
        """
        self.calls: Any = None
        """What the parser made of the calls, once it has finished."""
        self.call_texts: list[str] = []
        self._parser = parser
        self._markers = markers
        self._open_field: str | None = None

    @property
    def reasoning_ends(self) -> Sequence[str]:
        any_known = list(REASONING.values()) if self._open_field in _REASONING_FIELDS else []
        return self._markers.reasoning_ends or any_known

    def add(self, text: str) -> Iterator[Piece]:
        list(self._markers.add(text))
        if self._parser is None:
            self.call_texts.append(text)
            return
        try:
            events = self._parser.feed(text)
        except _PARSER_ERRORS:
            self._parser = None
            self.call_texts.append(text)
        else:
            yield from self._pieces(events)

    def _pieces(self, events: Sequence[Any]) -> Iterator[Piece]:
        for event in events:
            self._open_field = None if event["type"] == "region_close" else event["field"]
            if event["field"] == "tool_calls":
                if event["type"] == "region_open" or not self.call_texts:
                    self.call_texts.append("")
                if event["type"] == "region_chunk":
                    self.call_texts[-1] += event["text"]
            elif event["type"] == "region_chunk":
                yield "reasoning" if event["field"] in _REASONING_FIELDS else "content", event["text"]

    def finish(self) -> Iterator[Piece]:
        if self._parser is None:
            return
        try:
            message, events = self._parser.finalize()
        except _PARSER_ERRORS:
            return
        yield from self._pieces(events)
        self.calls = message.get("tool_calls")
