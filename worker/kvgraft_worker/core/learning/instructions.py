"""Finding where a chat's system prompt and tools end, for a server that sees only a prompt's tokens."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

from kvgraft.errors import InvalidInput
from kvgraft_worker.base.prompt import Tokenizer
from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.starts import shared_length
from kvgraft_worker.chat.template import QUESTION, SAMPLE_TOOLS, Template

_RULES = "\ufdd0rules\ufdd0"
_REPLY = "\ufdd0reply\ufdd0"
_TOKENS_AT_A_TIME = 512
_SPACES = re.compile(r"[\s\u2581]+")


def _unspaced(text: str) -> str:
    """Remove all spaces, since decoding may move them, and turn SentencePiece's sign for one into one."""
    return _SPACES.sub("", text)


def _shared_opening(first: str, second: str) -> str:
    return first[: shared_length(first, second)]


class Instructions:
    """Knows the texts with which a model's template opens a chat, a question and a reply.

    Where it cannot tell, it finds no instructions: in a text that is no chat, and with a template that puts
    the system prompt inside the first question.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._first_tokens: set[int] = set()
        self._question_opener = ""
        self._reply_opener = ""
        self._reply_closer: str | None = None
        """None if a system prompt ends in the same way, and only the opener tells them apart."""
        if tokenizer:
            with suppress(InvalidInput):
                self._study(tokenizer)

    def _study(self, tokenizer: Tokenizer) -> None:
        template = Template(tokenizer)
        rules = Turn("system", _RULES)
        exchange = [Turn("user", QUESTION), Turn("assistant", _REPLY)]
        after_rules = template.before_question([rules])
        after_reply = template.before_question(exchange)
        chats = [after_rules, after_reply, template.before_question([])]
        with suppress(InvalidInput):
            # A system message further on can take the place of the template's own at the start.
            chats.append(template.before_question([*exchange, rules]).partition(QUESTION)[0])
        question_opener = reduce(_shared_opening, [_unspaced(chat)[::-1] for chat in chats])[::-1]

        # A new reply may open with more than an earlier one does, such as <think>.
        asked = template.render(exchange[:1], reply=False).partition(QUESTION)[2]
        endings = [chat.partition(QUESTION)[2] for chat in (template.render(exchange[:1]), after_reply)]
        self._reply_opener = _unspaced(_shared_opening(*endings).removeprefix(asked))
        closer = _unspaced(after_reply.partition(_REPLY)[2]).removesuffix(question_opener)
        if not self._reply_opener or closer not in _unspaced(after_rules):
            self._reply_closer = closer

        with suppress(InvalidInput):
            chats.append(Template(tokenizer, SAMPLE_TOOLS).before_question([]))
        self._first_tokens = {token for chat in chats for token in tokenizer.encode_rendered(chat)[:1]}
        self._question_opener = question_opener

    def count(self, tokens: Sequence[int]) -> int:
        """How many of a prompt's first tokens come before any question or reply."""
        if not (self._question_opener and tokens and tokens[0] in self._first_tokens):
            return 0
        end = self._find(self._question_opener, tokens)
        if end is None:
            return 0
        if self._reply_opener and (reply := self._find(self._reply_opener, tokens[:end])) is not None:
            end = reply
        if self._reply_closer is not None and self._find(self._reply_closer, tokens[:end]) is not None:
            return 0  # A reply came first, and nothing shows where it began.
        return end

    def _find(self, marker: str, tokens: Sequence[int]) -> int | None:
        """The index of the token that completes the first `marker`. It decodes little more than that far."""

        def is_among(start: int, end: int) -> bool:
            assert self._tokenizer
            return marker in _unspaced(self._tokenizer.decode(tokens[start:end], markers=True))

        # Pieces overlap by half, so that no marker is cut in two.
        for start in range(0, len(tokens), _TOKENS_AT_A_TIME // 2):
            indexes = range(start, min(start + _TOKENS_AT_A_TIME, len(tokens)))
            if is_among(start, indexes.stop):
                return start + bisect_left(indexes, True, key=lambda last: is_among(indexes.start, last + 1))
        return None
