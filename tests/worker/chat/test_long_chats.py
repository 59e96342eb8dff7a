"""A long chat costs work in proportion to its length, and is cut as if each of its starts were rendered."""

import math
import random
from contextlib import suppress

import pytest

import kvgraft
from kvgraft_worker import Worker
from kvgraft_worker.chat import starts
from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
from tests.support.models import TEMPLATE, tiny, tiny_tokenizer
from tests.support.templates import ASKED, RESULT, SYSTEM, THOUGHT, calling, said

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


def plain_chat(length):
    return [said(["user", "assistant"][number % 2], f"Text {number}.") for number in range(length)]


def agents_chat(length):
    return [ASKED, *(m for number in range(length // 2) for m in (calling({"shelf": number}), RESULT))]


def varied_chat(length, seed):
    chance = random.Random(seed)
    messages = [SYSTEM]
    while len(messages) < length:
        messages.append(said("user", chance.choice(["Why?", "\nAnd so?", f"{len(messages)}?"])))
        for number in range(chance.choice([0, 0, 0, 1, 7])):
            messages += [calling({"shelf": number}) | {"reasoning_content": "Count."}, RESULT]
        messages.append(said("assistant", chance.choice(["Twelve.", THOUGHT, f" {len(messages)}"])))
    return [*messages, ASKED]


@pytest.fixture
def worker_for(registry):
    """Makes workers that have seen no chat. They share one model."""
    runner = Worker.from_transformers(tiny(max_position_embeddings=100_000), registry=registry).core.runner
    return lambda tokenizer: Worker(runner, TransformersTokenizer(tokenizer), registry)


@pytest.fixture
def counted(worker_for, monkeypatch):
    """A worker, and a list that gains the number of messages in each rendering."""
    tokenizer = tiny_tokenizer()
    worker = worker_for(tokenizer)
    honest, sizes = tokenizer.apply_chat_template, []

    def render(messages, **options):
        sizes.append(len(messages))
        return honest(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", render)
    return worker, sizes


@pytest.mark.parametrize("chat", [plain_chat, agents_chat])
def test_each_message_is_rendered_a_bounded_number_of_times(counted, chat):
    worker, sizes = counted
    for length in (101, 1001):
        sizes.clear()
        prompt = worker.chat(chat(length), user=str(length))
        assert len(prompt.segments) > length // 2
        assert sum(sizes) < 20 * length


def test_a_chat_is_not_rendered_again_for_the_same_caller(counted):
    worker, sizes = counted
    first = worker.chat(plain_chat(201), user="ada")
    cold = sum(sizes)

    def rendered(messages, user):
        sizes.clear()
        worker.chat(messages, user=user)
        return sum(sizes)

    assert rendered(plain_chat(201), "ada") < 20
    assert rendered(plain_chat(203), "ada") < 5 * 203
    assert rendered(plain_chat(201), "bo") == cold
    expected = [list(segment) for segment in first]
    first.segments[0].clear()
    assert worker.chat(plain_chat(201), user="ada").segments == expected


def test_what_is_remembered_never_stands_in_for_another_chat(worker_for):
    tokenizer = tiny_tokenizer("{{ note }}" + TEMPLATE)
    worker = worker_for(tokenizer)

    def opening(**options):
        return tokenizer.decode(worker.chat([ASKED], chat_template_kwargs=options).token_ids).partition("<")[
            0
        ]

    assert [opening(note=note) for note in (1, True, 1.0, "1 ")] == ["1", "True", "1.0", "1 "]
    tokenizer.chat_template = "Another" + TEMPLATE
    assert opening(note=1) == "Another"


def test_an_erasure_makes_a_worker_forget_its_chats(counted, registry):
    worker, sizes = counted
    worker.deposit(worker.chat([SYSTEM]), "rules")
    worker.chat(plain_chat(41))
    registry.erase("rules")
    sizes.clear()
    worker.chat(plain_chat(41))
    assert sum(sizes) > 10 * 41


def test_progress_can_cancel_a_chat(counted):
    worker, sizes = counted

    def cancel(done, total):
        assert total == 1001
        if done > 100:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        worker.chat(plain_chat(1001), progress=cancel)
    assert sum(sizes) < 4 * 1001


def assert_cut_as_in_full(worker_for, tokenizer, messages, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(starts, "_TURNS_IN_FULL", math.inf)
        expected = worker_for(tokenizer).chat(messages)
    worker = worker_for(tokenizer)
    assert worker.chat(messages) == expected
    worker.chat(messages[: len(messages) // 2], user="ada")
    assert worker.chat(messages, user="ada") == expected


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        TEMPLATE.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"),
        TEMPLATE.replace("{{ m.content }}", "{{ m.content[-20:] if loop.revindex > 30 else m.content }}"),
        TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ '!' if loop.index == 55 }}"),
        "{{ messages | length > 60 }}" + TEMPLATE,
        "{{ raise_exception('no') if messages[-1].role == 'tool' }}" + TEMPLATE,
    ],
    ids=[
        "plain",
        "numbers turns",
        "shortens old turns",
        "marks one turn",
        "changes its head",
        "rejects a start",
    ],
)
def test_a_template_that_looks_far_back_gets_the_same_cuts(worker_for, monkeypatch, template):
    assert_cut_as_in_full(worker_for, tiny_tokenizer(template), varied_chat(90, 0), monkeypatch)


def switched_by(test):
    """A template whose replies open with a thought until a message passes `test`, and again after /think."""
    switches = (
        "{% set ns = namespace(thinks=true) %}{% for m in messages %}"
        f"{{% if {test} %}}{{% set ns.thinks = false %}}"
        "{% elif '/think' in m.content %}{% set ns.thinks = true %}{% endif %}{% endfor %}"
    )
    return switches + TEMPLATE + "{{ '<think>' if ns.thinks }}"


@pytest.mark.parametrize(
    ("test", "switch"),
    [
        ("'/no_think' in m.content", said("user", "Go on. /no_think")),
        ("'quick' in m.content | lower", said("user", "Be QUICK now.")),
        ("m.content.startswith('hush')", said("user", "hush now")),
        ("m.content == 'off'", said("user", "off")),
        ("m.hurry", said("user", "Go on.", hurry=True)),
        ("not m.content", said("user", "")),
    ],
)
def test_a_switch_in_an_early_message_decides_the_later_cuts(worker_for, monkeypatch, test, switch):
    messages = plain_chat(121)
    messages[10] = messages[44] = switch
    messages[20] = messages[90] = said("user", "Go on. /think")
    assert_cut_as_in_full(worker_for, tiny_tokenizer(switched_by(test)), messages, monkeypatch)


@pytest.mark.parametrize("opening", [[], [SYSTEM], [ASKED]], ids=["plain", "system", "two questions"])
def test_a_reply_that_opens_otherwise_in_a_long_chat_gets_the_same_cuts(worker_for, monkeypatch, opening):
    tokenizer = tiny_tokenizer(TEMPLATE + "{{ '<think>' if messages | length > 50 }}")
    assert_cut_as_in_full(worker_for, tokenizer, [*opening, *plain_chat(121)], monkeypatch)


def test_results_that_are_sent_as_a_users_messages_get_the_same_cuts(worker_for, published, monkeypatch):
    """Qwen3 keeps the reasoning since the last real question, however far back that is."""
    call = [calling({"shelf": 1}), RESULT]
    thought = [calling({"shelf": 2}) | {"reasoning_content": "Count."}, RESULT]
    result = [said("assistant", "Twelve."), said("user", "<tool_response>12</tool_response>")]
    messages = [SYSTEM, *plain_chat(39), *call * 3, *thought, *call * 5, *result, *call, *plain_chat(3)[1:]]
    assert_cut_as_in_full(worker_for, tiny_tokenizer(published.templates["qwen3"]), messages, monkeypatch)


def test_the_options_of_a_template_are_bounded(worker_for):
    options = {f"option_{number}": 1 for number in range(4000)}
    with pytest.raises(kvgraft.InvalidInput, match="at most 64 options"):
        worker_for(tiny_tokenizer()).chat([ASKED], chat_template_kwargs=options)


@pytest.mark.long
def test_every_published_template_gets_the_same_cuts(worker_for, published, monkeypatch):
    compared = 0
    for name in published.templates:
        for messages in (plain_chat(61), varied_chat(70, name)):
            with suppress(kvgraft.InvalidInput):
                tokenizer = published.tokenizer(name, "sentencepiece")
                assert_cut_as_in_full(worker_for, tokenizer, messages, monkeypatch)
                compared += 1
    assert compared > 180
