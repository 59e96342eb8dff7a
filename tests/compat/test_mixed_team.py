"""A team in the middle of an upgrade: each version's commands on the other's server, on PostgreSQL and S3."""

import json
from pathlib import Path

import pytest

import kvgraft
from kvgraft_worker import Corpus, Worker
from tests.support import released, servers
from tests.support.models import STEP, assert_exact, ids, tiny

pytestmark = pytest.mark.slow

DOCUMENT, QUESTION = ids(100), ids(7, seed=1)

COMMANDS = """
import contextlib, io, json
from kvgraft_cli import main
printed = []
for words in %r:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main.run([*words, "--json"]) == 0, words
    printed.append(json.loads(out.getvalue()))
print(json.dumps(printed))
"""


@pytest.fixture
def versions(release, cli):
    """Each runs commands, and returns what they print."""
    return {
        "released": lambda *commands: released.run(release, COMMANDS % (commands,)),
        "today": lambda *commands: [cli(*words, "--json").json for words in commands],
    }


@pytest.fixture
def team(postgres, minio, serve, release, monkeypatch):
    """Starts either version's server. Every one has the same catalog, bucket and address."""
    flags = ["--database", postgres.new_database(), *servers.on_s3(minio)]
    flags += ["--listen", f"127.0.0.1:{servers.free_port()}"]

    def start(version):
        replica = serve(*flags, **release if version == "released" else {})
        monkeypatch.setenv("KVGRAFT_REGISTRY", replica.address)
        return replica

    return start


def first_token(run, replica, monkeypatch):
    [made] = run(["token", "create", "root", "--admin", "*", "--database", replica.database])
    monkeypatch.setenv("KVGRAFT_TOKEN", made["token"])


LOOKS = (
    ["whoami"],
    ["ls"],
    ["inspect", "doc:v1"],
    ["verify", "doc:v1"],
    ["log"],
    ["log", "--reads"],
    ["log", "--checkpoint"],
    ["audit", "--read-data"],
    ["quota"],
    ["token", "list"],
    ["key", "list"],
    ["key", "export"],
    ["key", "sync", "--yes"],
    ["key", "revoke", "me", "--dry-run"],
    ["gc", "--dry-run"],
)


def test_the_released_version_is_refused_on_an_encrypted_namespace_and_cannot_harm_it(
    team, release, model_folder, monkeypatch
):
    Path("master.key").write_text("1" * 64)
    monkeypatch.setenv("KVGRAFT_MASTER_KEY", str(Path("master.key").absolute()))
    replica, model = team("today"), tiny()
    monkeypatch.setenv("KVGRAFT_TOKEN", replica.token({"*": "admin"}))
    with kvgraft.connect() as registry:
        registry.namespaces.encrypt()
        worker = Worker.from_transformers(model, registry=registry, step=STEP)
        worker.deposit([DOCUMENT], "doc"), worker.deposit([ids(100, 2)], "plain/doc")
        Path("a.txt").write_text("Be on time.")
        Corpus("a.txt", "corpus/docs", raw=True).deposit(
            Worker.from_pretrained(model_folder, registry=registry)
        )
    code = """
import json, warnings, kvgraft
from kvgraft_worker import Worker
from tests.support.models import ids, tiny
worker, found = Worker.from_transformers(tiny(), step=16), []
for attempt in (
    lambda: worker.prefill([[5]], context="plain/doc").grafted,
    lambda: Worker.from_transformers(tiny(), step=16).prefill([ids(100), [5]]).miss_reason,
    lambda: worker.deposit([ids(20, 1)]).digest,
    lambda: worker.registry.verify("doc")[0].digest,
    lambda: kvgraft.connect(namespace="corpus").audit().findings == [],
):
    try:
        found.append(attempt())
    except kvgraft.KvgraftError as error:
        found.append(str(error))
print(json.dumps(found))
"""
    grafted, *refusals = released.run(release, code)
    assert grafted == 100 and all("upgrade kvgraft" in said and "damaged" not in said for said in refusals)

    replica.stop()
    old = team("released")
    assert "failed in OfferChunks" in released.run(release, code)[2]
    old.stop()
    team("today")
    with kvgraft.connect() as registry:
        assert not registry.audit(read_data=1).findings
        assert Worker.from_transformers(model, registry=registry, step=STEP).replay("doc").matches


def without_new_fields(now, before):
    if isinstance(before, dict):
        return {name: without_new_fields(now[name], value) for name, value in before.items()}
    if isinstance(before, list):
        return [without_new_fields(*pair) for pair in zip(now, before, strict=True)]
    return now


@pytest.mark.parametrize(("client", "server"), [("released", "today"), ("today", "released")])
def test_one_versions_client_works_with_the_others_server(
    versions, team, model_folder, monkeypatch, client, server
):
    run, model = versions[client], ["--model", model_folder, "--step", "16"]
    first_token(versions[server], team(server), monkeypatch)
    Path("doc.txt").write_text("Probation lasts three months. " * 9)
    _, deposited, asked, replayed, *_, ending = run(
        ["key", "register", "me", "--name", "builder"],
        ["deposit", "doc.txt", "-t", "doc:v1", *model],
        ["ask", "How long?", "--context", "doc.txt", "--check", "--max-new-tokens", "2", *model],
        ["replay", "doc:v1", *model],
        ["pull", "doc:v1", "-o", "doc.kvg"],
        ["publish", "doc.kvg", "-t", "other/doc:v1"],
        ["tag", "doc:v1", "doc:kept", "--immutable"],
        ["rm", "other/doc:v1"],
        ["gc"],
        ["quota", "1GB"],
        ["token", "create", "ci", "--read", "default"],
        ["key", "retire", "ab" * 32],
    )
    assert asked["tokens_grafted"] == deposited["tokens"] and asked["check"]["equal"]
    assert replayed["matches"] and ending["status"] == "retired"
    # On one home, every field that the released version prints has the same value today.
    theirs, ours = (versions[version](*LOOKS) for version in ("released", "today"))
    for words, before, now in zip(LOOKS, theirs, ours, strict=True):
        assert json.dumps(without_new_fields(now, before), sort_keys=True) == json.dumps(
            before, sort_keys=True
        ), words


DEPOSIT = """
import json, kvgraft
from kvgraft_worker import Worker
from tests.support.models import ids, tiny
with kvgraft.connect() as registry:
    digest = Worker.from_transformers(tiny(), registry=registry, step=16).deposit([ids(100)], "doc:v1").digest
    registry.pull("doc:v1", "doc.kvg")
    registry.audit()
print(json.dumps(digest))
"""


def test_today_takes_over_its_home_catalog_bucket_and_archive(versions, team, release, monkeypatch, home):
    before = team("released")
    first_token(versions["released"], before, monkeypatch)
    digest = released.run(release, DEPOSIT)
    before.stop()
    team("today")
    model = tiny()
    with kvgraft.connect() as registry:
        worker = Worker.from_transformers(model, registry=registry, step=STEP)
        assert any(home.glob("cache/v1/??/*")) and any(home.glob("registries/*/log.json"))
        for context in ("doc:v1", "doc.kvg"):
            result = worker.prefill([QUESTION], context=context)
            assert_exact(result, model, [DOCUMENT, QUESTION], grafted=100)
        assert [found.digest for found in registry.verify("doc:v1")] == [digest]
        report = registry.audit(read_data=1)
        assert not report.findings and report.chunks_read == 8
