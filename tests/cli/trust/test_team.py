"""A team's keys, replays, log and audit, from the command line."""

import io
import json
import os
import pty
import shlex
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

import kvgraft
from kvgraft_cli.common import following
from kvgraft_worker import Worker
from tests.support.artifacts import put, sql
from tests.support.models import poisoning


@pytest.fixture
def team(cli, serve, monkeypatch):
    """`team(name, right)` logs a member in, and returns a function that runs commands as that member."""
    replica = serve()

    def member(name, right="write", *more):
        token = replica.token({"*" if right == "admin" else "default": right}, owner=name)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(token.encode())))

        def run(*arguments):
            return cli(*arguments, KVGRAFT_HOME=name)

        run.login = run("login", replica.address, "--token-stdin", "--json", *more)
        run.key = run.login.json["key"]
        return run

    member.replica = replica
    return member


@pytest.fixture
def deposit(with_model):
    def deposit(run, text, *more):
        Path("doc.txt").write_text(text * 40)
        return run("deposit", "doc.txt", *with_model, "--json", *more)

    return deposit


def test_a_newcomer_pins_the_team_and_is_approved(team, deposit):
    admin = team("admin", "admin")
    assert admin("key", "register", "me", "--name", "admin").code == 0
    deposit(admin, "One. ", "-t", "one")

    wary = team("wary")
    assert admin.key in wary.login.err and wary.login.json["log_key"] in wary.login.err
    wary("verify", "one").refused(5, "not trusted", "key sync")
    newcomer = team("newcomer", "write", "--yes")
    assert "by admin" in newcomer("verify", "one").out
    deposit(newcomer, "Two. ").refused(6, "not a signer", "kvgraft key register")
    approval = shlex.split(newcomer.login.json["approval"].replace("NAME", "newcomer"))
    assert newcomer.login.json["approval"] in newcomer.login.err
    newcomer(*approval[1:]).refused(6, "admin right")
    assert admin(*approval[1:]).code == deposit(newcomer, "Two. ", "-t", "two").code == 0

    assert wary("key", "sync", "--yes", "--json").json["added"] == ["admin", "newcomer"]
    assert wary("verify", "two").code == 0
    newcomer("key", "revoke", "admin").refused(6, "every namespace")
    assert admin("key", "unregister", "newcomer").code == 0 and deposit(newcomer, "Three. ").code == 6
    assert newcomer("key", "retire", "me").code == wary("verify", "two").code == 0


@pytest.mark.parametrize(("answer", "pinned"), [("y", True), ("", False)])
def test_login_asks_on_the_terminal_while_the_token_is_piped(team, answer, pinned):
    admin = team("admin", "admin")
    admin("key", "register", "me", "--name", "admin")
    ours, theirs = pty.openpty()
    os.write(ours, f"{answer}\n".encode())
    attach = "import os; os.open(os.ttyname(2), os.O_RDWR); import kvgraft_cli.__main__"
    done = subprocess.run(
        [sys.executable, "-c", attach, "login", team.replica.address, "--token-stdin", "--json"],
        input=team.replica.token({"default": "read"}).encode(),
        stdout=subprocess.PIPE,
        stderr=theirs,
        start_new_session=True,
        timeout=60,
    )
    assert b"Trust them?" in os.read(ours, 9999) and json.loads(done.stdout)["added"] == ["admin"] * pinned


def test_pending_resumes_and_a_difference_exits_5(team, deposit, with_model, monkeypatch):
    maker, checker = team("maker"), team("checker")
    good = deposit(maker, "One. ").json["digest"]
    assert checker("replay", good, *with_model, "--json").json["matches"]
    deposit(maker, "Other machine. ", "--dtype", "bfloat16")
    with poisoning(step=2, layer=2, size=64):
        bad = deposit(maker, "Poisoned. ").json["digest"]
    later = deposit(maker, "Two. ").json["digest"]
    ran = checker("replay", "--pending", *with_model)
    assert ran.code == 5 and "step 2, in layers.2.values" in ran.err
    assert [line.split()[:2] for line in ran.out.splitlines()] == [
        ["DISPUTED", f"{bad}:"],
        ["Replayed", f"{later}:"],
    ]
    assert checker("replay", "--pending", *with_model).out == "Nothing to replay.\n"

    arrivals = []

    def wait(seconds):
        if arrivals:
            raise KeyboardInterrupt
        worker = Worker.from_pretrained(
            with_model[1], step=64, device="cpu", registry=kvgraft.connect(home="maker")
        )
        arrivals.append(worker.deposit([[5, 6, 7]]).digest)

    monkeypatch.setattr(following, "time", type("Clock", (), {"sleep": wait}))
    assert (
        json.loads(checker("replay", "--pending", "--follow", "--json", *with_model).out)["digest"]
        == arrivals[0]
    )


def test_after_a_leak_what_is_right_is_adopted(team, deposit, with_model):
    admin, victim = team("admin", "admin"), team("victim")
    for run, name in ((admin, "admin"), (victim, "victim")):
        admin("key", "register", run.key, "--name", name)
    reader = team("reader", "read", "--yes")
    good = deposit(victim, "One. ", "-t", "good").json["digest"]
    victim("tag", "good", "alias", "--immutable")
    with poisoning(step=3, layer=0, size=64):
        bad = deposit(victim, "Poisoned. ", "-t", "bad").json["digest"]
    time.sleep(1.1)
    leak = datetime.now(UTC).replace(microsecond=0).isoformat()
    assert deposit(victim, "A thief's prompt. ", "-t", "thief").code == 0

    affected = admin("key", "revoke", "victim", "--dry-run", "--json").json["affected"]
    assert [row["tags"] for row in affected] == [
        ["alias:latest", "good:latest"],
        ["bad:latest"],
        ["thief:latest"],
    ]
    assert reader("verify", "good").code == admin("key", "revoke", "victim").code == 0
    reader("verify", "good").refused(5, "revoked")
    audited = admin("audit")
    assert (
        audited.code == 5 and audited.out.count("rests on the revoked key") == 3 and "--adopt" in audited.out
    )

    adopted = admin("replay", "--signed-by", "victim", "--adopt", "--before", leak, *with_model)
    assert adopted.code == 5 and f"DISPUTED {bad}" in adopted.out
    assert (
        reader("verify", "good", "--json").json["digest"]
        == reader("verify", "alias", "--json").json["digest"]
        == good
    )
    assert reader("verify", "bad").code == reader("verify", "thief").code == 5
    assert admin("rm", "bad", "thief").code == admin("audit", "--read-data").code == 0


def test_verify_tells_an_archives_story_offline(team, deposit, with_model, cli):
    maker, checker = team("maker"), team("checker")
    stored = deposit(maker, "One. ", "-t", "doc").json
    checker("replay", "doc", *with_model)
    maker("pull", "doc", "-o", "doc.kvg")
    Path("maker.pem").write_text(maker("key", "export").out)
    team.replica.stop()
    shown = maker("verify", "doc.kvg")
    assert shown.code == 0 and "checkpoint" in shown.err and "has pinned" in shown.out
    assert all(
        words in shown.out for words in ("deposited", "by me", "doc.txt  sha256:", f"by {checker.key[:12]}")
    )
    cli("key", "trust", "maker.pem")
    facts = cli("verify", "doc.kvg", "--json").json
    assert (facts["digest"], len(facts["log"]["entries"]), facts["log"]["pinned"]) == (
        stored["digest"],
        2,
        False,
    )


def test_log_filters_and_reads(team, deposit, with_model):
    admin, other = team("admin", "admin"), team("other")
    first = deposit(admin, "One. ", "-t", "one").json["digest"]
    deposit(other, "Two. ", "-t", "two")
    deposit(admin, "Three. ", "-t", "elsewhere/three")
    for _ in range(2):
        admin("ask", "Why?", "-c", "one", *with_model, "--max-new-tokens", 1)
    other("pull", first)
    other("verify", "two")
    admin("rm", "one")

    def events(*filters, run=admin):
        return [row["event"] for row in run("log", "--json", *filters).json]

    assert events("--artifact", first[:19]) == ["publish", "deposit", "tag", "untag", "delete"]
    assert events("--key", other.key) == events("--artifact", "two")[1:] == ["deposit", "tag"]
    assert events("-n", "elsewhere") == ["token-create"] * 2 + ["publish", "deposit", "tag"]
    assert len(events("--all-namespaces")) == 13 and len(events("--all-namespaces", run=other)) == 8
    assert (
        events("--since", "1h") == events()
        and events("--until", "2020-01-01") == events("--since", "2999-01-01") == []
    )
    reads = admin("log", "--reads", "--json").json
    assert [(r["event"], r["actor"].split()[0], r["artifact"]) for r in reads] == [
        ("graft", "admin", first),
        ("pull", "other", first),
    ]
    assert admin("log", "--checkpoint").out.splitlines()[1] == "13" and "other (" in admin("log").out
    other("log", "--reads").refused(6, "admin right")
    admin("log", "--since", "01/02/2026").refused(2, "2026-01-31")


def test_reads_expire_and_a_subset_reads_only_some(cli, registry):
    registry.pull(put(registry, range(800)).digest)
    assert len(cli("log", "--reads", "--json").json) == 1
    sql(registry, "UPDATE reads SET time = time - 91 * 86400")
    assert (
        cli("log", "--reads", "--json").json == []
        and cli("gc").code == 0
        and sql(registry, "SELECT * FROM reads") == []
    )
    read = [
        cli("audit", "--json", *flags).json["chunks_read"]
        for flags in ([], ["--read-data-subset", "50%"], ["--read-data"])
    ]
    assert read[0] == 0 and 40 < read[1] < 160 and read[2] == 201
    cli("audit", "--read-data-subset", "5").refused(2, "5%")
