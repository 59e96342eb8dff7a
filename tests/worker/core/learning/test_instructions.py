"""From tokens alone, as vLLM's connector has them, only a system prompt and tools count as instructions."""

from contextlib import suppress

import pytest

import kvgraft
from kvgraft_worker.chat.messages import turns
from kvgraft_worker.chat.template import Template
from kvgraft_worker.core.learning.instructions import Instructions
from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
from tests.support.models import tiny_tokenizer
from tests.support.templates import ASKED, TOOLS, said

RULES = "Be on time. " * 70 + "Thanks"
SYSTEM = said("system", RULES)
PRIVATE = "Zebras are my secret."
CHATS = [
    [SYSTEM, said("user", PRIVATE)],
    [SYSTEM, said("user", "\n\n" + PRIVATE), said("assistant", PRIVATE), ASKED],
    [SYSTEM, said("assistant", PRIVATE), ASKED],
    [SYSTEM, said("assistant", "Yes.", reasoning_content=PRIVATE), ASKED],
    [said("user", PRIVATE), said("assistant", "Yes."), ASKED],
    [said("user", PRIVATE), SYSTEM, ASKED],
]


def found_in(instructions, tokenizer, messages, tools=None):
    tokens = tokenizer.encode_rendered(Template(tokenizer, tools).render(turns(messages)))
    return tokenizer.decode(tokens[: instructions.count(tokens)], markers=True)


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_instructions_end_before_the_first_question_or_reply(tools):
    tokenizer = TransformersTokenizer(tiny_tokenizer())
    for messages in CHATS:
        text = found_in(Instructions(tokenizer), tokenizer, messages, tools)
        assert "Ze" not in text
        assert (RULES in text) == (messages[0] is SYSTEM)
        assert ("count_books" in text) == bool(tools)


def test_what_is_no_chat_has_no_instructions():
    tokenizer = TransformersTokenizer(tiny_tokenizer())
    for text in (PRIVATE, PRIVATE + "<|start|>user\nWhy?", "<|start|>someone\n" + PRIVATE):
        assert Instructions(tokenizer).count(tokenizer.encode_rendered(text)) == 0
    chat = tokenizer.encode_rendered(Template(tokenizer).render(turns(CHATS[0])))
    for unknowing in (None, TransformersTokenizer(tiny_tokenizer(None))):
        assert Instructions(unknowing).count(chat) == 0


@pytest.mark.slow
def test_no_published_template_lets_a_question_or_a_reply_pass_as_instructions(published):
    leaking, blind = set(), set()
    for name in published.templates:
        tokenizer = published.wrapped(name, "sentencepiece")
        instructions = Instructions(tokenizer)
        if "Thank" not in found_in(instructions, tokenizer, CHATS[0]):
            blind.add(name)
        for number, messages in enumerate(CHATS):
            for tools in (None, TOOLS):
                with suppress(kvgraft.InvalidInput):
                    if "Ze" in found_in(instructions, tokenizer, messages, tools):
                        leaking.add((name, number))
    assert not leaking
    # Their system prompt is inside a question, or cannot be told from a reply.
    assert blind == {"gemma", "gemma3", "llama3_1_v2", "mistral", "mistral_v2", "mistral_v3"}
