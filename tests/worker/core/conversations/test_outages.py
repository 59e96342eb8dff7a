"""A registry or a bucket that is down, slow or full costs a conversation nothing that memory has."""

import secrets
import time
from itertools import pairwise
from unittest import mock

import pytest

import kvgraft
from kvgraft.catalog.conversations import ConversationCalls
from kvgraft_worker.core.conversations import backlog
from tests.support import outages
from tests.support.conversations import Fleet, growing, length, run_turn
from tests.support.models import assert_exact, ids
from tests.support.servers import wait_until

PROMPTS = list(growing(7))

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with outages.Deployment(tmp_path_factory.mktemp("outages")) as started:
        yield started


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "fault"),
    [("registry", "stopped"), ("registry", "killed"), ("bucket", "stopped"), ("database", "killed")],
)
def test_in_an_outage_a_replica_goes_on_from_memory_and_afterwards_stores_what_is_missing(
    deployment, tmp_path, model, monkeypatch, part, fault
):
    with Fleet(tmp_path, deployment.address, f"chat-{secrets.token_hex(4)}") as fleet:
        worker = fleet.replica(model)
        run_turn(fleet.replica(model), PROMPTS[0])
        run_turn(worker, PROMPTS[1])
        with monkeypatch.context() as patch, deployment.broken(part, fault):
            patch.delenv("KVGRAFT_GRAFT_DEADLINE")
            for before, segments in pairwise(PROMPTS[1:5]):
                assert_exact(worker.prefill(segments, caller="ada"), model, segments, grafted=length(before))

        def is_stored():
            run_turn(worker, PROMPTS[5])
            return max(each.tokens for each in fleet.conversations()) == length(PROMPTS[5])

        wait_until(is_stored)
        assert_exact(
            run_turn(fleet.replica(model), PROMPTS[6]), model, PROMPTS[6], grafted=length(PROMPTS[5])
        )


def test_a_full_namespace_takes_no_turn_and_fails_no_call(fleet, model, caplog):
    worker = fleet.replica(model)
    store = worker.store_conversations()
    run_turn(worker, PROMPTS[0])
    full = fleet.admin.quotas.set(fleet.stored_bytes() + 100).stored_bytes
    assert worker.prefill(PROMPTS[1], caller="ada").grafted == length(PROMPTS[0])
    wait_until(lambda: "quota" in caplog.text, 30)
    assert worker.prefill(PROMPTS[2], caller="ada").grafted == length(PROMPTS[1])
    assert (fleet.stored_bytes(), store.stored) == (full, 1)
    fleet.admin.quotas.set(None)
    run_turn(worker, PROMPTS[3])
    assert run_turn(fleet.replica(model), PROMPTS[4]).grafted == length(PROMPTS[3])


def test_the_queue_drops_its_oldest_prompts_and_holds_no_state(fleet, model, monkeypatch):
    monkeypatch.setattr(backlog, "_MOST_PROMPTS", 3)
    monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", "100KB")
    worker = fleet.replica(model)
    store = worker.store_conversations()
    with store._sending:
        for number in range(8):
            worker.prefill([ids(40, number), ids(5)], caller=f"user {number}")
        assert (store.waiting, store.dropped) == (3, 5)
    store.flush()
    assert [len(fleet.conversations(f"user {number}")) for number in (0, 4, 5, 7)] == [0, 0, 0, 1]


def test_a_turn_that_did_not_fit_in_memory_is_counted_and_no_other_warning_hides_that(
    fleet, model, monkeypatch, caplog
):
    monkeypatch.setenv("KVGRAFT_MEMORY_CACHE_SIZE", "100KB")
    worker = fleet.replica(model)
    run_turn(worker, PROMPTS[0], caller=None)
    run_turn(worker, [ids(400)])
    assert worker.store_conversations().dropped == 1
    assert "names no caller" in caplog.text and "did not stay in memory" in caplog.text


def test_a_slow_registry_is_not_waited_for_when_computing_is_sooner(fleet, model, monkeypatch):
    monkeypatch.delenv("KVGRAFT_GRAFT_DEADLINE")
    worker = fleet.replica(model)
    store = worker.store_conversations()
    honest = ConversationCalls.find
    with (
        mock.patch.object(ConversationCalls, "find", autospec=True) as find,
        store._sending,
    ):
        find.side_effect = lambda *arguments: time.sleep(0.15) or honest(*arguments)
        grafted = [worker.prefill(segments, caller="ada").grafted for segments in PROMPTS[:6]]
        assert find.call_count == 3 and grafted == [0, *map(length, PROMPTS[:5])]
    store.flush()  # Its own lookups show that the registry is quick again.
    run_turn(fleet.replica(model), PROMPTS[6])
    assert worker.prefill([*PROMPTS[6], ids(3)], caller="ada").grafted == length(PROMPTS[6])


def test_a_worker_starts_while_the_registry_is_down_and_stores_once_it_is_back(fleet, model):
    down = mock.patch.object(ConversationCalls, "terms", side_effect=kvgraft.Unreachable("it is down"))
    with down:
        worker = fleet.replica(model)
        assert worker.prefill(PROMPTS[0], caller="ada").grafted == 0
    worker.store_conversations().flush()
    assert run_turn(worker, PROMPTS[1]).grafted == length(PROMPTS[0])
    assert run_turn(fleet.replica(model), PROMPTS[2]).grafted == length(PROMPTS[1])
