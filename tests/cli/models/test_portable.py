"""`--portable`, and the readers that need no flag."""

import shlex
from pathlib import Path

import pytest


@pytest.fixture
def run(cli, model_folder):
    Path("notes.txt").write_text("Probation lasts three months. " * 12)
    return lambda *arguments, **environment: cli(*arguments, "--model", model_folder, **environment)


ASK = ("ask", "Why?", "--max-new-tokens", 4, "--json")


def test_a_reader_on_any_machine_needs_no_flag_for_a_portable_tag_or_archive(cli, run, tmp_path):
    made = run("deposit", "notes.txt", "-t", "notes:v1", "--portable", "--threads", 1, "--json").json
    assert cli("pull", "notes:v1", "-o", "notes.kvg").code == 0
    replies = [
        run(
            *ASK, "--context", context, "--check", "--threads", threads, KVGRAFT_INSTRUCTIONS=instructions
        ).json
        for context, threads, instructions in (("notes:v1", 3, "plain"), ("notes.kvg", 2, ""))
    ]
    assert [(reply["tokens_grafted"], reply["check"]["equal"]) for reply in replies] == [
        (made["tokens"], True)
    ] * 2
    assert replies[0]["logits_sha256"] == replies[1]["logits_sha256"]
    assert run("replay", "notes:v1", "--threads", 3, "--json").json["matches"]


def test_a_tag_with_both_forms_is_read_natively_unless_the_flag_is_given(run):
    native = run("deposit", "notes.txt", "-t", "notes:v1", "--json").json
    portable = run("deposit", "--from", "notes:v1", "--portable", "--json").json
    used = [run(*ASK, "--context", "notes:v1", *flag).json["artifact"] for flag in ((), ("--portable",))]
    assert used == [native["digest"], portable["digest"]] and len(set(used)) == 2
    assert "Try --portable" in run(*ASK, "--context", "notes:v1", "--threads", 5).err


def test_a_mismatch_suggests_the_flag_only_where_it_would_help(run):
    run("deposit", "notes.txt", "-t", "notes:v1", "--threads", 1)
    assert "With --portable on both machines" in run(*ASK, "--context", "notes:v1", "--threads", 2).err
    other_step = run(*ASK, "--context", "notes:v1", "--threads", 1, "--step", 8).err
    assert "--step 256" in other_step and "portable" not in other_step
    assert "Try without --portable" in run(*ASK, "--context", "notes:v1", "--portable").err


def test_a_lookup_that_misses_a_portable_deposit_names_the_flag(run):
    run("deposit", "notes.txt", "--portable")
    assert "try --portable" in run(*ASK, "--context", "notes.txt").json["miss_reason"]
    assert run(*ASK, "--context", "notes.txt", "--portable").json["tokens_grafted"]


def test_the_flags_that_inspect_shows_give_the_fingerprint(cli, run):
    run("deposit", "notes.txt", "-t", "notes:v1", "--portable", "--dtype", "bfloat16", "--step", 32)
    [line] = [line for line in cli("inspect", "notes:v1").out.splitlines() if "--portable" in line]
    flags = shlex.split(line[line.index("--dtype") :])
    assert run(*ASK, "--context", "notes:v1", *flags).json["tokens_grafted"]


def test_bench_holds_a_portable_graft_to_a_fresh_portable_run(run):
    found = run("bench", "--portable", "--tokens", 300, "--rounds", 1, "--json").json
    assert found["exact"] and "portable" in found["rows"] and "one pass" not in found["rows"]


def test_what_does_not_go_with_it_is_refused(cli, run):
    Path("model.gguf").write_bytes(b"GGUF")
    cli("fingerprint", "--model", "model.gguf", "--portable").refused(
        2, "--portable does not go with a GGUF file"
    )
    run("fingerprint", "--engine", "vllm", "--portable").refused(2, "--portable goes with transformers")
    run("fingerprint", "--attention", "eager", "--portable").refused(2, "its own attention")
