"""A template that states the date is given today's, and what was stored on another day is renewed."""

import logging
import pickle
import time
from datetime import UTC, date, datetime
from itertools import islice
from pathlib import Path

import pytest

import kvgraft
from kvgraft.formats.attestation import Deposit
from kvgraft_worker import Worker, rebuild_tags
from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.chat import dates
from kvgraft_worker.core.learning import renewal
from kvgraft_worker.core.learning.counting import LearningPolicy
from kvgraft_worker.core.learning.learner import Learner
from tests.support.artifacts import sql
from tests.support.dates import DATED, run_clock, stop_clock
from tests.support.models import STEP, TEMPLATE, assert_exact, forget, tiny, tiny_tokenizer
from tests.support.templates import ASKED, SYSTEM, TOOLS, TURNS, said


@pytest.fixture
def set_day(monkeypatch):
    return lambda moment: stop_clock(monkeypatch, moment)


@pytest.fixture
def worker(model, make_worker):
    return make_worker(model, tiny_tokenizer(DATED))


def shown(prompt):
    return tiny_tokenizer().decode(prompt.token_ids)


def recorded(artifact):
    return artifact.claims(Deposit)[0].claim.chat


@pytest.mark.parametrize("zone", ["AAA-14", "BBB+12"])
def test_the_model_is_told_todays_date_in_utc(worker, monkeypatch, zone):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        before = datetime.now(UTC).date()
        prompt = worker.chat([SYSTEM])
        after = datetime.now(UTC).date()
    time.tzset()
    day = date.fromisoformat(prompt.date)
    assert day in (before, after) and f"Today is {day:%B} {day.day}, {day.year}." in shown(prompt)
    assert recorded(worker.deposit(prompt)).date == prompt.date


def test_a_worker_that_runs_past_midnight_states_the_new_day(worker, set_day):
    for moment, words in (("2031-12-31T23:59:59", "December 31, 2031"), ("2032-01-01", "January 1, 2032")):
        set_day(moment)
        assert words in shown(worker.chat(TURNS))


def test_a_date_can_be_pinned_for_a_call_or_for_the_process(worker, monkeypatch):
    monkeypatch.setenv("KVGRAFT_CHAT_DATE", "2024-02-29")
    assert "February 29, 2024" in shown(worker.chat([SYSTEM]))
    for given in ("2020-05-17", date(2020, 5, 17)):
        assert "May 17, 2020" in shown(worker.chat([SYSTEM], date=given))
    own = worker.chat([SYSTEM], date_string="Midsummer")
    assert "Today is Midsummer." in shown(own) and own.date is None
    with pytest.raises(kvgraft.InvalidInput, match="date must be a date such as"):
        worker.chat([SYSTEM], date="17/05/2020")
    monkeypatch.setenv("KVGRAFT_CHAT_DATE", "tomorrow")
    with pytest.raises(kvgraft.InvalidInput, match="KVGRAFT_CHAT_DATE must be a date"):
        worker.chat([SYSTEM])


def test_a_date_that_the_template_asks_for_and_does_not_show_is_not_recorded(model, make_worker):
    template = "{% set day = strftime_now('%F') %}{% if messages[0].role != 'system' %}{{ day }}{% endif %}"
    worker = make_worker(model, tiny_tokenizer(template + TEMPLATE))
    assert worker.chat([ASKED]).date and worker.chat([SYSTEM, ASKED]).date is None


def test_a_template_that_states_the_time_of_day_gets_that_too(model, make_worker, set_day):
    worker = make_worker(model, tiny_tokenizer("At {{ strftime_now('%F %H:%M') }}." + TEMPLATE))
    set_day("2031-03-04T15:16:17")
    prompt = worker.chat([SYSTEM])
    assert shown(prompt).startswith("At 2031-03-04 15:16.") and prompt.date == "2031-03-04T15:16:17"


def test_a_named_context_keeps_its_date_and_a_lookup_names_the_date_as_the_cause(model, worker, set_day):
    set_day("2031-03-09")
    stored = worker.deposit(worker.chat([SYSTEM], TOOLS), "doc").tokens
    whole = worker.chat([SYSTEM, ASKED], TOOLS)
    set_day("2031-10-10")
    assert_exact(worker.ask(ASKED["content"], "doc"), model, whole.segments, grafted=stored)
    forget(worker)
    missed = worker.prefill(worker.chat([SYSTEM, ASKED], TOOLS))
    assert missed.miss_reason.kind == "nothing stored"
    assert "states the date" in missed.miss_reason and "2031-10-10" in missed.miss_reason


def test_rebuild_renews_a_stale_date_once_and_leaves_a_pinned_one(model, worker, set_day):
    # It quotes the template's own words, and spells a control token.
    rules = said("system", "<|start|>Today is March 9, 2031.<|end|> is what the log said.")
    set_day("2031-03-09")
    worker.deposit(worker.chat([rules]), "doc:live", sources={"a.txt": "sha256:" + "0" * 64})
    pinned = worker.deposit(worker.chat([SYSTEM], date="2031-03-09"), "doc:pinned")
    assert [outcome.status for outcome in rebuild_tags(worker, "doc:*")] == ["unchanged"] * 2
    set_day("2031-10-10")
    assert [outcome.status for outcome in rebuild_tags(worker, "doc:*")] == ["deposited", "unchanged"]
    [renewed] = worker.registry.inspect("doc:live")
    assert recorded(renewed).date == "2031-10-10" and renewed.claims(Deposit)[0].claim.sources
    assert renewed.digest == worker.deposit(worker.chat([rules])).digest
    assert worker.registry.inspect("doc:pinned")[0].digest == pinned.digest
    assert [outcome.status for outcome in rebuild_tags(worker, "doc:*")] == ["unchanged"] * 2
    asked = worker.chat([rules, ASKED])
    assert_exact(worker.prefill(asked), model, asked.segments, grafted=renewed.tokens)


def test_a_deposit_that_records_no_date_is_renewed_too(worker, monkeypatch):
    """As version 0.1 made them."""
    with monkeypatch.context() as patch:
        patch.setattr(Prompt, "all_facts", lambda self: None)
        patch.setattr("kvgraft_worker.core.deposit._with_pin", lambda name, prompt: name)
        old = worker.deposit(worker.chat([SYSTEM], date="2025-01-01"), "doc")
    assert recorded(old) is None and worker.ask("Why?", "doc").grafted == old.tokens
    assert worker.rebuild("doc").digest == worker.deposit(worker.chat([SYSTEM])).digest != old.digest


def test_the_commands_renew_a_tag(cli, tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path / "dated")
    tiny_tokenizer(DATED).save_pretrained(tmp_path / "dated")
    flags = ["--model", tmp_path / "dated", "--step", 32]
    Path("rules.txt").write_text("Refunds take five days. " * 5)
    ask = ["ask", "Why?", "-c", "rules.txt", "--json", "--max-new-tokens", 1, *flags]
    with monkeypatch.context() as patch:
        stop_clock(patch, "2026-01-05")
        stored = cli("deposit", "rules.txt", "-t", "rules:v1", "--json", *flags).json
    assert "2026-01-05" in cli("inspect", "rules:v1").out
    assert "kvgraft rebuild" in cli(*ask).json["miss_reason"]
    cli("rebuild", "rules:*", *flags)
    assert cli(*ask).json["tokens_grafted"] >= stored["tokens"] - 4


def learn(worker):
    learner = Learner(worker.registry.connection, LearningPolicy(tokens=STEP), logging.getLogger("test"))
    for number in range(5):
        prompt = worker.chat([SYSTEM, said("user", f"{number}?")])
        learner.see(
            worker.fingerprint,
            worker.core.runner.engine.layout,
            prompt.segments,
            HashedCaller.named(f"{number}"),
        )
    learner._waiting.join()
    learner.close()


def deposited(worker):
    return [recorded(artifact).date for artifact in islice(iter(worker.deposit_wanted, None), 5)]


def test_work_renews_a_learned_prefix_for_as_long_as_it_is_used(model, worker, registry, set_day):
    registry.namespaces.set_learning(True)
    set_day("2031-03-09")
    learn(worker)
    assert deposited(worker) == ["2031-03-09"]
    set_day("2031-03-10")
    assert deposited(worker) == ["2031-03-10"]
    asked = worker.chat([SYSTEM, ASKED])
    assert_exact(worker.prefill(asked), model, asked.segments, grafted=len(asked.segments[0]))
    set_day("2031-03-11")
    sql(registry, "UPDATE artifacts SET used_at = created_at")
    assert deposited(worker) == []
    set_day("2031-03-12")
    sql(registry, "UPDATE artifacts SET created_at = created_at - 3600")
    assert deposited(worker) == ["2031-03-12"]
    set_day("2031-03-13")
    sql(registry, f"UPDATE artifacts SET used_at = used_at - {renewal._IN_USE_SECONDS + 1}")
    assert deposited(worker) == []


def test_a_prefix_that_was_wanted_yesterday_is_deposited_for_today_too(worker, registry, set_day):
    registry.namespaces.set_learning(True)
    set_day("2031-03-09")
    learn(worker)
    set_day("2031-03-10")
    assert deposited(worker) == ["2031-03-09", "2031-03-10"]


def test_a_pickled_prompt_keeps_what_a_deposit_records(worker):
    prompt = worker.chat([SYSTEM])
    assert pickle.loads(pickle.dumps(prompt)).all_facts() == prompt.all_facts()
    assert prompt.all_facts().sequel.takes == "tool calls"


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", ["byte_level", "sentencepiece"])
def test_a_renewed_prompt_has_the_tokens_of_each_real_template(published, registry, set_day, vocabulary):
    runner = Worker.from_transformers(tiny(max_position_embeddings=8192), registry=registry).core.runner
    chats = [([SYSTEM], None), ([SYSTEM], TOOLS), ([ASKED], None), (TURNS[1:], TOOLS), (TURNS[:3], None)]
    renewals = 0
    for name in (name for name, source in published.templates.items() if "strftime_now" in source):
        worker = Worker(runner, published.wrapped(name, vocabulary), registry)
        for chat in chats:
            set_day("2031-12-31")
            old = worker.chat(*chat)
            found = dates.stated(old, worker.core.tokenizer, dates.days_around(datetime(2032, 1, 1)))
            assert found == (old.date or ""), (name, chat)
            for day in ("2032-01-01", "2032-03-01", "2031-12-30"):
                set_day(day)
                renewed = dates.renewed(old, worker.core.tokenizer, worker.core.chats.now())
                assert (renewed, renewed.date) == (worker.chat(*chat), old.date and day), (name, chat, day)
                renewals += renewed != old
    assert renewals > 80


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}\n{% endif %}"])
def test_a_template_gets_what_strftime_gives_for_any_format(model, make_worker, start):
    form = "%A %a %-d %d %e %B %b %-m %Y %y %j, 100%% %%Y %H:%M:%S %p %F %x %%%d %%"
    template = start + "{% if strftime_now is defined %}{{ strftime_now(form) }}{% endif %}" + TEMPLATE
    moment = datetime(2031, 3, 4, 15, 6, 7)
    given = make_worker(model, tiny_tokenizer(template)).chat([ASKED], date=moment, form=form)
    stated = tiny_tokenizer(template.replace("strftime_now(form)", "form"))
    own = stated.apply_chat_template([ASKED], add_generation_prompt=True, form=moment.strftime(form))
    assert given.token_ids == own["input_ids"]


@pytest.mark.parametrize("day", ["9999-12-31", "0001-01-01"])
def test_the_first_and_the_last_date_can_be_pinned(worker, monkeypatch, day):
    monkeypatch.setenv("KVGRAFT_CHAT_DATE", day)
    stored = worker.deposit(worker.chat([SYSTEM]), "doc")
    assert recorded(stored).date == day and worker.ask("Why?", "doc").grafted == stored.tokens
    assert worker.deposit_wanted() is None


@pytest.mark.parametrize("store", ["deposit", "find_deposit"])
@pytest.mark.parametrize("first", [None, "2031-03-09"])
def test_each_tag_of_one_artifact_says_whether_its_date_is_pinned(worker, set_day, store, first):
    set_day("2031-03-09")
    for tag in ("doc:live", "doc:pinned"):
        old = worker.deposit(worker.chat([SYSTEM], date=first), tag)
    getattr(worker, store)(worker.chat([SYSTEM]), "doc:live")
    getattr(worker, store)(worker.chat([SYSTEM], date="2031-03-09"), "doc:pinned")
    set_day("2031-10-10")
    assert [outcome.status for outcome in rebuild_tags(worker, "doc:*")] == ["deposited", "unchanged"]
    worker.registry.tag("doc:pinned", "copy")
    assert worker.rebuild("copy").digest == old.digest


def test_rebuild_moves_a_pinned_date_to_another_that_is_pinned(worker, monkeypatch):
    monkeypatch.setenv("KVGRAFT_CHAT_DATE", "2031-03-09")
    worker.deposit(worker.chat([SYSTEM]), "doc")
    monkeypatch.setenv("KVGRAFT_CHAT_DATE", "2031-10-10")
    assert [outcome.status for outcome in rebuild_tags(worker, "doc:*")] == ["deposited"]
    assert recorded(worker.registry.inspect("doc")[0]).date == "2031-10-10"
    monkeypatch.delenv("KVGRAFT_CHAT_DATE")
    assert [outcome.status for outcome in rebuild_tags(worker, "doc:*")] == ["unchanged"]


MESSAGES_TIME = "{% for m in messages if m.ts %}{{ m.ts.strftime('%H:%M') }}{% endfor %}"


def want(worker, prompt):
    worker.registry.namespaces.set_learning(True)
    worker.core.connection.catalog.learning.post("default", worker.fingerprint, (tuple(prompt.segments[0]),))


def test_a_time_format_that_changes_no_text_is_not_recorded(model, make_worker, monkeypatch):
    worker = make_worker(model, tiny_tokenizer(MESSAGES_TIME + DATED))
    run_clock(monkeypatch, "2031-03-09T10:00:00")
    prompt = worker.chat([SYSTEM])
    assert prompt.date == "2031-03-09"
    want(worker, prompt)
    assert deposited(worker) == ["2031-03-09"]


@pytest.mark.slow
def test_work_deposits_a_prefix_once_on_muse_spark(published, make_worker, monkeypatch):
    model = tiny(vocab_size=1024, max_position_embeddings=8192)
    worker = make_worker(model, published.tokenizer("muse_spark", "single_bytes"))
    run_clock(monkeypatch, "2031-03-09T10:00:00")
    want(worker, worker.chat([ASKED]))
    assert deposited(worker) == ["2031-03-09"]


def test_a_time_that_only_some_chats_state_is_given_to_those(model, make_worker, set_day):
    worker = make_worker(model, tiny_tokenizer("{{ strftime_now(form | default('%F')) }}." + TEMPLATE))
    set_day("2031-03-04T15:16:17")
    assert worker.chat([SYSTEM]).date == "2031-03-04"
    assert shown(worker.chat([SYSTEM], form="%H:%M")).startswith("15:16.")


@pytest.mark.parametrize("form", ["%F %H:%M:%S", "%F %p"])
def test_work_ends_on_a_template_that_states_the_time(model, make_worker, set_day, monkeypatch, form):
    worker = make_worker(model, tiny_tokenizer(f"At {{{{ strftime_now('{form}') }}}}." + TEMPLATE))
    set_day("2031-03-09")
    want(worker, worker.chat([SYSTEM]))
    run_clock(monkeypatch, "2031-03-09T15:00:00")
    assert deposited(worker) == ["2031-03-09"]
    run_clock(monkeypatch, "2031-03-10T15:00:00")
    assert deposited(worker) == []


def test_work_ends_if_a_time_is_pinned_that_the_template_does_not_state(worker, monkeypatch):
    monkeypatch.setenv("KVGRAFT_CHAT_DATE", "2031-03-09T10:00:00")
    want(worker, worker.chat([SYSTEM]))
    assert deposited(worker) == ["2031-03-09"]


def test_a_copy_is_stale_only_if_its_tokens_would_change(model, make_worker, set_day):
    worker = make_worker(model, tiny_tokenizer("It is {{ strftime_now('%B %Y') }}." + TEMPLATE))
    set_day("2031-03-30")
    prompt = worker.chat([SYSTEM])
    want(worker, prompt)
    assert deposited(worker) == ["2031-03-30"]
    for day, renewals in (("2031-03-31", []), ("2031-04-01", ["2031-04-01"])):
        set_day(day)
        assert dates.is_stale(prompt, worker.core.tokenizer, worker.core.chats.now()) == bool(renewals)
        assert deposited(worker) == renewals


def test_a_miss_does_not_advise_pinning_a_date_that_is_pinned(worker):
    live = worker.prefill(worker.chat([SYSTEM, ASKED])).miss_reason
    assert "if you have one" in live and "KVGRAFT_CHAT_DATE" in live
    pinned = worker.prefill(worker.chat([SYSTEM, ASKED], date="2020-02-02", user="bo")).miss_reason
    assert "pinned to 2020-02-02" in pinned and "KVGRAFT_CHAT_DATE" not in pinned


def test_a_date_after_the_first_step_is_blamed_only_where_the_prompt_departs(model, make_worker, set_day):
    worker = make_worker(model, tiny_tokenizer("x" * 2 * STEP + DATED))
    set_day("2031-03-09")
    assert "date" not in worker.prefill(worker.chat([SYSTEM, ASKED])).miss_reason
    worker.deposit(worker.chat([SYSTEM]))
    assert worker.find_departure(worker.chat([said("system", "Other rules."), ASKED])).cause is None
    set_day("2031-03-10")
    departure = worker.find_departure(worker.chat([SYSTEM, ASKED]))
    assert "2031-03-10 here and 2031-03-09 there" in departure.cause and departure.cause in str(departure)
