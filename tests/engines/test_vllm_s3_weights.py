"""The digest of weights in a bucket. It needs no vLLM."""

import io
from types import SimpleNamespace
from unittest import mock

import pytest
from boto3.s3.transfer import TransferConfig

from kvgraft.base.digest import Digest
from kvgraft.errors import StorageError, UnsupportedModel
from kvgraft_worker.base import digests
from kvgraft_worker.engines.vllm import checkpoint, s3_weights
from tests.support import servers

SHARDS = {"model-2.safetensors": b"second", "model-1.safetensors": b"first" * (2 << 20)}


@pytest.fixture
def url(minio, monkeypatch):
    for name, value in (servers.CREDENTIALS | {"AWS_ENDPOINT_URL": minio.endpoint}).items():
        monkeypatch.setenv(name, value)
    return minio.new_store()


@pytest.fixture
def started_later(monkeypatch):
    """As if this process began after every upload."""
    monkeypatch.setattr(s3_weights, "_process_age", lambda: -60)


def upload(minio, url, contents):
    in_parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
    for name, content in contents.items():
        key = f"{url.removeprefix('s3://bucket/')}/{name}"
        minio.client.upload_fileobj(io.BytesIO(content), "bucket", key, Config=in_parts)


def streamed(url):
    return checkpoint.digest(
        SimpleNamespace(load_format="runai_streamer"), SimpleNamespace(model_weights=url)
    )


def test_objects_have_the_digest_of_the_same_files(minio, url, started_later, tmp_path):
    upload(minio, url, SHARDS | {"config.json": b"{}", "older/model-1.safetensors": b"not loaded"})
    upload(minio, f"{url}-other", {"model.safetensors": b"another model"})
    for name, content in SHARDS.items():
        (tmp_path / name).write_bytes(content)
    local = digests.of_files([tmp_path / name for name in sorted(SHARDS)], tmp_path / "digests")
    assert streamed(url) == streamed(f"{url}/") == streamed(str(tmp_path)) == local


def test_an_object_is_read_again_only_once_it_has_changed(minio, url, started_later):
    with mock.patch.object(s3_weights, "_hash", wraps=s3_weights._hash) as reads:
        for count, content in enumerate((b"before", b"after!"), 1):
            upload(minio, url, {"model.safetensors": content})
            assert streamed(url) == streamed(url) == Digest.of(content)
            assert reads.call_count == count


def test_an_object_written_since_this_process_began_may_not_be_what_it_loaded(minio, url):
    upload(minio, url, {"model.safetensors": b"new"})
    with pytest.raises(UnsupportedModel, match="was written while vLLM was starting"):
        streamed(url)


def test_weights_that_cannot_be_read_have_no_digest(url):
    with pytest.raises(UnsupportedModel, match=r"finds no \*\.safetensors"):
        streamed(url)
    with pytest.raises(StorageError, match=r"cannot read the weights in s3://absent/model.*NoSuchBucket"):
        streamed("s3://absent/model")
