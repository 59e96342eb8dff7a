"""The digest of weights that vLLM has streamed from S3.

vLLM gets tensors in no fixed order and keeps no copy, so the objects are read again and hashed. An ETag is
no digest. It only tells whether an object is one that this machine has hashed already.
"""

import hashlib
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from kvgraft.base.digest import Digest
from kvgraft.errors import StorageError, UnsupportedModel
from kvgraft_worker.base import digests

_SCHEME = "s3://"
_CONNECTIONS = 8
_READ_BYTES = 8 << 20
_TIMESTAMP_RESOLUTION_SECONDS = 1


@dataclass(frozen=True, slots=True, order=True)
class _Object:
    bucket: str
    key: str
    etag: str
    size: int
    modified: str


def is_url(place: str) -> bool:
    return place.startswith(_SCHEME)


def _process_age() -> float:
    return time.time() - psutil.Process().create_time()


def _loaded_objects(client: Any, url: str, pattern: str, nested: bool) -> Iterator[_Object]:
    """List the objects that match, and refuse any that may have been written since vLLM read it."""
    bucket, _, prefix = (url.removeprefix(_SCHEME).rstrip("/") + "/").partition("/")
    depth = {} if nested else {"Delimiter": "/"}
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, **depth):
        # By the store's own clock, which may differ from this machine's.
        now = parsedate_to_datetime(page["ResponseMetadata"]["HTTPHeaders"]["date"])
        for found in page.get("Contents", ()):
            if not fnmatchcase(found["Key"], f"*{pattern}"):
                continue
            age = (now - found["LastModified"]).total_seconds() - _TIMESTAMP_RESOLUTION_SECONDS
            if age < _process_age():
                raise UnsupportedModel(
                    f"{_SCHEME}{bucket}/{found['Key']} was written while vLLM was starting, so kvgraft "
                    "cannot tell which weights vLLM has: start it again"
                )
            yield _Object(bucket, found["Key"], found["ETag"], found["Size"], str(found["LastModified"]))


def _hash(client: Any, found: _Object) -> Digest:
    hasher = hashlib.sha256()
    reply = client.get_object(Bucket=found.bucket, Key=found.key, IfMatch=found.etag)
    with closing(reply["Body"]) as body:
        for piece in body.iter_chunks(_READ_BYTES):
            hasher.update(piece)
    return Digest("sha256:" + hasher.hexdigest())


def _of_object(client: Any, folder: Path, found: _Object) -> Digest:
    identity = [client.meta.endpoint_url, found.bucket, found.key, found.etag, found.size, found.modified]
    return digests.remembered(folder, ["object.v1", identity], partial(_hash, client, found))


def digest(url: str, pattern: str, folder: Path, *, nested: bool) -> Digest:
    """Return what `digests.of_files` would for copies of the objects under `url` that match `pattern`.

    Processes that share `folder` read each object only once.
    """
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        # Like vLLM's, it takes its endpoint and credentials from the usual AWS settings.
        with closing(boto3.Session().client("s3")) as client:
            objects = sorted(_loaded_objects(client, url, pattern, nested))
            if not objects:
                raise UnsupportedModel(f"kvgraft finds no {pattern} in {url} to hash")
            return digests.of_each(partial(_of_object, client, folder), objects, folder, _CONNECTIONS)
    except (BotoCoreError, ClientError) as error:
        raise StorageError(f"cannot read the weights in {url} to hash them: {error!s:.300}") from error
