"""Replies that a test has written, as a model would give them."""

import re
from dataclasses import dataclass

from kvgraft_worker import Prompt
from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.replies.reader import ReplyReader
from kvgraft_worker.chat.replies.tool_calls import ToolCalls
from kvgraft_worker.chat.template import Template, sample_call
from kvgraft_worker.core import decoding

# A model stops at one of these, so a reader never gets it.
_TURN_END = re.compile(
    r"(<\|(im_end|eot_id|eot|call|end|endoftext)\|>|<｜end▁of▁sentence｜>"
    r"|<turn\|>|<\|tool_response>|</assistant>)\s*\Z"
)


def script(monkeypatch, tokenizer, *replies):
    """Makes the model say these replies, one after another. Random weights call no tools."""
    encoded = (tokenizer(reply, add_special_tokens=False).input_ids for reply in replies)
    tokens = iter([token for ids in encoded for token in (*ids, tokenizer.eos_token_id)])
    monkeypatch.setattr(decoding.Sampling, "choose", lambda *_: next(tokens))


def tool(name="f", **schema):
    function = {"name": name, "description": "A tool.", "parameters": {"type": "object", **schema}}
    return {"type": "function", "function": function}


@dataclass
class Reply:
    """What a reader made of a reply."""

    content: str
    reasoning: str
    calls: list
    error: str | None = None


def read(tokenizer, reply, tools=None, prompt="assistant\n", tool_calls=None, *, is_cut_short=False):
    reader = ReplyReader(tokenizer, Prompt([tokenizer.encode_rendered(prompt)]), tools, tool_calls)
    pieces = [piece for token in tokenizer.encode_rendered(reply) for piece in reader.add(token)]
    pieces += reader.finish(is_cut_short=is_cut_short)
    content = "".join(text for field, text in pieces if field == "content")
    reasoning = "".join(text for field, text in pieces if field == "reasoning")
    return Reply(content, reasoning, reader.calls, reader.call_error)


class Family:
    """A tokenizer with one chat template, which writes calls and reads them back."""

    def __init__(self, tokenizer, helper):
        self.tokenizer = tokenizer
        self.tool_calls = ToolCalls(tokenizer, helper)
        self._template = Template(tokenizer, [tool(properties={})])

    def write(self, calls):
        """The template's text for these calls, from the start of the first to the end of the reply."""
        turns = [Turn("user", "Why?"), Turn("assistant", None, [sample_call(*call) for call in calls])]
        text = self._template.render(turns, reply=False).partition("Why?")[2]
        start = text.index(self.tool_calls.syntax.opener)
        return _TURN_END.sub("", text[start:])

    def read(self, reply, tools=None, prompt="assistant\n", *, is_cut_short=False):
        return read(self.tokenizer, reply, tools, prompt, self.tool_calls, is_cut_short=is_cut_short)
