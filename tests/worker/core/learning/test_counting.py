"""Which prefixes a server asks for."""

import random

import pytest

import kvgraft
from kvgraft.formats import schedule
from kvgraft_worker.base.caller import NOBODY
from kvgraft_worker.core.learning import counting
from kvgraft_worker.core.learning.counting import LearningPolicy, PrefixCounter
from tests.support.artifacts import machine
from tests.support.models import ids

STEP = 32


def wanted(counter, tokens, now=0):
    """As if all of the prompt were instructions."""
    steps = schedule.plan(machine().digest, [tokens], STEP)
    return counter.count(steps, STEP, now, NOBODY, lambda: len(tokens)) * STEP


@pytest.fixture
def counter():
    return PrefixCounter(LearningPolicy(tokens=64))


def test_a_prefix_ends_at_the_last_step_before_three_requests_part(counter):
    asked = [wanted(counter, ids(150) + ids(40, seed)) for seed in (1, 2, 3)]
    assert asked == [0, 0, 128]
    assert [wanted(counter, ids(60, 9) + ids(40, seed)) for seed in range(9)] == [0] * 9


def test_the_same_request_again_is_one_request(counter):
    assert not any(wanted(counter, ids(300)) for _ in range(10))
    assert not any(wanted(counter, ids(length)) for length in range(299, 200, -7))


@pytest.mark.parametrize("before_and_after", [(0, 0), (0, 4), (60, 0), (60, 4)])
def test_one_users_chat_is_not_wanted_however_its_template_rewrites_earlier_turns(before_and_after):
    """Mistral's puts the system prompt before the last question, and reasoning models add to the header."""
    before, after = (ids(count, 99) for count in before_and_after)
    for seed in range(20):
        chance, counter, chat = random.Random(seed), PrefixCounter(LearningPolicy(tokens=8)), ids(100, seed)
        for turn in range(12):
            question = ids(chance.randint(3, 9), 100 + turn)
            assert not wanted(counter, chat + before + question + after)
            chat += question + ids(chance.randint(3, 30), 200 + turn)


def test_whatever_is_wanted_was_shared_by_three_different_prompts():
    found = 0
    for seed in range(20):
        chance, counter, seen = (
            random.Random(seed),
            PrefixCounter(LearningPolicy(tokens=STEP)),
            [ids(90, seed)],
        )
        for number in range(60):
            earlier = chance.choice(seen)
            seen.append(earlier[: chance.randint(1, len(earlier))] + ids(chance.randint(0, 70), 100 + number))
            if end := wanted(counter, seen[-1]):
                found += 1
                assert (
                    len({tuple(p[end : end + STEP]) for p in seen if p[:end] == seen[-1][:end]} - {()}) >= 3
                )
    assert found > 20


def test_a_prefix_that_was_asked_for_rests_and_no_shorter_one_stands_in(counter):
    for seed in (1, 2, 3):
        wanted(counter, ids(70) + ids(9, seed))
        wanted(counter, ids(150) + ids(9, seed))
    counter.keep_quiet(schedule.plan(machine().digest, [ids(128)], STEP)[-1], NOBODY, 10)
    assert [wanted(counter, ids(150) + ids(9, 4), now) for now in (9, 10)] == [0, 128]


def test_memory_is_bounded_and_what_recurs_outlasts_what_does_not(counter, monkeypatch):
    monkeypatch.setattr(counting, "_MOST_STEPS", 30)
    for seed in range(1, 4):
        asked = wanted(counter, ids(100) + ids(9, seed))
        for other in range(3):
            wanted(counter, ids(300, 10 * seed + other))
    assert asked == 96 and len(counter._forks) == 30


@pytest.mark.parametrize("given", [{"requests": 2}, {"tokens": 0}, {"tokens": "512"}, {"requests": True}])
def test_a_policy_that_could_post_one_users_text_or_nothing_is_refused(given):
    with pytest.raises(kvgraft.InvalidInput, match="whole number"):
        LearningPolicy(**given)
