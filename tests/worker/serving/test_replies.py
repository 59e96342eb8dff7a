"""What the server says of a reply, streamed or not: its calls, why it ended, and its tokens' bytes."""

import json

import openai
import pytest

from tests.support.dates import DATED, stop_clock
from tests.support.models import STEP, tiny, tiny_tokenizer
from tests.support.replies import tool
from tests.support.templates import ASKED, SYSTEM, said

TOOLS = [tool(properties={"version": {"$ref": "#/$defs/text"}}, **{"$defs": {"text": {"type": "string"}}})]
CALL = "<tool_call>\n<function=f>\n<parameter=version>\n3.10\n</parameter>\n</function>\n</tool_call>"
ARGUMENTS = {"version": "3.10"}
UNUSUAL = "Né 字 𓀀😀 \ufffd, ok"


def whole_and_streamed(client, **request):
    """Yields the same facts for both ways to ask."""
    request = {"model": "tiny", "messages": [ASKED], "max_tokens": 300} | request
    reply = client.chat.completions.create(**request)
    [choice] = reply.choices
    yield [choice.message], [choice], reply.kvgraft
    chunks = list(client.chat.completions.create(**request, stream=True))
    choices = [chunk.choices[0] for chunk in chunks]
    yield [choice.delta for choice in choices], choices, chunks[-1].kvgraft


@pytest.fixture
def ask(published, serving, make_worker, script):
    """Has Qwen3-Coder's template, and a model that says what it is told to."""
    tokenizer = published.tokenizer("qwen3_coder")
    client = serving(make_worker(tiny(vocab_size=len(tokenizer), max_position_embeddings=4096), tokenizer))

    def run(text, *, cut_after=None, **request):
        script(tokenizer, text)
        if cut_after:
            request["max_tokens"] = len(tokenizer(text[: text.rindex(cut_after)] + cut_after).input_ids)
        found = []
        for parts, choices, facts in whole_and_streamed(client, **{"tools": TOOLS} | request):
            script(tokenizer, text)
            calls = [call for part in parts for call in part.tool_calls or ()]
            found.append(
                {
                    "content": "".join(part.content or "" for part in parts),
                    "reasoning": "".join(getattr(part, "reasoning_content", "") for part in parts),
                    "calls": [json.loads(call.function.arguments) for call in calls],
                    "reason": choices[-1].finish_reason,
                    "warnings": " ".join(facts.get("warnings", ())),
                }
            )
        assert found[0] == found[1]
        return found[0]

    return run


@pytest.mark.slow
def test_a_reply_that_a_limit_cuts_ends_with_length(ask):
    two = f"{CALL}\n{CALL}"
    assert ask(two).items() >= {"calls": [ARGUMENTS] * 2, "reason": "tool_calls", "warnings": ""}.items()
    cut = ask(two, cut_after="3.")
    assert (cut["calls"], cut["reason"]) == ([ARGUMENTS], "length")
    assert cut["content"].endswith("3.") and "not whole" in cut["warnings"]
    for request in ({"parallel_tool_calls": False}, {"stop": "3"}):
        assert ask(two, cut_after="3.", **request)["reason"] == "length"
    assert ask(CALL, cut_after="3.").items() >= {"calls": [], "reason": "length"}.items()
    assert (
        ask(two, cut_after="</tool_call>").items() >= {"calls": [ARGUMENTS] * 2, "reason": "length"}.items()
    )


@pytest.mark.slow
def test_a_call_ends_reasoning_that_was_not_closed(ask):
    expected = {"content": "", "reasoning": "So.", "calls": [ARGUMENTS], "reason": "tool_calls"}
    assert ask(f"<think>\nSo.\n{CALL}").items() >= expected.items()
    drafted = ask(f"<think>\nMaybe {CALL}, or not.\n</think>\nTwelve.")
    assert (drafted["content"], drafted["calls"], drafted["reason"]) == ("Twelve.", [], "stop")
    assert (
        ask(f"<think>\nMaybe {CALL}", cut_after="</tool_call>").items()
        >= {"calls": [], "reason": "length"}.items()
    )


@pytest.mark.slow
def test_a_call_that_is_not_returned_is_content_and_the_reply_says_why(ask):
    reply = ask(CALL.replace("</parameter>\n", ""))
    assert (reply["calls"], reply["reason"]) == ([], "stop")
    assert "3.10" in reply["content"] and "version is not whole" in reply["warnings"]
    stopped = ask(f"Use <tool_call> STOP\n{CALL}", stop="STOP")
    assert (stopped["calls"], stopped["reason"]) == ([], "stop")


@pytest.mark.slow
def test_tools_whose_calls_could_not_be_judged_are_refused(ask):
    for tools, cause in (
        ([tool(properties={"a": {"type": "str"}})], "must be a JSON Schema"),
        ([tool(properties={"a": {"$ref": "#/$defs/missing"}})], "must be a JSON Schema"),
        ([tool(properties={}), tool(properties={})], "two tools are named f"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause) as refused:
            ask(CALL, tools=tools)
        assert refused.value.param == "tools"


@pytest.mark.parametrize(
    "vocabulary",
    ["tiny", *(pytest.param(name, marks=pytest.mark.slow) for name in ("byte_level", "sentencepiece"))],
)
def test_the_bytes_of_the_tokens_join_to_the_text(request, serving, make_worker, script, vocabulary):
    if vocabulary == "tiny":
        tokenizer = tiny_tokenizer()
    else:
        tokenizer = request.getfixturevalue("published").tokenizer("qwen2_5", vocabulary)
    client = serving(make_worker(tiny(vocab_size=len(tokenizer)), tokenizer))
    script(tokenizer, *[UNUSUAL] * 3)
    for parts, choices, _ in whole_and_streamed(client, logprobs=True, top_logprobs=20):
        tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
        assert "".join(part.content or "" for part in parts) == UNUSUAL
        assert b"".join(bytes(token.bytes) for token in tokens) == UNUSUAL.encode()
        assert any(token.token.startswith("bytes:\\x") for token in tokens)
        assert all(top.bytes is not None for token in tokens for top in token.top_logprobs)
    [choice] = client.completions.create(model="tiny", prompt="It", max_tokens=50, logprobs=20).choices
    for name, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert name.startswith("bytes:") or choice.text.startswith(name, offset), (name, offset)


def test_explain_names_the_date_if_a_graft_ends_there(model, make_worker, serving, monkeypatch):
    worker = make_worker(model, tiny_tokenizer("x" * 2 * STEP + DATED))
    stop_clock(monkeypatch, "2031-03-09")
    worker.deposit(worker.chat([SYSTEM]))
    client = serving(worker)

    def hint(system):
        request = {"model": "tiny", "messages": [system, ASKED], "max_tokens": 1}
        reply = client.chat.completions.create(**request, extra_body={"kvgraft": {"explain": True}})
        return reply.kvgraft["departure"]["hint"]

    assert hint(said("system", SYSTEM["content"][:-5] + " and more" * 5)) is None
    stop_clock(monkeypatch, "2031-03-10")
    assert "states the date, 2031-03-10" in hint(SYSTEM)


def test_preloading_is_in_no_figure_of_the_stats(serving, worker, registry):
    stored = worker.deposit(worker.chat([SYSTEM]), "doc")
    client = serving(worker, preload=["doc"])
    named = {"kvgraft": {"context": "doc"}}
    reply = client.chat.completions.create(model="tiny", messages=[ASKED], max_tokens=1, extra_body=named)
    [stats] = registry.stats()
    assert (stats.hits, stats.tokens_grafted) == (1, stored.tokens)
    assert stats.prompt_tokens == reply.usage.prompt_tokens


@pytest.mark.slow
def test_a_stop_string_after_a_whole_call_ends_the_reply(ask):
    one = {"content": "", "reasoning": "", "calls": [ARGUMENTS], "reason": "tool_calls", "warnings": ""}
    text = f"{CALL}\nObservation: 12\n{CALL}"
    assert ask(text, stop=["Observation:"]) == one
    assert ask(text, stop=["Observation:"], cut_after="Observation:") == one
    assert ask(text.replace("12", "12\n<tool_call>\nbroken"), stop=["Observation:"]) == one
    assert ask(f"{CALL}\nWait.\nObservation: 12", stop=["Observation:"]) == one | {"content": "\nWait."}
    assert ask(f"{CALL}\n{text}", stop=["Observation:"]) == one | {"calls": [ARGUMENTS] * 2}


@pytest.mark.slow
def test_a_stop_string_in_a_call_or_in_the_reasoning_ends_nothing(ask):
    for stop in ("3.10", "<", "tool", "</tool_call>"):
        assert ask(f"{CALL}\n{CALL}", stop=[stop])["calls"] == [ARGUMENTS] * 2, stop
    assert ask(f"<think>{CALL}\nSTOP</think>Twelve.", stop=["STOP"])["content"] == "Twelve."


@pytest.mark.slow
def test_the_model_writes_nothing_after_a_stop_string_that_follows_a_call(
    published, serving, make_worker, script
):
    tokenizer = published.tokenizer("qwen3", "single_bytes")
    client = serving(make_worker(tiny(vocab_size=1024, max_position_embeddings=4096), tokenizer))
    written = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>\nObservation:'
    script(tokenizer, f"{written} 12")
    reply = client.chat.completions.create(model="tiny", messages=[ASKED], tools=TOOLS, stop="Observation:")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (None, "tool_calls")
    assert reply.usage.completion_tokens == len(tokenizer(written, add_special_tokens=False).input_ids)
