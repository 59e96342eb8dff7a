"""A reply that a published template has written is read back: its content, reasoning and calls."""

import itertools
import random

import pytest

from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.replies.text import StopStrings
from kvgraft_worker.chat.template import Template
from kvgraft_worker.core import decoding
from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
from tests.support.models import tiny, tiny_tokenizer
from tests.support.replies import Family, Reply, read
from tests.support.templates import ASKED, TOOLS

CHANNELS = (
    "<|channel|>analysis<|message|>Count them.<|end|><|start|>assistant<|channel|>final<|message|>Twelve."
)


@pytest.mark.slow
def test_reasoning_is_read_back_on_every_template_that_shows_it(published):
    fields, count = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Count them."), 0
    for name in published.templates:
        tokenizer = published.wrapped(name, "single_bytes")
        template, asked = Template(tokenizer, None, {"enable_thinking": True}), [Turn("user", "Why?")]
        prompt, whole = (
            template.render(asked),
            template.render([*asked, Turn("assistant", "Twelve.", (), fields)], reply=False),
        )
        if whole.startswith(prompt) and "Count them." in whole:
            reply = whole[len(prompt) : whole.index("Twelve.") + len("Twelve.")]
            assert read(tokenizer, reply, prompt=prompt) == Reply("Twelve.", "Count them.", []), name
            count += 1
    assert count > 40


@pytest.mark.slow
def test_the_tokenizers_own_parser_is_used(published, helper):
    native = published.tokenizer("qwen3")
    native.response_template = published.response_template("qwen3")
    native.response_template["fields"]["reasoning_content"]["open"] = "(hmm)"
    tokenizer, prompt = TransformersTokenizer(native), "<|im_start|>assistant\n"
    call = '\n<tool_call>\n{"name": "count_books", "arguments": {"shelf": 2}}\n</tool_call>'
    reply = "(hmm)\nCount them.\n</think>\n\nWait." + call
    family = Family(tokenizer, helper)
    assert family.read(reply, TOOLS, prompt) == Reply("Wait.", "Count them.", [("count_books", {"shelf": 2})])
    broken = family.read(reply.replace("2}}", "2"), TOOLS, prompt)
    assert broken.calls == [] and broken.content.startswith("Wait.") and '{"shelf": 2' in broken.content
    drafted = family.read(f"(hmm){call}</think>Twelve.", TOOLS, prompt)
    assert (drafted.content, drafted.calls) == ("Twelve.", []) and "count_books" in drafted.reasoning


@pytest.mark.slow
def test_channel_names_stay_out_of_the_text(published, make_worker, monkeypatch, helper):
    tokenizer = published.tokenizer("gptoss")
    worker = make_worker(tiny(vocab_size=len(tokenizer)), tokenizer)
    script = itertools.cycle([*tokenizer(CHANNELS).input_ids, tokenizer.eos_token_id])
    monkeypatch.setattr(decoding.Sampling, "choose", lambda *_: next(script))
    prompt = worker.chat([ASKED])
    reply = worker.generate(prompt)
    assert (reply.text, reply.content, reply.reasoning) == ("Twelve.", "Twelve.", "Count them.")
    assert "".join(worker.stream(prompt)) == "Twelve."
    real = '<|channel|>commentary to=functions.count_books <|constrain|>json<|message|>{"shelf": 2}'
    expected = Reply("", "", [("count_books", {"shelf": 2})])
    assert Family(worker.core.tokenizer, helper).read(real, TOOLS) == expected
    expected.reasoning = "So."
    unclosed = f"<|channel|>analysis<|message|>So.<|start|>assistant{real}"
    assert Family(worker.core.tokenizer, helper).read(unclosed, TOOLS) == expected


@pytest.mark.parametrize(
    "text", ["  Twelve.\n\n", "A <think> tag", "<thin", "to=x", '{"name": 1}', "\n", "é <tool"]
)
def test_plain_text_is_left_as_it_is(text):
    assert read(TransformersTokenizer(tiny_tokenizer()), text) == Reply(text, "", [])


def test_stop_strings_cut_at_the_same_place_however_the_text_comes():
    chance = random.Random(0)
    for _ in range(300):
        text, stop = ("".join(chance.choices("ab", k=chance.randint(1, n))) for n in (20, 5))
        stops, cuts = StopStrings([stop]), sorted(chance.choices(range(len(text)), k=4))
        pieces = [stops.add(text[a:b]) for a, b in itertools.pairwise([0, *cuts, len(text)])]
        assert ("".join(pieces) + stops.held, stops.stopped) == (text.partition(stop)[0], stop in text)
