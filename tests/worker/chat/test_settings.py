"""Whatever a call says about a chat is honoured, or the call is refused."""

import pytest

import kvgraft
from tests.support.models import TEMPLATE, tiny_tokenizer
from tests.support.templates import AGAIN, ASKED, RESULT, SYSTEM, TOOLS, calling, said

ONE_SYSTEM = {
    "rejects": "{% for m in messages[1:] if m.role in ('system', 'developer') %}"
    "{{ raise_exception('System message must be at the beginning.') }}{% endfor %}" + TEMPLATE,
    "drops": "{% set messages = messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
    + TEMPLATE,
}


def shown(prompt):
    return tiny_tokenizer().decode(prompt.token_ids)


def test_a_templates_option_is_honoured_as_an_argument_and_an_unknown_one_is_refused(model, make_worker):
    worker = make_worker(model, tiny_tokenizer(TEMPLATE + "{% if enable_thinking is false %}Now:{% endif %}"))
    assert shown(worker.chat([ASKED], enable_thinking=False, temperature=0.2, model="m")).endswith("Now:")
    with pytest.raises(kvgraft.InvalidInput, match="also in chat_template_kwargs"):
        worker.chat([ASKED], enable_thinking=False, chat_template_kwargs={"enable_thinking": True})
    for name in (
        "enable_thinkng",
        "date_string",
        "documents",
        "chat_template",
        "functions",
        "reasoning_effort",
    ):
        with pytest.raises(kvgraft.InvalidInput, match=name):
            worker.chat([ASKED], **{name: "x"})


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("m.content", "m.content | trim")])
@pytest.mark.parametrize(
    ("last", "arguments"),
    [
        (said("assistant", "There are "), {"continue_final_message": True}),
        (said("assistant", "There are"), {"continue_final_message": True, "add_generation_prompt": False}),
        (said("assistant", "Twelve."), {"add_generation_prompt": True}),
        (AGAIN, {"add_generation_prompt": False}),
    ],
)
def test_a_prompt_ends_where_transformers_would_end_it(model, make_worker, template, last, arguments):
    tokenizer = tiny_tokenizer(template)
    own = tokenizer.apply_chat_template([SYSTEM, ASKED, last], **arguments)["input_ids"]
    assert make_worker(model, tokenizer).chat([SYSTEM, ASKED, last], **arguments).token_ids == own


def test_a_message_that_cannot_be_continued_is_refused(worker):
    for messages, arguments in (
        ([ASKED, calling({})], {}),
        ([], {}),
        ([ASKED], {"add_generation_prompt": True}),
    ):
        with pytest.raises(kvgraft.InvalidInput, match="continue_final_message"):
            worker.chat(messages, continue_final_message=True, **arguments)


def test_tools_that_may_not_be_called_are_not_shown_as_in_the_server(worker):
    assert worker.chat([ASKED], TOOLS, tool_choice="none") == worker.chat([ASKED])


def test_a_message_that_the_template_leaves_out_is_refused_by_its_number(model, make_worker):
    template = "{% set messages = messages | rejectattr('role', 'eq', 'tool') | list %}" + ONE_SYSTEM["drops"]
    worker = make_worker(model, tiny_tokenizer(template))
    with pytest.raises(kvgraft.InvalidInput, match=r"leaves message 5 \(tool\) out"):
        worker.chat([SYSTEM, SYSTEM, ASKED, calling({}), RESULT])


@pytest.mark.parametrize("template", ONE_SYSTEM.values(), ids=ONE_SYSTEM)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_instructions_are_joined_for_a_template_that_takes_one(model, make_worker, template, role):
    worker = make_worker(model, tiny_tokenizer(template))
    second, reply = said(role, "Be brief."), said("assistant", "Twelve.")
    one = said("system", f"{SYSTEM['content']}\n\nBe brief.")
    assert worker.chat([SYSTEM, second, ASKED]) == worker.chat([one, ASKED])
    assert worker.chat([SYSTEM, ASKED, reply, second, AGAIN]) == worker.chat([one, ASKED, reply, AGAIN])
    marked = worker.chat([SYSTEM | {"cache_control": {"type": "ephemeral"}}, second, ASKED])
    assert marked.token_ids == worker.chat([one, ASKED]).token_ids
    assert tiny_tokenizer().decode(marked.segments[0]).endswith(SYSTEM["content"])


def test_instructions_stay_apart_for_a_template_that_takes_several(worker):
    messages = [SYSTEM, said("system", "Be brief."), ASKED, said("system", "In French."), AGAIN]
    own = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert worker.chat(messages).token_ids == own


@pytest.mark.parametrize("shows", ["| tojson", "+ ''"], ids=["as an object", "as text"])
def test_a_call_with_no_arguments_is_shown_an_empty_object(model, make_worker, shows):
    worker = make_worker(model, tiny_tokenizer(TEMPLATE.replace("arguments | tojson", f"arguments {shows}")))
    without = calling(None)
    del without["tool_calls"][0]["function"]["arguments"]
    for call in (*map(calling, ("", " \n", "null", None, {}, "{}")), without):
        assert "<call>count_books{}<|end|>" in shown(worker.chat([ASKED, call, RESULT])), call


def test_a_word_of_the_template_that_is_no_option_is_refused(model, make_worker):
    own = "{# remark #}{% if messages %}{% set local = 'quoted' %}{% endif %}{{ local }}"
    defaulted = "{% set brief = brief | default(false) %}{% generation %}{{ brief }}{% endgeneration %}"
    worker = make_worker(model, tiny_tokenizer(own + defaulted + TEMPLATE))
    assert shown(worker.chat([ASKED], brief="Yes")).startswith("quotedYes")
    for name in ("remark", "local", "quoted", "content", "role", "endif", "m"):
        with pytest.raises(kvgraft.InvalidInput, match=f"{name} is no field"):
            worker.chat([ASKED], **{name: "x"})


def test_an_option_of_one_of_several_named_templates_is_honoured(model, make_worker):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = {"default": "{{ 'a' ~\n\"b\" ~ brief }}" + TEMPLATE, "tool_use": TEMPLATE}
    assert shown(make_worker(model, tokenizer).chat([ASKED], brief="Yes")).startswith("abYes")


def test_a_date_is_refused_by_a_template_that_has_no_clock(model, worker, make_worker):
    with pytest.raises(kvgraft.InvalidInput, match="leave out date"):
        worker.chat([ASKED], date="2026-03-31")
    fixed = make_worker(model, tiny_tokenizer("{{ date_string | default('26 Jul 2024') }}" + TEMPLATE))
    with pytest.raises(kvgraft.InvalidInput, match="its own option date_string"):
        fixed.chat([ASKED], date="2026-03-31")


def test_a_call_without_the_function_wrapping_is_shown_an_empty_object_too(model, make_worker):
    flat = "{% for m in messages %}{% for c in m.tool_calls %}"
    flat += "[{{ c.arguments | tojson }}]{% endfor %}{% endfor %}"
    worker = make_worker(model, tiny_tokenizer(flat + TEMPLATE.replace(".function.", ".")))
    call = said("assistant", "", tool_calls=[{"name": "count_books", "arguments": ""}])
    assert shown(worker.chat([ASKED, call, RESULT])).startswith("[{}]")


def test_two_reasoning_efforts_are_refused_unless_they_agree(model, make_worker):
    worker = make_worker(model, tiny_tokenizer(TEMPLATE + "{{ reasoning_effort }}"))
    options = {"reasoning_effort": "high"}
    assert shown(worker.chat([ASKED], reasoning_effort="high", chat_template_kwargs=options)).endswith("high")
    with pytest.raises(kvgraft.InvalidInput, match="reasoning_effort is also in chat_template_kwargs"):
        worker.chat([ASKED], reasoning_effort="low", chat_template_kwargs=options)
