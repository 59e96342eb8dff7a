"""The commands for stored conversations, and for carrying learned prefixes over."""

import pytest

from kvgraft_worker import Worker
from tests.support.artifacts import want
from tests.support.conversations import growing, run_turn
from tests.support.models import STEP, ids


@pytest.fixture
def worker(registry, model_folder):
    return Worker.from_pretrained(model_folder, registry=registry, step=STEP)


def test_an_admin_turns_them_on_lists_replays_and_erases_them(cli, worker, model_folder):
    turned_on = cli("namespace", "conversations", "default", "--keep", "2h", "--json").json
    assert turned_on == {"namespace": "default", "enabled": True, "keep_seconds": 7200, "one_user": False}
    assert "2:00:00" in cli("namespace", "conversations", "default", "--one-user").out
    assert "as one user's" in cli("namespace", "show", "default").out
    for segments in growing(2):
        for caller in ("ada", "bö =1"):
            worker.store_conversations()
            run_turn(worker, segments, caller)

    assert cli("ls", "--all", "--json").json == [] and "turns" not in cli("log").out
    assert [row["turns"] for row in cli("ls", "--conversations", "--json").json] == [2, 2]
    [digest] = [line.split()[0] for line in cli("ls", "--caller", "bö =1").out.splitlines()[1:]]
    assert cli("replay", digest, "-m", model_folder, "--step", STEP, "--json").json["matches"]

    assert cli("erase", "--caller", "ada", "--dry-run", "--json").json == {
        "conversations": 1,
        "dry_run": True,
    }
    assert cli("erase", "--caller", "ada").code == 2 and len(cli("ls", "--conversations", "--json").json) == 2
    assert "Erased 1 conversation" in cli("erase", "--caller", "ada", "--all-namespaces", "--yes").out
    assert "No conversations" in cli("ls", "--caller", "ada").err
    assert "none is stored" in cli("namespace", "conversations", "default", "--off").out
    assert cli("ls", "--conversations", "--json").json == [] and cli("audit").code == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["namespace", "conversations", "default", "--keep", "0s"], "above zero"),
        (["namespace", "conversations", "default", "--keep", "9999d"], "at most 3650d"),
        (["namespace", "conversations", "default", "--keep", "soon"], "--keep"),
        (["erase", "--yes"], "--caller"),
        (["erase", "handbook", "--caller", "ada", "--yes"], "--caller"),
        (["erase", "--caller", "", "--yes"], "not empty"),
        (["ls", "handbook", "--conversations"], "--caller"),
        (["rebuild", "-m", "any"], "--learned"),
        (["rebuild", "docs:*", "--learned", "-m", "any"], "--learned"),
    ],
)
def test_bad_arguments_are_refused_by_name(cli, arguments, words):
    cli(*arguments).refused(2, words)


def test_rebuild_carries_learned_prefixes_over_and_they_stay_learned(cli, registry, worker, model_folder):
    registry.namespaces.set_learning(True)
    prefix = ids(4 * STEP)
    want(registry, [prefix], worker.fingerprint)
    worker.deposit_wanted()
    worker.deposit([ids(40, 1)])  # Untagged, but nobody learned it.
    rebuild = ["rebuild", "--learned", "-m", model_folder, "--step", 2 * STEP, "--json"]
    assert cli(*rebuild).json["counts"] == {"deposited": 1}
    assert cli(*rebuild).json["counts"] == {"unchanged": 1}
    upgraded = Worker.from_pretrained(model_folder, registry=registry, step=2 * STEP)
    assert upgraded.prefill([[*prefix, 5]]).grafted == len(prefix)
    assert [row.learned for row in registry.artifacts()] == [True, False, True]
    registry.keys.distrust("me")
    assert cli(*rebuild).json["counts"] == {"skipped": 1}
