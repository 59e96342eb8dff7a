import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("bubblewrap")

SQUARES = {
    "question": "Sum the squares up to 20.",
    "program": "def solve(n): return sum(k * k for k in range(n + 1))",
    "arguments": [20],
    "answer": 2870,
}


def write(path, *records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_commands_from_add_to_rm(cli, model_folder, embedder):
    model = ["--model", model_folder, "-l", "team/maths"]
    cli("library", "ask", "Why?", *model).refused(3, "no library maths")
    entries = write("entries.jsonl", SQUARES, SQUARES | {"question": "Other?", "answer": 1})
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
        write("e.jsonl", SQUARES),
        "-m",
        model_folder,
        "--embedder",
        embedder,
    ]
    cli(*command, PATH="").refused(1, "bubblewrap", "--no-sandbox")
    cli(*command, "--verifier", "no_such:Thing").refused(2, "no_such:Thing")
    assert cli(*command, "--no-sandbox", PATH="").code == 0


def test_an_answer_needs_no_model_and_is_checked_and_corrected(cli, model_folder, embedder):
    [added] = cli(
        "library", "add", write("e.jsonl", SQUARES), "-m", model_folder, "--embedder", embedder, "--json"
    ).json["entries"]
    ask = ["library", "ask", "-m", "./no-such-model"]
    found = cli(*ask, "Sum the squares up to three.", "--json").json
    assert (found["answer"], found["mode"], found["decode_tokens"]) == ("14", "transfer", 0)
    assert cli("library", "check", write("answer.json", found), "--json").json["trusted"]
    cli("library", "check", write("answer.json", found | {"answer": "15"})).refused(5, "edited")
    served = {"kvgraft": {"library": {"mode": "page", "verified": False}}}
    cli("library", "check", write("reply.json", served)).refused(2, "there is no receipt")
    other = "Add up the first 4 square numbers."
    declined = cli(*ask, other, "--verified-only")
    assert (declined.code, declined.out.strip()) == (1, "") and "no entry is proved" in declined.err
    cli("library", "correct", other).refused(2, "--is")
    assert cli("library", "correct", other, "--is", added["entry"], "--json").json["arguments"] == [4]
    matched = cli(*ask, other.replace("4", "5"))
    assert matched.out == "55\n" and "matched" in matched.err and "4 → 5" in matched.err


def test_a_library_that_is_only_portable_is_asked_with_no_flag(cli, model_folder, embedder):
    model = ["--model", model_folder, "-l", "team/notes"]
    Path("notes.txt").write_text("The gate code is 4417.")
    assert cli("library", "index", "notes.txt", *model, "--embedder", embedder, "--portable").code == 0
    assert cli("library", "ask", "The gate code?", *model, "--max-new-tokens", 3, "--json").json[
        "tokens_grafted"
    ]
