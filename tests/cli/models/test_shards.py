from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgraft.formats.keys import SigningKey
from kvgraft.formats.reference import check_name, tag_of_file
from tests.support.artifacts import chunk_file, flip_bit, put


@pytest.fixture
def corpus():
    Path("corpus/hr").mkdir(parents=True)
    for name in ("rules.txt", "safety.txt", "hr/leave.md", "hr/pay.md"):
        Path("corpus", name).write_text(f"About {name}. " + "Be on time. " * 12)
    return "corpus"


def statuses(ran):
    return {row["file"]: row["status"] for row in ran.json["files"]}


def test_shards_part_the_files_and_each_is_what_a_plain_deposit_gives(cli, corpus, with_model, registry):
    runs = [
        cli("deposit", corpus, "-t", "docs", "--shard", f"{i}/3", *with_model, "--json").json
        for i in range(3)
    ]
    rows = [row for run in runs for row in run["files"]]
    assert len(rows) == 4 > max(len(run["files"]) for run in runs)
    for row in rows:
        plain = cli("deposit", f"corpus/{row['file']}", *with_model, "--json", KVGRAFT_HOME="other").json
        assert (
            plain["digest"]
            == row["digest"]
            == registry.inspect(f"docs:{row['file'].replace('/', '--')}")[0].digest
        )


def test_a_second_run_does_only_what_is_missing(cli, corpus, with_model, registry):
    def run():
        return statuses(cli("deposit", corpus, "-t", "docs", "--shard", "0/1", *with_model, "--json"))

    assert {*run().values()} == {"deposited"}
    history = cli("log", "--json").json
    assert {*run().values()} == {"unchanged"} and cli("log", "--json").json == history
    Path("corpus/rules.txt").write_text("About rules.txt. Be on time.")
    flip_bit(chunk_file(registry, registry.inspect("docs:safety.txt")[0].chunks[1]))
    assert cli("audit", "--read-data").code == 5
    Path("corpus/hr/pay.md").rename("corpus/pay.md")
    done = run()
    assert [file for file in done if done[file] == "deposited"] == ["rules.txt", "safety.txt"]
    assert registry.verify("docs:pay.md") and registry.verify("docs:safety.txt")


def test_a_bad_file_does_not_hold_up_the_rest(cli, corpus, with_model):
    Path("corpus/a-long.txt").write_text("word " * 5000)
    Path("corpus/a-latin.txt").write_bytes("café".encode("cp1252"))
    Path("corpus/a.png").write_bytes(bytes(range(256)))
    Path("corpus/lost+found").mkdir()
    Path("corpus/lost+found/12").write_text("Debris.")
    Path("corpus/a-blank.txt").write_text("\n")
    ran = cli("deposit", corpus, "--shard", "0/1", *with_model, "--json")
    assert ran.code == 2 and "2 files could not be deposited" in ran.err and "--encoding" in ran.err
    ran.code = 0
    assert ran.json["counts"] == {"skipped": 2, "failed": 2, "deposited": 4}


def test_bad_flags_are_refused_before_a_model_is_loaded(cli, corpus):
    def run(*words):
        return cli("deposit", *words, "--model", "absent")

    for shard in ("2/2", "1", "0/0", "$(INDEX)/2"):
        run(corpus, "--shard", shard).refused(2, "from 0 to N-1")
    run(corpus, "--shard", "0/1", "-t", "docs:v1").refused(2, "without a tag")
    run("--from", "docs", "--shard", "0/1").refused(2, "--shard goes with files")
    Path("pay.md").write_text("Another.")
    run("pay.md", "corpus/hr", "--shard", "0/1").refused(2, "would get one tag")


def tags_of(registry):
    return sorted(tag for row in registry.artifacts() for tag in row.tags)


def test_a_prune_removes_only_its_own_shares_files_that_have_gone(cli, corpus, with_model, registry):
    def run(shard, *flags):
        return statuses(cli("deposit", corpus, "-t", "docs", "--shard", shard, *flags, *with_model, "--json"))

    Path("corpus/état civil.txt").write_text("Born on time.")
    shares = [run(f"{i}/3") for i in range(3)]
    Path("approved").write_text("By hand.")
    cli("deposit", "approved", "-t", "docs:approved", *with_model)
    Path("corpus/hr/leave.md").unlink()
    Path("corpus/hr/leave.md").symlink_to("unmounted")
    Path("corpus/état civil.txt").unlink()
    Path("corpus/hr/pay.md").unlink()
    Path("corpus/safety.txt").write_text("\n")
    gone = {"état civil.txt", "hr/pay.md", "safety.txt"}
    assert "pruned" not in run("0/1").values() and len(tags_of(registry)) == 6
    for index, share in enumerate(shares):
        assert {file for file, did in run(f"{index}/3", "--prune").items() if did == "pruned"} == gone & {
            *share
        }
    assert tags_of(registry) == ["docs:approved", "docs:hr--leave.md", "docs:rules.txt"]


def test_a_prune_refuses_what_would_empty_the_corpus(cli, corpus):
    def run(*words):
        return cli("deposit", *words, "--prune", "--model", "absent")

    Path("unmounted/.keep").mkdir(parents=True)
    run("unmounted", "-t", "docs", "--shard", "0/1").refused(2, "has no files")
    Path("unmounted/cut-short.txt").touch()
    run("unmounted", "-t", "docs", "--shard", "0/1").refused(2, "empty or binary")
    run("missing", "-t", "docs", "--shard", "0/1").refused(3, "no file or folder")
    run("corpus/rules.txt", "-t", "docs", "--shard", "0/1").refused(2, "whole folders")
    run(corpus, "--shard", "0/1").refused(2, "the corpus's name")
    run(corpus, "-t", "docs").refused(2, "goes with --shard")


def test_a_rebuild_is_shared_out_resumes_and_follows_an_edit(cli, corpus, with_model, registry):
    def rebuild(pattern, *flags):
        rows = cli("rebuild", pattern, *flags, *with_model, "--step", "32", "--json").json["tags"]
        return {row["tag"].partition(":")[2]: row["status"] for row in rows}

    deposit = ("deposit", corpus, "-t", "docs", "--shard", "0/1", *with_model)
    cli(*deposit)
    assert rebuild("docs:hr--*") == {"hr--leave.md": "deposited", "hr--pay.md": "deposited"}
    halves = [rebuild("d?cs", "--shard", f"{i}/2") for i in range(2)]
    assert (
        sorted(status for half in halves for status in half.values()) == ["deposited"] * 2 + ["unchanged"] * 2
    )
    Path("corpus/rules.txt").write_text("Be early.")
    cli(*deposit)
    assert [tag for tag, status in rebuild("default/docs").items() if status != "unchanged"] == ["rules.txt"]
    assert registry.collect(keep_last=1).artifacts == 2 and len(tags_of(registry)) == 8
    cli("rebuild", "dogs*", "--model", "absent").refused(3, "no tag matches")


def test_a_tag_that_cannot_be_rebuilt_does_not_hold_up_the_rest(cli, corpus, with_model, registry):
    put(registry, range(8), "docs:a-strangers", key=SigningKey())
    cli("deposit", "corpus/rules.txt", "-t", "docs:b", *with_model)
    ran = cli("rebuild", "docs", *with_model, "--step", "32")
    assert (ran.code, ran.out) == (2, "Tags: 1 failed, 1 deposited\n") and "not trusted" in ran.err


def test_each_of_several_origins_is_deposited(cli, corpus, with_model, registry):
    for name in ("rules", "safety"):
        cli("deposit", f"corpus/{name}.txt", "-t", name, *with_model)
    both = ("deposit", "--from", "rules", "--from", "safety", *with_model, "--step", "32")
    made = [row["digest"] for row in cli(*both, "--json").json["artifacts"]]
    assert made == [registry.inspect(name)[0].digest for name in ("rules", "safety")]
    assert len(list(registry.artifacts())) == 4
    cli(*both, "-t", "one").refused(2, "only one --from")


@given(st.sets(st.text("a-/._é ", min_size=1, max_size=5) | st.text(min_size=1, max_size=300), max_size=60))
def test_each_path_has_a_valid_tag_of_its_own(names):
    assert len({check_name(tag_of_file(name), "tag") for name in names}) == len(names)
