"""What follows a stored chat has the tokens of the whole chat, or is refused."""

from collections import Counter
from itertools import product

import pytest

import kvgraft
from kvgraft.formats.attestation import Deposit
from kvgraft_worker import Worker
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.chat import contexts
from kvgraft_worker.chat.prompts import Chat, Question
from tests.support.models import STEP, TEMPLATE, assert_exact, tiny, tiny_tokenizer
from tests.support.templates import AGAIN, ASKED, RESULT, SYSTEM, THOUGHT, TOOLS, calling, said

CALLED = [SYSTEM, ASKED, calling({"shelf": 2}), RESULT]
SWITCHED = (
    TEMPLATE
    + "{% if add_generation_prompt and (brief or '/brief' in messages[0].content) %}In short:{% endif %}"
)


def test_a_question_follows_a_tools_result_by_name_and_after_a_rebuild(model, worker, make_worker):
    stored = worker.deposit(worker.chat(CALLED, TOOLS), "doc")
    whole = worker.chat([*CALLED, AGAIN], TOOLS)
    reply = worker.ask(AGAIN["content"], "doc")
    assert_exact(reply, model, whole.segments, grafted=reply.grafted)
    assert stored.tokens - 2 * STEP < reply.grafted < stored.tokens
    other = make_worker(model, tiny_tokenizer(), step=8)
    other.rebuild("doc")
    assert other.ask(AGAIN["content"], "doc").logits_sha256 == other.prefill(whole, fresh=True).logits_sha256


def test_a_switch_in_the_stored_system_prompt_reaches_the_reply(model, make_worker):
    worker = make_worker(model, tiny_tokenizer(SWITCHED))
    system = said("system", "Help. /brief")
    stored = worker.deposit(worker.chat([system]), "doc").tokens
    whole = worker.chat([system, ASKED])
    assert tiny_tokenizer().decode(whole.token_ids).endswith("In short:")
    assert_exact(worker.ask(ASKED["content"], "doc"), model, whole.segments, grafted=stored)


def test_an_attestation_never_holds_a_messages_text(model, make_worker):
    reminding = (
        TEMPLATE + "{% if add_generation_prompt and messages[1:] %}{{ messages[0].content }}{% endif %}"
    )
    worker = make_worker(model, tiny_tokenizer(reminding))
    artifact = worker.deposit(worker.chat([said("system", "The PIN is 4821.")]), "doc")
    assert "4821" not in repr(artifact.claims(Deposit)[0].claim.chat)
    with pytest.raises(kvgraft.InvalidInput, match="no question can follow"):
        worker.ask("Why?", "doc")


def thinking(message):
    return message | {"reasoning_content": "Count.", "thinking": "Count."}


# Each is stored up to each of its messages.
CHATS = [
    ([*CALLED, said("assistant", "Twelve."), AGAIN, calling({"shelf": 3}), RESULT], TOOLS, {}),
    ([ASKED, thinking(calling({"shelf": 2})), RESULT, thinking(said("assistant", "Twelve."))], TOOLS, {}),
    (
        [said("system", "Be brief. /no_think"), said("user", "Hi /no_think"), said("assistant", THOUGHT)],
        None,
        {},
    ),
    ([said("system", "detailed thinking on /think"), ASKED, said("assistant", "Twelve.")], None, {}),
    (CALLED, TOOLS, {"enable_thinking": False, "thinking": False}),
    (CALLED, TOOLS, {"enable_thinking": True, "thinking": True}),
]
MORE = {
    "question": [said("user", "Why?")],
    "messages": [said("user", "Why?"), said("assistant", "So."), AGAIN],
    "tool calls": [said("user", "Why?"), calling({"shelf": 4}), RESULT],
}


def outcomes(worker, messages, tools, options, kinds):
    """For a chat that is stored, and each way of going on from it."""

    def whole(more, options):
        try:
            return worker.chat([*messages, *more], tools, chat_template_kwargs=options).token_ids
        except kvgraft.InvalidInput:
            return None

    try:
        stored = worker.chat(messages, tools, chat_template_kwargs=options)
    except kvgraft.InvalidInput:
        return
    engine = worker.core.runner.engine
    for kind in kinds:
        more = MORE[kind]
        for asked in [options, {}] if options else [{}]:
            chat = Chat(worker.core.tokenizer, engine, more, None, {"chat_template_kwargs": asked})
            try:
                given = contexts.followed_by(stored, chat, worker.core.tokenizer, engine).token_ids
                if any(omission.whole for omission in chat.left_out(reply=True)):
                    raise kvgraft.InvalidInput("as the server does")
            except kvgraft.InvalidInput:
                yield kind, "refused"
                continue
            # An asker who names no options gets those of the context, or the template's defaults.
            is_right = given == whole(more, asked) or given == whole(more, options)
            yield kind, "equal" if is_right else "wrong"


@pytest.fixture
def workers(published, registry):
    runner = Worker.from_transformers(tiny(max_position_embeddings=8192), registry=registry).core.runner
    return lambda vocabulary, names=None: (
        (name, Worker(runner, published.wrapped(name, vocabulary), registry))
        for name in names or published.templates
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")
@pytest.mark.parametrize(
    ("vocabulary", "chats", "kinds"),
    [
        pytest.param("sentencepiece", CHATS[:1], ["question"], id="a question"),
        pytest.param("sentencepiece", CHATS, MORE, marks=pytest.mark.long, id="anything"),
        pytest.param("byte_level", CHATS, MORE, marks=pytest.mark.long, id="anything, byte-level"),
    ],
)
def test_on_every_template_a_context_that_ends_at_any_message_is_followed_rightly(
    workers, vocabulary, chats, kinds
):
    counts, wrong = Counter(), []
    for name, worker in workers(vocabulary):
        for number, (messages, tools, options) in enumerate(chats):
            for end in range(1, len(messages) + 1):
                for kind, outcome in outcomes(worker, messages[:end], tools, options, kinds):
                    counts[messages[end - 1]["role"], kind, outcome] += 1
                    wrong += [(name, number, end, kind)] * (outcome == "wrong")
    print(sorted(counts.items()))
    assert wrong == []
    for role in ("system", "assistant", "tool"):
        assert counts[role, "question", "equal"] > 2 * counts[role, "question", "refused"], role


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")
def test_a_context_with_no_signed_sequel_is_followed_rightly_or_refused(workers):
    """As version 0.1 stored them."""
    counts, wrong = Counter(), []
    for name, worker in workers("sentencepiece"):
        engine = worker.core.runner.engine
        for number, (messages, tools, options) in enumerate(CHATS):
            for end in range(1, min(len(messages), 5) + 1):
                try:
                    made = worker.chat(messages[:end], tools, chat_template_kwargs=options)
                    stored = Prompt(made.segments, "chat", made.tokenizer)
                    chat = Chat(
                        worker.core.tokenizer, engine, [AGAIN], None, {"chat_template_kwargs": options}
                    )
                    given = contexts.followed_by(stored, chat, worker.core.tokenizer, engine)
                except kvgraft.InvalidInput:
                    counts[messages[end - 1]["role"], "refused"] += 1
                    continue
                counts[messages[end - 1]["role"], "followed"] += 1
                if (
                    given.token_ids
                    != worker.chat([*messages[:end], AGAIN], tools, chat_template_kwargs=options).token_ids
                ):
                    wrong.append((name, number, end))
    print(sorted(counts.items()))
    assert wrong == [] and counts["system", "followed"] > 400


ANSWERED = [SYSTEM, ASKED, said("assistant", "Twelve.")]
SWITCHES = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]
OTHER_OPTIONS = [
    *({name: on} for name in ("preserve_thinking", "clear_thinking") for on in (True, False)),
    {"reasoning_effort": "high"},
    {"reasoning_effort": "low", "enable_thinking": True},
]


def switched(worker, messages, made_with, asked_with, *, is_signed):
    """The outcome of a question for each of `asked_with`, after a chat that was stored with `made_with`."""

    def whole(options):
        try:
            return worker.chat([*messages, AGAIN], chat_template_kwargs=options).token_ids
        except kvgraft.InvalidInput:
            return None

    try:
        stored = worker.chat(messages, chat_template_kwargs=made_with)
    except kvgraft.InvalidInput:
        return
    if not is_signed:
        stored = Prompt(stored.segments, "chat", stored.tokenizer)
    for options in asked_with:
        question = Question(AGAIN["content"], {"chat_template_kwargs": options})
        try:
            given = contexts.followed_by(stored, question, worker.core.tokenizer, worker.core.runner.engine)
        except kvgraft.InvalidInput:
            yield options, "refused"
            continue
        is_right = given.token_ids == whole(options) or given.token_ids == whole(made_with | options)
        yield options, "equal" if is_right else "wrong"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")
@pytest.mark.parametrize("is_signed", [True, False], ids=["signed", "as 0.1 stored it"])
@pytest.mark.parametrize(
    ("names", "options"),
    [
        pytest.param(("glm5_2", "glm4moe", "laguna", "qwen3"), SWITCHES, id="some"),
        pytest.param(None, SWITCHES + OTHER_OPTIONS, marks=pytest.mark.long, id="all"),
    ],
)
def test_a_question_with_other_options_than_its_context_has_the_templates_tokens_or_is_refused(
    workers, names, options, is_signed
):
    counts, wrong = Counter(), []
    chats = [[SYSTEM], ANSWERED, [ASKED, thinking(said("assistant", "Twelve."))]]
    for name, worker in workers("sentencepiece", names):
        # Each set of options once, of those that the template has.
        read = [{k: v for k, v in each.items() if k in worker.core.tokenizer.template} for each in options]
        own = list({repr(each): each for each in read}.values())
        for messages, made_with in product(chats, own[:3]):
            for asked, outcome in switched(worker, messages, made_with, own[1:], is_signed=is_signed):
                counts[asked == made_with, outcome] += 1
                wrong += [(name, len(messages), made_with, asked)] * (outcome == "wrong")
    print(counts, *wrong, sep="\n")
    assert wrong == []
    assert counts[False, "equal"] > counts[False, "refused"] / 2 > 0
    assert counts[True, "equal"] > (10 if is_signed else 1) * counts[True, "refused"]


SHOUTING = TEMPLATE.replace("m.content", "m.content ~ ('!' if loud and m.role == 'user' else '')")


def test_an_option_that_would_change_the_stored_turns_is_refused_by_name(model, make_worker):
    worker = make_worker(model, tiny_tokenizer(SHOUTING))
    worker.deposit(worker.chat(ANSWERED), "doc:turns")
    with pytest.raises(kvgraft.InvalidInput, match="loud=True may change its tokens"):
        worker.ask(AGAIN["content"], "doc:turns", loud=True)
    for messages, made_with in (([SYSTEM], {}), (ANSWERED, {"loud": True})):
        stored = worker.deposit(worker.chat(messages, **made_with), "doc").tokens
        whole = worker.chat([*messages, AGAIN], loud=True)
        assert_exact(worker.ask(AGAIN["content"], "doc", loud=True), model, whole.segments, grafted=stored)


def test_options_that_change_the_stored_turns_only_together_are_refused(model, make_worker):
    worker = make_worker(model, tiny_tokenizer(SHOUTING.replace("loud", "loud and rude")))
    worker.deposit(worker.chat(ANSWERED), "doc")
    with pytest.raises(kvgraft.InvalidInput, match="may change its tokens"):
        worker.ask("Why?", "doc", loud=True, rude=True)


def test_an_attestation_never_holds_an_options_text(model, make_worker):
    worker = make_worker(model, tiny_tokenizer("{{ note }}" + TEMPLATE))
    artifact = worker.deposit(worker.chat([SYSTEM], note="The PIN is secret."), "doc")
    assert "secret" not in repr(artifact.claims(Deposit)[0].claim.chat)
    assert worker.ask("Why?", "doc", note="The PIN is secret.").grafted == artifact.tokens


def test_ask_refuses_an_argument_that_would_have_no_effect(model, make_worker):
    worker = make_worker(model, tiny_tokenizer(SHOUTING))
    worker.deposit(worker.chat([SYSTEM]), "doc")
    worker.deposit(["Some text."], "raw")
    for name in ("lodu", "max_tokens", "date"):
        with pytest.raises(kvgraft.InvalidInput, match=f"{name} is no argument of ask"):
            worker.ask("Why?", "doc", **{name: 1})
    with pytest.raises(kvgraft.InvalidInput, match="raw text"):
        worker.ask("Why?", "raw", loud=True)


def test_a_later_system_message_that_belongs_at_the_start_is_named_as_the_cause(model, make_worker):
    rejecting = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('No.') }}{% endfor %}"
    worker = make_worker(model, tiny_tokenizer(rejecting + TEMPLATE))
    engine = worker.core.runner.engine
    chat = Chat(worker.core.tokenizer, engine, [ASKED, said("assistant", "So."), SYSTEM, AGAIN], None, {})
    with pytest.raises(kvgraft.InvalidInput, match="system and developer messages only at the start"):
        contexts.followed_by(worker.chat([SYSTEM]), chat, worker.core.tokenizer, engine)


def test_the_steps_that_the_refusal_gives_make_an_old_context_usable(worker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Prompt, "all_facts", lambda self: None)
        old = worker.deposit(worker.chat(CALLED, TOOLS), "doc")
    with pytest.raises(kvgraft.InvalidInput, match="tool's result, remove its digest with `kvgraft rm`"):
        worker.ask("Why?", "doc")
    worker.registry.remove(old.digest)
    worker.deposit(worker.chat(CALLED, TOOLS), "doc")
    assert worker.ask("Why?", "doc").grafted > old.tokens - 2 * STEP
