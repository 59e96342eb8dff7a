import json
from pathlib import Path

import pytest

from benchmarks import workload
from benchmarks.families import tuning

pytestmark = pytest.mark.usefixtures("bubblewrap")

SQUARES = tuning.FAMILIES[0]


def write(path, *records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_commands_from_add_to_rm(cli, model_folder, embedder):
    model = ["--model", model_folder, "-l", "team/maths"]
    cli("library", "ask", "Why?", *model).refused(3, "no library maths")
    entries = write("entries.jsonl", SQUARES.entry(), SQUARES.entry() | {"question": "Other?", "answer": 1})
    added = cli("library", "add", entries, *model, "--embedder", embedder)
    assert (added.code, added.out) == (1, "Entries: 1 added, 1 rejected\n")
    assert "line 2: rejected: the program gives 2870, and the answer is 1" in added.err
    Path("notes.txt").write_text("The gate code is 4417.")
    assert cli("library", "index", "notes.txt", *model, "--json").json["pages_computed"] == 1
    found = cli("library", "ask", "The gate code?", *model, "--max-new-tokens", 3, "--json").json
    assert (found["mode"], found["entry"]) == ("page", "notes.txt:1-1") and found["tokens_grafted"]
    assert cli("library", "deposit", *model, "--step", 32, "--json").json["counts"] == {"added": 1}
    assert cli("library", "recheck", "-l", "team/maths", "--json").json["counts"] == {"passed": 1}
    unsolved = cli(
        "library", "solve", write("open.jsonl", {"problem": "Hard?", "answer": 7}), *model, "--budget", 8
    )
    assert unsolved.code == 1 and "1 unsolved" in unsolved.out

    scores = cli("library", "eval", entries, *model, "--max-new-tokens", 3, "--samples", 2, "--json").json
    checked = cli("library", "check", "receipts.json", "--json").json
    assert checked["trusted"] and checked["graft"] == scores["graft"] and checked["identical"] == 2
    assert "same logits and output for 2 of 2" in cli("library", "check", "receipts.json").out

    [entry] = cli("library", "ls", "-l", "team/maths", "--json").json["entries"]
    cli("library", "rm", "typo", "-l", "team/maths").refused(3, "typo")
    assert cli("library", "rm", entry["id"], "notes.txt", "-l", "team/maths").code == 0
    assert cli("library", "ls", "-l", "team/maths").out == "The library is empty.\n"


def test_add_refuses_without_a_sandbox_unless_told(cli, model_folder, embedder):
    command = [
        "library",
        "add",
        write("e.jsonl", SQUARES.entry()),
        "-m",
        model_folder,
        "--embedder",
        embedder,
    ]
    cli(*command, PATH="").refused(1, "bubblewrap", "--no-sandbox")
    cli(*command, "--verifier", "no_such:Thing").refused(2, "no_such:Thing")
    assert cli(*command, "--no-sandbox", PATH="").code == 0


@pytest.mark.slow
def test_the_real_model_reads_out_transfers_and_abstains():
    from kvgraft_worker import Library, Worker

    library = Library(Worker.from_pretrained(workload.MODEL))
    library.add([family.entry() for family in tuning.FAMILIES[:3]])
    asked = [
        SQUARES.ask(SQUARES.reworded[0], 0),
        SQUARES.ask(SQUARES.question, 1),
        SQUARES.ask(SQUARES.look_alikes[0], 0),
    ]
    found = [library.ask(question, max_new_tokens=0) for question in asked]
    assert [(f.mode, f.answer) for f in found] == [
        ("recurrence", "2870"),
        ("transfer", "14910"),
        ("unverified", ""),
    ]
    assert found[0].tokens_grafted and found[1].tokens_grafted and found[0].decode_tokens < 10
