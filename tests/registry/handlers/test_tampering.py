"""Each of these is done behind the registry's back, and caught with a message that names it."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.formats.attestation import Replay
from kvgraft.formats.keys import SigningKey
from kvgraft_registry.catalog import schema
from kvgraft_registry.catalog.database import Database
from kvgraft_registry.handlers import routes
from tests.support import servers
from tests.support.artifacts import Made, attest, chunk_file, key_of, matches, put, search, sql


@pytest.fixture
def two(registry):
    made = put(registry, range(8), "doc"), put(registry, range(1, 9), "other")
    assert registry.verify("doc") and registry.audit(read_data=1).findings == []
    return made


@pytest.fixture
def newcomer(registry, tmp_path):
    """Trusts the same key, and has seen nothing of the registry."""
    other = kvgraft.connect(registry.address, home=tmp_path / "newcomer")
    other.keys.trust(registry.keys.own().pem)
    return other


def caught(registry, words):
    with pytest.raises(kvgraft.IntegrityError, match=words):
        registry.verify("doc")


def found(registry, kind, words, **options):
    findings = registry.audit(**options).findings
    assert [f for f in findings if f.kind == kind and words in f.problem and f.remedy], findings


def test_a_swapped_chunk(registry, two):
    shutil.copy(*(chunk_file(registry, made.artifact.chunks[1]) for made in reversed(two)))
    assert registry.audit().findings == []  # It is there, and has the right size.
    found(registry, "chunk", "its SHA-256 is wrong", read_data=1)
    caught(registry, "no sound copy of chunk")


def test_a_lost_chunk(registry, two):
    chunk_file(registry, two[0].artifact.chunks[1]).unlink()
    found(registry, "chunk", "is not in the store")
    two[0].publish(registry)
    assert registry.audit(read_data=1).findings == []


def test_an_edited_manifest(registry, two):
    sql(
        registry,
        "UPDATE manifests SET data = ? WHERE artifact = 1",
        two[0].artifact.data.replace(b'"raw"', b'"chat"'),
    )
    caught(registry, "the manifest was edited")
    found(registry, "signature", "the manifest was edited")
    assert (list(lookup := search(registry, range(8))), lookup.reason.kind) == ([], "damaged")


def test_an_attestation_moved_to_another_artifact(registry, two):
    sql(registry, "UPDATE attestations SET envelope = ?", two[1].artifact.attestations[0].envelope)
    caught(registry, "moved from another artifact")
    found(registry, "signature", "moved from another artifact")


def test_a_whole_artifact_served_for_another(registry, two):
    sql(registry, "UPDATE attestations SET envelope = ?", two[1].artifact.attestations[0].envelope)
    sql(registry, "UPDATE manifests SET data = ?", two[1].artifact.data)
    caught(registry, "the registry sent")
    assert matches(registry, range(8)) == []


def test_a_tag_repointed_to_another_trusted_artifact(registry, two, newcomer):
    sql(
        registry,
        "UPDATE tags SET (artifact, envelope) = (SELECT artifact, envelope FROM tags WHERE name = 'other')",
    )
    caught(newcomer, "repointed: its signature is for other:latest")
    found(registry, "tag", "repointed")


def test_a_tag_rolled_back(registry, two, newcomer):
    [old] = sql(registry, "SELECT artifact, envelope FROM tags WHERE name = 'doc'")
    registry.tag("other", "doc")
    sql(registry, "UPDATE tags SET artifact = ?, envelope = ? WHERE name = 'doc'", *old)
    caught(registry, "was rolled back")
    found(newcomer, "tag", "rolled back")


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        (
            "UPDATE log_entries SET body = CAST(replace(body, 'local', 'other') AS BLOB) WHERE number = 1",
            "log entry 1 was edited",
        ),
        (
            "UPDATE log_entries SET leaf = CAST(replace(leaf, 'publish', 'delete') AS BLOB) WHERE number = 0",
            "was edited",
        ),
        ("DELETE FROM log_entries WHERE number = 2", "log entry 2 was removed"),
        ("DELETE FROM log_entries WHERE number = 5", "log entry 5 was removed"),
        ("UPDATE log_entries SET namespace = 'hidden' WHERE number = 1", "withholds log entry 1"),
        ("DELETE FROM log_nodes", "removed from the database"),
    ],
)
def test_a_log_entry_edited_or_removed(cli, registry, two, statement, words):
    sql(registry, statement)
    cli("log").refused(5, words)
    found(registry, "log", words)


@pytest.mark.parametrize(
    ("statements", "words"),
    [
        (["DELETE FROM tags", "DELETE FROM artifacts"], "the log never deleted it"),
        ([f"INSERT INTO signers VALUES ('default', '{'0' * 64}', 'mole', 1)"], "is a signer"),
        (["DELETE FROM attestations"], "and lacks 1"),
        (["INSERT INTO immutable_tags VALUES ('default', 'doc', 'latest')"], "immutable"),
    ],
)
def test_a_catalog_that_disagrees_with_the_log(registry, two, statements, words):
    for statement in statements:
        sql(registry, statement)
    found(registry, "catalog", words, all_namespaces=True)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM log_entries WHERE event = 'key-revoke'",
        "UPDATE log_entries SET namespace = 'hidden' WHERE event = 'key-revoke'",
    ],
)
def test_a_hidden_revocation(cli, registry, two, newcomer, statement):
    assert cli("key", "revoke", "me").code == 0
    sql(registry, statement)
    caught(newcomer, "log entry 6")


def test_a_database_rolled_back_and_then_another_history(cli, registry, two, newcomer, tmp_path):
    sql(registry, "VACUUM INTO ?", str(tmp_path / "backup.db"))
    registry.tag("other", "doc")
    registry.pull("doc", "doc.kvg")
    for opened in (registry, newcomer):
        opened.close()
    shutil.copy(tmp_path / "backup.db", Path(registry.address, "catalog.db"))
    caught(registry, "was rolled back: it has 6 entries, and this machine has seen 7")
    assert cli("audit").code == 5

    put(newcomer, [7])
    caught(registry, "two histories")
    found(registry, "log", "two histories")
    assert (
        cli("audit", "--reset", "--read-data").code == 0 and registry.verify("doc")[0].digest == two[0].digest
    )


def test_an_archive_from_another_history(registry, two, newcomer, tmp_path):
    sql(registry, "VACUUM INTO ?", str(tmp_path / "backup.db"))
    registry.tag("doc", "one")
    registry.pull("doc", "doc.kvg")
    for opened in (registry, newcomer):
        opened.close()
    shutil.copy(tmp_path / "backup.db", Path(registry.address, "catalog.db"))
    newcomer.tag("doc", "two")
    with pytest.raises(kvgraft.IntegrityError, match="two histories"):
        newcomer.verify("doc.kvg")


def test_another_log_at_the_same_address(registry, two):
    sql(registry, "UPDATE catalog SET log_key = randomblob(32)")
    caught(registry, "this machine pinned")


def test_the_log_stays_one_history_under_two_replicas(serve, postgres, minio):
    flags = ["--no-auth", "--database", postgres.new_database(), *servers.on_s3(minio)]
    clients = [kvgraft.connect(serve(*flags).address) for _ in range(2)]

    def work(number):
        client = clients[number % 2]
        return client.verify(put(client, [number], f"doc:{number}").digest)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(40)))
    reports = [client.audit(read_data=1) for client in clients]
    assert [(report.findings, report.log_entries) for report in reports] == [([], 120)] * 2


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"])
def test_10_000_untrusted_artifacts_do_not_hide_a_shorter_trusted_one(
    request, serve, tmp_path, catalog, monkeypatch
):
    url = (
        request.getfixturevalue("postgres").new_database() if catalog == "postgres" else str(tmp_path / "db")
    )
    registry = kvgraft.connect(serve("--no-auth", "--database", url).address)
    stranger = Made(range(24), SigningKey()).publish(registry)
    # Laid down as rows, under 100 keys: signing and committing each would take minutes.
    with Database(url, 1).write() as db:
        model = dict(db.execute(sa.select(schema.artifacts)).one()._mapping)
        db.execute(
            sa.insert(schema.artifacts),
            [model | {"id": n, "digest": Digest.of(b"%d" % n)} for n in range(10, 10_010)],
        )
        rows = [
            {"key": s.key, "signer": f"{n % 100:064x}", "artifact": n}
            for n in range(10, 10_010)
            for s in stranger.steps
        ]
        db.execute(sa.insert(schema.steps).values(namespace="default", deposited=True), rows)
    lookup = search(registry, range(24))
    assert list(lookup) == [] and "not trusted" in lookup.reason
    trusted = put(registry, range(8))
    assert matches(registry, range(24)) == [(trusted.digest, 2)]


def test_a_second_retirement_gives_no_trust_back(cli, registry, two):
    assert cli("key", "retire", "me").code == 0
    sql(registry, "DELETE FROM ended_keys")
    put(registry, [7], "doc")
    assert cli("key", "retire", "me").code == 0
    caught(registry, "retired")


def test_a_revocation_that_the_registry_swallows(cli, registry, two):
    sql(registry, "INSERT INTO ended_keys VALUES (?, 'revoked')", str(key_of(registry).id))
    cli("key", "revoke", "me").refused(5, "its log does not")
    caught(registry, "revoked")
    found(registry, "lost revocation", "the log does not say")


def test_a_registry_that_serves_artifacts_but_not_its_log(registry, two, monkeypatch):
    def deny(call, request):
        raise kvgraft.Denied("no")

    monkeypatch.setitem(routes.HANDLERS, "GetCheckpoint", deny)
    with pytest.raises(kvgraft.Denied):
        registry.connection.resolver.resolve_for(two[0].digest, two[0].fingerprint)


def test_activity_during_an_audit_hides_no_damage(registry, two):
    chunk_file(registry, two[0].artifact.chunks[1]).unlink()
    found(
        registry,
        "chunk",
        "not in the store",
        progress=lambda *_: attest(registry, two[0], SigningKey(), Replay()),
    )


def test_a_divergence_is_found_among_whatever_is_left(registry):
    first, _, _ = put(registry, range(8)), put(registry, range(9)), put(registry, range(8), salt="other")
    registry.remove(first.digest)
    found(registry, "divergence", "from step 0")
