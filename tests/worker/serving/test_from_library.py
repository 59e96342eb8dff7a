import json
from functools import partial

import openai
import pytest

import kvgraft
from kvgraft_worker import Library
from tests.support.dates import DATED, stop_clock
from tests.support.embedders import tiny_embedder
from tests.support.models import tiny_tokenizer

ENTRY = {
    "question": "Double 8.",
    "program": "def solve(n): return 2 * n",
    "arguments": [8],
    "answer": 16,
    "examples": [{"arguments": [3], "answer": 6}],
}
BRIEF = {"role": "system", "content": "Be brief."}


@pytest.fixture
def library(worker):
    library = Library(worker, embedder=tiny_embedder("embedder"))
    library.add([ENTRY])
    return library


def ask(client, content, *before, **options):
    messages = [*before, {"role": "user", "content": content}]
    return client.chat.completions.create(model="tiny", messages=messages, max_tokens=2, **options)


def test_a_library_answers_first_with_its_mode_and_receipt(serving, worker, tmp_path, cli, monkeypatch):
    library = Library(worker, embedder=tiny_embedder("embedder"))
    with pytest.raises(kvgraft.NotFound, match="no library"):
        serving(worker, library=library)
    library.add([ENTRY])
    (tmp_path / "notes.txt").write_text("The gate code is 4417.")
    library.index("notes.txt")
    client = serving(worker, library=Library(worker.registry), system_prompts=["Be brief.\r\n"])

    reply = ask(client, [{"type": "text", "text": "Double 21."}], BRIEF)
    facts = reply.kvgraft["library"]
    assert (reply.choices[0].message.content, reply.usage.total_tokens, facts["mode"]) == (
        "42",
        0,
        "transfer",
    )
    (tmp_path / "reply.json").write_text(json.dumps(reply.model_dump()))
    assert cli("library", "check", "reply.json", "--json").json["trusted"]
    chunks = list(ask(client, "Double 8.", stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "16"
    assert Library.check_answer(chunks[-1].kvgraft["library"]["receipt"])

    page = ask(client, "The gate code?")
    assert (
        page.kvgraft["library"]["entry"] == "notes.txt:1-1" and page.usage.prompt_tokens_details.cached_tokens
    )
    assert page.kvgraft["logits_sha256"] == library.ask("The gate code?", max_new_tokens=1).logits_sha256
    plain = ask(client, "Why?")
    assert plain.kvgraft["library"]["mode"] == "unverified" and plain.usage.completion_tokens
    with pytest.raises(openai.UnprocessableEntityError, match="no verified answer"):
        ask(client, "The gate code?", extra_body={"kvgraft": {"verified_only": True}})
    assert "library" not in ask(client, "Double 8.", extra_body={"kvgraft": {"library": False}}).kvgraft
    library.destroy()
    assert "no library" in ask(client, "Double 8.").kvgraft["library"]["reason"]


def test_an_entry_answers_only_a_question_that_stands_alone_or_follows_a_listed_prompt(
    serving, worker, library
):
    client = serving(worker, library=library, system_prompts=["Be brief."])
    rule = "Here, doubling adds 5%."
    for before in ([], [BRIEF], [BRIEF | {"role": "developer"}]):
        assert ask(client, "Double 8.", *before).kvgraft["library"]["verified"]
    others = [
        [{"role": "user", "content": rule}, {"role": "assistant", "content": "Noted."}],
        [{"role": "system", "content": rule}],
        [{"role": "system", "content": f"Be brief. {rule}"}],
        [BRIEF, {"role": "user", "content": rule}],
        [BRIEF | {"role": "user"}],
    ]
    replies = [ask(client, "Double 8.", *before) for before in others]
    replies.append(ask(client, "Double 8.", extra_body={"chat_template_kwargs": {"rule": rule}}))
    for reply in replies:
        facts = reply.kvgraft["library"]
        assert not facts["verified"] and "stands alone" in facts["reason"] and reply.usage.completion_tokens


def test_an_answer_without_evidence_is_served_with_its_reason(serving, worker, library):
    reply = ask(serving(worker, library=library), "Double 0.25.")
    facts = reply.kvgraft["library"]
    assert (reply.choices[0].message.content, facts["verified"]) == ("0.5", False)
    assert "fraction" in facts["reason"]


def test_a_server_for_verified_answers_never_gives_the_models_text(serving, worker, library):
    client = serving(worker, library=library, verified_only=True)
    assert ask(client, "Double 9.").choices[0].message.content == "18"
    requests = [
        partial(ask, client, "Why?"),
        partial(ask, client, "Why?", stream=True),
        partial(ask, client, "Double 0.25."),
        partial(ask, client, "Double 8.", BRIEF),
        partial(ask, client, "Why?", logprobs=True),
        partial(ask, client, "Why?", tools=[{"type": "function", "function": {"name": "look"}}]),
        partial(ask, client, "Why?", extra_body={"kvgraft": {"library": False}}),
        partial(ask, client, "Why?", extra_body={"kvgraft": {"verified_only": False}}),
        partial(client.post, "/completions", body={"model": "tiny", "prompt": "Why?"}, cast_to=object),
    ]
    for request in requests:
        with pytest.raises(openai.UnprocessableEntityError) as refused:
            request()
        assert refused.value.code == "no_verified_answer"
    library.destroy()
    with pytest.raises(openai.UnprocessableEntityError, match="no library"):
        ask(client, "Double 8.")


def test_a_match_by_meaning_is_served_only_if_the_operator_asks(serving, worker, library):
    library.correct("Twice 9, please.", next(iter(library.entries())), same=True)
    usual = ask(serving(worker, library=library), "Twice 9, please.")
    assert usual.kvgraft["library"]["mode"] == "unverified" and usual.usage.completion_tokens
    asked_for = ask(serving(worker, library=library, match_by_meaning=True), "Twice 9, please.")
    assert (asked_for.choices[0].message.content, asked_for.kvgraft["library"]["mode"]) == ("18", "matched")


def test_the_librarys_flags_are_checked_before_a_model_is_loaded(cli):
    serve = ["serve-model", "-m", "./no-such-model"]
    cli(*serve, "--match-by-meaning").refused(2, "--library")
    cli(*serve, "--library", "maths", "--match-by-meaning", "--verified-only").refused(2, "never verified")
    cli(*serve, "--library", "maths", "--allow-system-prompt", "gone.txt").refused(3, "gone.txt")


def test_asking_for_a_library_where_there_is_none_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="--library"):
        ask(client, "Double 8.", extra_body={"kvgraft": {"verified_only": True}})


def test_a_page_keeps_the_date_that_it_was_deposited_with(serving, model, make_worker, tmp_path, monkeypatch):
    worker = make_worker(model, tiny_tokenizer(DATED))
    (tmp_path / "notes.txt").write_text("The gate code is 4417.")
    stop_clock(monkeypatch, "2031-03-09")
    stored = Library(worker, embedder=tiny_embedder("embedder")).index("notes.txt").tokens_computed
    stop_clock(monkeypatch, "2031-10-10")
    reply = ask(serving(worker, library=Library(worker.registry)), "What is the gate code?")
    assert (reply.kvgraft["library"]["mode"], reply.usage.prompt_tokens_details.cached_tokens) == (
        "page",
        stored,
    )
