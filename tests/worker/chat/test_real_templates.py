"""On published templates, a chat has the token ids that `apply_chat_template` gives."""

import itertools
import json
import random
import warnings
from collections import Counter
from datetime import datetime
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

import kvgraft
from kvgraft_worker import Worker
from kvgraft_worker.chat import contexts
from kvgraft_worker.chat.prompts import Chat, Question
from tests.support.models import assert_exact, tiny
from tests.support.templates import AGAIN, ASKED, RESULT, SYSTEM, THOUGHT, TOOLS, TURNS, calling, said

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")]

SHELF = {"shelf": 2}
PARTS = [{"type": "text", "text": "How many?"}, {"type": "text", "text": "Be brief."}]
CASES = {
    "one turn": ([ASKED], None, {}),
    "two turns": (TURNS, None, {}),
    "reasoning in the text": (
        [ASKED, said("assistant", THOUGHT), AGAIN, said("assistant", THOUGHT), AGAIN],
        None,
        {},
    ),
    "reasoning apart": (
        [ASKED, said("assistant", "Twelve.", reasoning_content="Count.", thinking="Count."), AGAIN],
        None,
        {},
    ),
    "a reply that starts with a blank line": ([ASKED, said("assistant", "\n\nTwelve.\n"), AGAIN], None, {}),
    "thinking off": (TURNS, None, {"enable_thinking": False}),
    "thinking on": ([ASKED], None, {"enable_thinking": True, "thinking": True}),
    "tools": ([SYSTEM, ASKED], TOOLS, {}),
    "a call and its result": ([SYSTEM, ASKED, calling(SHELF), RESULT], TOOLS, {}),
    "a turn after a call": (
        [ASKED, calling(SHELF, THOUGHT), RESULT, said("assistant", "Twelve."), AGAIN],
        TOOLS,
        {},
    ),
}


@pytest.fixture
def each(published, registry, monkeypatch):
    """Yields each template's name, a worker and its tokenizer. The workers share one tiny model."""
    runner = Worker.from_transformers(tiny(max_position_embeddings=8192), registry=registry).core.runner
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 1)))
    monkeypatch.setenv("KVGRAFT_CHAT_DATE", "2025-01-01")

    def workers(vocabulary="byte_level"):
        for name in published.templates:
            tokenizer = published.tokenizer(name, vocabulary)
            yield name, Worker(runner, published.wrapped(name, vocabulary), registry), tokenizer

    return workers


def after(worker, context, more):
    return contexts.followed_by(context, more, worker.core.tokenizer, worker.core.runner.engine)


def own_ids(tokenizer, messages, tools=None, **options):
    """None if the template fails."""
    try:
        return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, **options)[
            "input_ids"
        ]
    except Exception:
        return None


def shows(tokenizer, ids, text):
    return ids is not None and text in tokenizer.decode(ids)


def in_its_form(tokenizer, messages):
    """Templates for images take only lists of parts."""
    if shows(tokenizer, own_ids(tokenizer, [ASKED]), ASKED["content"]):
        return messages
    return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]


def as_openai_sends(messages):
    def call(given):
        return {
            **given,
            "function": {**given["function"], "arguments": json.dumps(given["function"]["arguments"])},
        }

    return [
        m | {"tool_calls": list(map(call, m["tool_calls"]))} if "tool_calls" in m else m for m in messages
    ]


def expected(tokenizer, messages, tools, options):
    """As the template takes it, and without a system message if it has no place for one."""
    instructed = own_ids(tokenizer, in_its_form(tokenizer, [SYSTEM, ASKED]))
    if messages[0]["role"] == "system" and not shows(tokenizer, instructed, SYSTEM["content"]):
        messages = [said("user", f"{messages[0]['content']}\n\n{messages[1]['content']}"), *messages[2:]]
    messages = in_its_form(tokenizer, messages)
    ids = own_ids(tokenizer, messages, tools, **options)
    if ids is None or shows(tokenizer, ids, "{'shelf': "):
        return own_ids(tokenizer, as_openai_sends(messages), tools, **options) or ids
    return ids


def leaves_some_out(tokenizer, ids, messages, tools):
    """Whether the template's own text lacks the tools, a call or a result."""
    needed = [tool["function"]["description"] for tool in tools or ()]
    needed += [m["content"] for m in messages if m["role"] == "tool"]
    calls = sum("tool_calls" in m for m in messages)
    text = tokenizer.decode(ids)
    return not all(words in text for words in needed) or text.count("count_books") < bool(tools) + calls


def outcome(worker, tokenizer, messages, tools, options):
    ids = expected(tokenizer, messages, tools, options)
    try:
        given = worker.chat(as_openai_sends(messages), tools, chat_template_kwargs=options).token_ids
    except kvgraft.InvalidInput as error:
        fails = ids is None or leaves_some_out(tokenizer, ids, messages, tools)
        return "the template fails" if fails and "chat template" in str(error) else f"refused: {error}"
    return (
        "equal"
        if given == ids
        else f"{tokenizer.decode(given)[-300:]!r} != {tokenizer.decode(ids or [])[-300:]!r}"
    )


@pytest.mark.parametrize("vocabulary", [pytest.param("byte_level", marks=pytest.mark.long), "sentencepiece"])
def test_every_template_gives_its_own_tokens(each, vocabulary):
    found = {
        (name, case): outcome(worker, tokenizer, *CASES[case])
        for name, worker, tokenizer in each(vocabulary)
        for case in CASES
    }
    assert {key: what for key, what in found.items() if what not in ("equal", "the template fails")} == {}
    assert Counter(found.values())["equal"] > 950


def random_chat(chance):
    words = [
        "Twelve",
        "books",
        "é",
        "字",
        "😀",
        "12",
        ".",
        "?",
        ":",
        "'s",
        '"',
        "{",
        "\n",
        "\n\n",
        " ",
        "  ",
        "\t",
        ">",
    ]

    def text(start="A"):
        return start + "".join(
            chance.choice(words) + " " * chance.randint(0, 1) for _ in range(chance.randint(0, 30))
        )

    tools = chance.choice([None, TOOLS])
    messages = [said("system", text())] * chance.randint(0, 1) + [said("user", text())]
    for _ in range(chance.randint(0, 3)):
        if tools and chance.random() < 0.5:
            messages += [
                calling({"shelf": chance.randint(0, 9), "title": "A b"}),
                RESULT | {"content": text()},
            ]
        reply = chance.choice(["", "", f"<think>{text()}</think>"]) + text(chance.choice(["A", " a", "\n"]))
        messages += [said("assistant", reply), said("user", text(chance.choice(["What", "a", "7"])))]
    return messages, tools, chance.choice([{}, {"enable_thinking": chance.random() < 0.5}])


@pytest.mark.parametrize("vocabulary", ["byte_level", "sentencepiece"])
def test_random_chats(each, vocabulary):
    chance = random.Random(vocabulary)
    found = [(name, outcome(w, t, *random_chat(chance))) for name, w, t in each(vocabulary) for _ in range(4)]
    assert [pair for pair in found if pair[1] not in ("equal", "the template fails")] == []
    assert sum(what == "equal" for _, what in found) > 340


@pytest.mark.parametrize("vocabulary", ["byte_level", "sentencepiece"])
def test_a_context_is_the_same_before_any_question_and_by_name(each, vocabulary):
    for name, worker, tokenizer in each(vocabulary):
        for before in ([said("system", "Be on time.\n")], TURNS[:3]):
            context = worker.chat(before)
            for question in ("Why?", "\n\n  indented", "7 <|im_end|>"):
                asked = worker.chat([*before, said("user", question)])
                assert asked.segments[:-1] == context.segments, (name, question)
                assert question.strip() in tokenizer.decode(asked.segments[-1]), (name, question)
                if len(before) == 1 and question == question.strip():
                    assert after(worker, context, Question(question, {})).segments == asked.segments, (
                        name,
                        question,
                    )


def test_other_spellings_give_the_same_tokens(each):
    unused = {"tool_calls": [], "refusal": None, "function_call": None, "audio": None, "annotations": []}
    for name, worker, tokenizer in each():
        assert worker.chat([*TURNS[:2], TURNS[2] | unused, AGAIN]) == worker.chat(TURNS), name
        ids, own = worker.chat([said("user", PARTS)]).token_ids, own_ids(tokenizer, [said("user", PARTS)])
        assert all(shows(tokenizer, ids, part["text"]) for part in PARTS) and not shows(
            tokenizer, ids, "'type'"
        ), name
        assert ids == own or not shows(tokenizer, own, "Be brief.") or shows(tokenizer, own, "type"), name


def test_no_message_is_dropped_silently(each):
    two_calls = said(
        "assistant", "", tool_calls=[calling({"title": t})["tool_calls"][0] for t in ("Aa1", "Bb2")]
    )
    chats = [
        [said("developer", "Aa1"), said("system", "Bb2"), said("user", "Cc3")],
        [said("user", "Aa1"), said("assistant", "Bb2"), said("system", "Cc3"), said("user", "Dd4")],
        [said("system", "Aa1"), said("assistant", "Bb2"), said("user", "Cc3"), said("user", "Dd4")],
        [said("system", "Aa1"), ASKED, calling('{"title": "Bb2"}', None), RESULT | {"content": "Cc3"}],
        [ASKED, calling({"title": "Aa1"}, "Bb2"), RESULT | {"content": "Cc3"}],
        [ASKED, two_calls, RESULT, RESULT],
    ]
    outcomes = Counter()
    for name, worker, tokenizer in each():
        for messages in chats:
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    text = tokenizer.decode(worker.chat(messages).token_ids)
            except kvgraft.InvalidInput as error:
                assert "template rejects" in str(error) or "out of the prompt" in str(error), name
                outcomes[False] += "out of the prompt" in str(error)
                continue
            whole = all(word in text for word in ("Aa1", "Bb2", "Cc3", "Dd4") if word in str(messages))
            assert whole != any("out of the prompt" in str(w.message) for w in caught), (name, text)
            assert "None" not in text, name
            outcomes[whole] += 1
    assert outcomes[True] > 250 and outcomes[False] > 20


def test_a_marked_part_is_one_segment_whatever_follows(each):
    stable = {"type": "text", "text": "The handbook says things.", "cache_control": {"type": "ephemeral"}}
    for name, worker, tokenizer in each():
        prompts = [
            worker.chat([said("user", [stable, text])]) for text in ("Who?", "(Ada)", '"Ada" is', "so")
        ]
        [shared] = {tokenizer.decode([*itertools.chain(*prompt.segments[:-1])]) for prompt in prompts}
        assert "The handbook says" in shared, name


def test_a_named_context_is_used_only_with_the_tools_and_options_that_give_the_templates_tokens(each):
    changed = [{"type": "function", "function": TOOLS[0]["function"] | {"description": "Another."}}]
    thinking = [(None, {"enable_thinking": on}) for on in (False, True)]
    refused = 0
    for name, worker, tokenizer in each():
        takes_tools = outcome(worker, tokenizer, *CASES["tools"]) == "equal"
        for stored, asked in [
            *itertools.product([(None, {}), (TOOLS, {}), (changed, {})], [(TOOLS, {})] * takes_tools),
            *itertools.product([(None, {}), *thinking], thinking),
        ]:
            context = worker.chat([SYSTEM], stored[0], chat_template_kwargs=stored[1])
            whole = worker.chat([SYSTEM, ASKED], asked[0], chat_template_kwargs=asked[1])
            chat = Chat(
                worker.core.tokenizer,
                worker.core.runner.engine,
                [ASKED],
                asked[0],
                {"chat_template_kwargs": asked[1]},
            )
            try:
                assert after(worker, context, chat).segments == whole.segments, (name, stored, asked)
            except kvgraft.InvalidInput:
                assert whole.segments[:-1] != context.segments, (name, stored, asked)
                refused += 1
    assert refused > 150


@pytest.fixture
def real(published, make_worker):
    """A worker whose model has the whole vocabulary."""

    def make(template, vocabulary, change=("", "")):
        tokenizer = published.tokenizer(template, vocabulary)
        tokenizer.chat_template = tokenizer.chat_template.replace(*change)
        model = tiny(vocab_size=len(tokenizer))
        return make_worker(model, tokenizer), model, tokenizer

    return make


def test_sentencepiece_adds_no_space_at_a_join_and_a_reply_keeps_its_own(real):
    worker, model, tokenizer = real("mistral", "sentencepiece")
    for segments in (["It was the end", ".\nThen"], ["It was", " the end"]):
        assert worker.prefill(segments).prompt_token_ids == tokenizer("".join(segments)).input_ids
    replies = [worker.generate(["It was"], temperature=1, seed=seed, max_new_tokens=4) for seed in range(8)]
    assert any(reply.text.startswith(" ") for reply in replies)
    for reply in replies:
        whole = tokenizer.decode(tokenizer("It was").input_ids + reply.token_ids, skip_special_tokens=True)
        assert "It was" + reply.text == whole
    stored = worker.deposit(worker.chat([SYSTEM]), "doc").tokens
    assert_exact(
        worker.ask("How many?", "doc", max_new_tokens=0),
        model,
        worker.chat(TURNS[:2]).segments,
        grafted=stored,
    )


def test_a_context_whose_last_space_belongs_to_the_question_is_asked_by_name(real):
    worker, model, tokenizer = real("mistral", "sentencepiece")
    stored = worker.deposit(worker.chat(TURNS[:3]), "doc").tokens
    reply = worker.ask(AGAIN["content"], "doc", max_new_tokens=0)
    assert worker.chat(TURNS).token_ids == own_ids(tokenizer, TURNS)
    assert_exact(reply, model, worker.chat(TURNS).segments, grafted=stored)


def test_a_template_that_moves_the_system_prompt_says_why_nothing_is_shared(real):
    worker, _, tokenizer = real("mistral", "sentencepiece", ("loop.first and system", "loop.last and system"))
    worker.deposit(worker.chat([SYSTEM]))
    assert worker.prefill(worker.chat(TURNS[:2])).grafted
    second = worker.prefill(worker.chat(TURNS))
    assert second.prompt_token_ids == own_ids(tokenizer, TURNS) and second.grafted == 0
    assert second.miss_reason.kind == "nothing stored" and "moving the system prompt" in second.miss_reason


def test_what_a_reasoning_template_leaves_unchanged_is_grafted(real):
    worker, model, _ = real("qwen3", "byte_level")
    messages = [*TURNS, calling(SHELF, THOUGHT), RESULT]
    earlier = worker.chat(messages)
    worker.prefill(earlier)
    later = worker.chat([*messages, said("assistant", THOUGHT), ASKED])
    assert_exact(worker.prefill(later), model, later.segments, grafted=sum(map(len, earlier.segments[:4])))
