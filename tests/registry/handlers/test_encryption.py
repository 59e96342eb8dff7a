"""Encrypted namespaces: nothing plain is left, nothing is lost, and a missing key harms nothing."""

import os
import random
import secrets
import shutil
import subprocess
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import psycopg
import pytest

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.catalog import Catalog
from kvgraft.formats import codec, schedule
from kvgraft.formats.encryption import DataKey
from kvgraft.rpc.grpc_service import GrpcService
from kvgraft.transfer.upload import Upload
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.handlers import chunks
from tests.support.artifacts import (
    Made,
    chunk_file,
    files_holding,
    flip_bit,
    key_of,
    matches,
    put,
    sql,
    want,
    writers,
)
from tests.support.servers import on_s3, program, wait_until


def prompt(seed, length=12):
    return random.Random(seed).sample(range(1 << 31), length)


def traces(*made):
    """Random bytes are stored as they are, so any copy would have these."""
    return [content[0].tobytes()[:16] for each in made for content in each.content.values()]


def master_key(name="master.key"):
    Path(name).write_text(secrets.token_hex(32) + "\n")
    return str(Path(name).absolute())


@pytest.fixture
def sealed(monkeypatch):
    """The embedded registry, with its default namespace encrypted."""
    monkeypatch.setenv("KVGRAFT_MASTER_KEY", master_key())
    with kvgraft.connect() as registry:
        registry.namespaces.encrypt()
        yield registry


def test_no_plain_copy_is_left_in_a_versioned_bucket_a_dump_or_a_home_and_a_backup_restores(
    serve, postgres, minio
):
    bucket, url, key = f"sealed-{secrets.token_hex(4)}", postgres.new_database(), master_key()
    minio.client.create_bucket(Bucket=bucket)
    minio.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    replica = serve("--no-auth", "--master-key", key, "--database", url, *on_s3(minio, f"s3://{bucket}"))

    def stored():
        listed = minio.client.list_object_versions(Bucket=bucket)["Versions"]
        read = (
            minio.client.get_object(Bucket=bucket, Key=v["Key"], VersionId=v["VersionId"]) for v in listed
        )
        return {v["Key"]: got["Body"].read() for v, got in zip(listed, read, strict=True)}

    def found(needles):
        objects, dump = (
            b"".join(stored().values()),
            subprocess.check_output([program("pg_dump"), url], text=True),
        )
        places = {"bucket": any(n in objects for n in needles), "dump": any(n.hex() in dump for n in needles)}
        return {name for name, has in (places | {"home": files_holding("home", *needles)}).items() if has}

    with kvgraft.connect(replica.address) as registry:
        before, removed = put(registry, prompt(1), "before"), put(registry, prompt(2), "removed")
        registry.pull("before"), registry.remove("removed"), registry.namespaces.set_learning(True)
        want(registry, [prompt(3)])
        needles = [*traces(before, removed), schedule.pack_tokens(prompt(3))]
        assert found(needles) == {"bucket", "dump", "home"}

        assert registry.namespaces.encrypt() == kvgraft.types.Encryption("default", True, 1, False, 0)
        after = put(registry, [*prompt(1), *prompt(4)], "after")
        want(registry, [prompt(3)])
        with pytest.warns(kvgraft.KvgraftWarning, match="so nothing is cached"):
            registry.pull("after")
        registry.pull("after", "a.kvg", plain=True)
        assert matches(registry, after.tokens, most=1) == [(after.digest, 6)] and not registry.cache.list()
        assert found([*needles, *traces(after)]) == set() and all(
            n in Path("a.kvg").read_bytes() for n in traces(after)
        )
        assert (
            sum(name.startswith("chunks/") for name in stored()) == 4 + 4 + 4
        )  # The last shares three steps.
        assert not any(chunk.digest.hex[:8] in name for chunk in after.content for name in stored())
        lease = pb.LeaseWantedRequest(
            namespace="default", fingerprint=after.fingerprint.digest, lease="0" * 32, seconds=9
        )
        assert (
            registry.connection.catalog.service.call(lease, pb.LeaseWantedResponse).prefix.tokens
            == needles[-1]
        )
        assert [check.name for check in kvgraft.doctor(replica.address) if check.status == "failed"] == []

    for name, data in stored().items():
        Path("restored", name).parent.mkdir(parents=True, exist_ok=True)
        Path("restored", name).write_bytes(data)
    again, dump = postgres.new_database(), subprocess.check_output([program("pg_dump"), url])
    subprocess.run(
        [program("psql"), "-q", "-v", "ON_ERROR_STOP=1", again], input=dump, check=True, capture_output=True
    )
    restored = serve(
        "--no-auth", "--master-key", key, "--database", again, "--store", Path("restored").absolute()
    )
    with kvgraft.connect(restored.address) as registry:
        report = registry.audit(read_data=1)
        assert (report.findings, report.chunks_read) == ([], 8)


@pytest.mark.parametrize("harm", ["moved", "from another namespace", "cut", "flipped", "its version changed"])
def test_an_object_that_was_tampered_with_is_refused_and_repaired(sealed, harm):
    made = put(sealed, prompt(1), "doc")
    first, second = (chunk_file(sealed, chunk) for chunk in made.artifact.chunks[1:3])
    with kvgraft.connect(namespace="other") as other:
        other.namespaces.encrypt()
        twin = chunk_file(other, put(other, prompt(1)).artifact.chunks[1])
    if harm in ("moved", "from another namespace"):
        shutil.copy(second if harm == "moved" else twin, first)
    elif harm == "cut":
        first.write_bytes(first.read_bytes()[:-1])
    else:
        flip_bit(first, 30 if harm == "flipped" else 9)
    with pytest.raises(kvgraft.IntegrityError, match="altered or moved"):
        sealed.verify("doc")
    made.publish(sealed, "doc")
    assert not sealed.audit(read_data=1).findings


def test_a_client_that_does_not_encrypt_stores_nothing_and_one_that_does_writes_to_the_bucket(serve, minio):
    bucket = f"sealed-{secrets.token_hex(4)}"
    minio.client.create_bucket(Bucket=bucket)
    replica = serve("--no-auth", "--master-key", master_key(), *on_s3(minio, f"s3://{bucket}"))

    def stored_chunks():
        return minio.client.list_objects_v2(Bucket=bucket, Prefix="chunks/")["KeyCount"]

    with kvgraft.connect(replica.address) as registry:
        registry.namespaces.encrypt()
        with (
            patch.object(DataKey, "encrypt", lambda self, name, stored: stored),
            pytest.raises(kvgraft.InvalidInput, match="takes only encrypted chunks"),
        ):
            put(registry, prompt(1))
        assert stored_chunks() == 0
        with patch.object(GrpcService, "write_chunk", side_effect=AssertionError("it got no URL")):
            made = put(registry, prompt(2))
        assert stored_chunks() == len(set(made.artifact.chunks))


def test_an_encrypted_chunk_is_bound_to_its_namespace_name_and_version_even_under_one_key():
    secret, name, data = bytes(32), Digest.of(b"a"), codec.as_bytes(b"state")
    sealed = DataKey("a", 1, secret).encrypt(name, data)
    assert DataKey("a", 1, secret).decrypt(name, sealed).tobytes() == b"state"
    assert DataKey("a", 1, secret).encrypt(name, data).tobytes() != sealed.tobytes()
    for key, other in (
        (DataKey("b", 1, secret), name),
        (DataKey("a", 1, secret), Digest.of(b"b")),
        (DataKey("a", 2, secret), name),
    ):
        with pytest.raises(kvgraft.IntegrityError):
            key.decrypt(other, sealed)


def test_without_its_master_key_nothing_starts_is_written_or_is_quarantined(sealed, cli, monkeypatch):
    made = put(sealed, prompt(1), "doc")
    Path("short.key").write_text("abc")
    for given, words in (("", "has no master key"), (master_key("wrong.key"), "give it the right one")):
        cli("serve", "--listen", "127.0.0.1:0", KVGRAFT_MASTER_KEY=given).refused(1, "default", words)
        monkeypatch.setenv("KVGRAFT_MASTER_KEY", given)
        with kvgraft.connect() as blind:
            report = pb.ReportDamageRequest(namespace="default", digest=made.artifact.chunks[1].digest)
            for attempt in (
                lambda: put(blind, prompt(2)),
                lambda: blind.audit(read_data=1),
                lambda report=report: blind.connection.catalog.service.call(report, pb.ReportDamageResponse),
                lambda: blind.namespaces.encrypt("other"),
                lambda: blind.namespaces.destroy("default"),
            ):
                with pytest.raises(kvgraft.KvgraftError, match=words) as raised:
                    attempt()
                assert not isinstance(raised.value, kvgraft.IntegrityError)
            assert blind.collect(sweep=True, grace=timedelta(0)).chunks == 0
    cli("serve", "--master-key", "short.key").refused(2, "64 hex digits")
    cli("serve", "--master-key", "nowhere.key").refused(3, "nowhere.key")
    refused = cli("serve", "--master-key", "a" * 64)
    assert refused.code == 2 and "aaaa" not in refused.err
    assert not sealed.audit(read_data=1).findings


def test_uploads_and_checks_that_a_new_key_overtakes_lose_nothing(sealed):
    old, late = put(sealed, prompt(1), "old"), Made(prompt(2), key_of(sealed))
    service = sealed.connection.catalog.service

    def rotate_first(chunk, once=[True]):  # noqa: B006
        if once and once.pop():
            service.call(
                pb.EncryptNamespaceRequest(namespace="default", id="1" * 32, rotate=True),
                pb.EncryptNamespaceResponse,
            )
        return late.load(chunk)

    with Upload(Catalog(service), "default") as upload:
        upload.lease(old.artifact.chunks)
        upload.send(late.artifact.chunks, rotate_first)
        assert service.call(
            pb.ConvertChunksRequest(namespace="default"), pb.ConvertChunksResponse
        ).encryption.converting
        sealed.remove("old")
        assert sealed.collect().chunks == 0  # The lease has followed each chunk to its new object.
        upload.commit(late.artifact)
    assert sealed.namespaces.encrypt().key_version == 2 and sql(sealed, "SELECT version FROM data_keys") == [
        (2,)
    ]

    honest = chunks.checked

    def replaced_meanwhile(*arguments):
        with patch.object(chunks, "checked", honest):
            if sealed.namespaces.encryption().key_version == 2:
                sealed.namespaces.encrypt(rotate=True)
        return honest(*arguments)

    with patch.object(chunks, "checked", replaced_meanwhile):
        report = pb.ReportDamageRequest(namespace="default", digest=late.artifact.chunks[0].digest)
        assert not service.call(report, pb.ReportDamageResponse).quarantined
    assert not sealed.audit(read_data=1).findings


def test_destroying_says_what_is_lost_and_leaves_no_key_for_it(sealed, cli):
    made, kept = put(sealed, prompt(1), "doc"), put(sealed, prompt(2), "plain/doc")
    sealed.set_immutable("doc")
    [(wrapped,)] = sql(sealed, "SELECT wrapped FROM data_keys")
    cli("namespace", "destroy", "plain", "--yes").refused(2, "not encrypted")
    unasked = cli("namespace", "destroy", "default")
    assert unasked.code == 2 and "would lose 1 artifact" in unasked.err and "doc:latest" in unasked.err
    assert cli("namespace", "destroy", "default", "--yes", "--json").json["tags"] == ["doc:latest"]
    assert not list(sealed.artifacts()) and not files_holding(sealed.address, wrapped)
    assert len([*Path(sealed.address).glob("chunks/*/*/*")]) == len(kept.content)
    made.publish(sealed, "doc")
    assert cli("namespace", "show", "default").out == "default is encrypted under key 2\n"
    assert (
        not files_holding(sealed.address, *traces(made))
        and not sealed.audit(all_namespaces=True, read_data=1).findings
    )


def test_a_mirror_encrypts_under_its_own_key_or_gets_nothing(sealed, monkeypatch):
    made = put(sealed, prompt(1), "doc")
    sealed.tag("doc", "other/doc", plain=True)
    for given in ("", master_key("branch.key")):
        monkeypatch.setenv("KVGRAFT_MASTER_KEY", given)
        with kvgraft.connect("./mirror") as mirror:
            done = sealed.mirror(mirror)
            assert (done.artifacts, "has no master key" in "".join(done.problems)) == (
                (1, False) if given else (0, True)
            )
    assert not files_holding("mirror", *traces(made)) and not mirror.audit(read_data=1).findings


def test_a_master_key_in_kms_takes_over_from_a_file_without_touching_a_chunk(
    sealed, serve, home, cli, monkeypatch
):
    import boto3
    from moto.server import ThreadedMotoServer

    kms = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    kms.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL_KMS", "http://127.0.0.1:%d" % kms.get_host_and_port()[1])  # noqa: UP031
        arn = boto3.client("kms", "eu-west-1").create_key()["KeyMetadata"]["Arn"]
        made, old = put(sealed, prompt(1), "doc"), os.environ["KVGRAFT_MASTER_KEY"]
        before = {path: path.read_bytes() for path in home.glob("registry/chunks/*/*/*")}
        for keys in (f"{arn},{old}", arn):
            replica = serve("--no-auth", KVGRAFT_HOME=str(home), KVGRAFT_MASTER_KEY=keys)
        assert "still opens this catalog" in replica.log.read_text()
        assert cli("master-key", "retire", old, KVGRAFT_MASTER_KEY=arn).code == 0
        with kvgraft.connect(replica.address) as registry:
            assert registry.verify("doc")[0].digest == made.digest
        assert {path: path.read_bytes() for path in before} == before and len(before) == 4
        with pytest.raises(kvgraft.KvgraftError, match=arn):
            sealed.verify("doc")
        monkeypatch.setenv("KVGRAFT_MASTER_KEY", arn[:-4] + "0000")
        with pytest.raises(kvgraft.KvgraftError, match="KMS refuses to encrypt.*NotFound"):
            kvgraft.connect()
    finally:
        kms.stop()


@pytest.mark.slow
@pytest.mark.parametrize("kills", [1, pytest.param(8, marks=pytest.mark.long)])
def test_kills_during_a_conversion_and_both_rotations_lose_nothing(serve, postgres, minio, kills):
    url, store, old, new = postgres.new_database(), minio.new_store(), master_key(), master_key("new.key")
    replica = serve("--no-auth", "--database", url, *on_s3(minio, store), KVGRAFT_MASTER_KEY=old)
    warnings.simplefilter("ignore", kvgraft.KvgraftWarning)

    def restart(keys):
        replica.stop()
        replica.environment["KVGRAFT_MASTER_KEY"] = keys
        replica.start()

    with kvgraft.connect(replica.address) as registry, ThreadPoolExecutor(1) as pool:
        first, over = [put(registry, prompt(n, 200)) for n in range(2 * kills)], threading.Event()

        def read():
            while not over.is_set():
                registry.connection.resolver.source("default").check_all(random.choice(first).artifact.chunks)

        reading = pool.submit(read)
        try:
            with writers(registry, 1) as written:
                for rotate, keys in ((False, f"{new},{old}"), (True, new)):
                    left = registry.namespaces.encrypt(rotate=rotate, wait=False).chunks_left
                    for _ in range(kills):
                        wait_until(lambda left=left: registry.namespaces.encryption().chunks_left < left)
                        time.sleep(random.random() / 10)
                        left = registry.namespaces.encryption().chunks_left
                        assert left > 0
                        restart(keys)
                    with psycopg.connect(url, autocommit=True) as db:  # As if their time had passed.
                        db.execute("DELETE FROM sessions WHERE expires_at < extract(epoch FROM now()) + 60")
                    assert not registry.namespaces.encrypt().converting
        finally:
            over.set()
        reading.result()
        report = registry.audit(read_data=1)
        assert not report.findings and report.artifacts == len(first) + len(written) > len(first)
        registry.collect()
        assert len(minio.keys(store)) == report.chunks and all(
            key.endswith(".k2") for key in minio.keys(store)
        )
        assert "quarantined" not in replica.log.read_text()
