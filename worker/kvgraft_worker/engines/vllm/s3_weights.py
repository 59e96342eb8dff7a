"""The digest of weights that vLLM has streamed from S3.

vLLM gets tensors in no fixed order and keeps no copy, so the objects are read again and hashed. An ETag is
no digest. It only tells whether an object is one that this machine has hashed already.
"""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from kvgraft.base import files, parallel
from kvgraft.base.digest import Digest
from kvgraft.errors import KvgraftError, StorageError, UnsupportedModel
from kvgraft_worker.base import digests

_SCHEME = "s3://"
_CONNECTIONS = 8
_READ_BYTES = 8 << 20
_LOCK_SECONDS = 1800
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
        with ExitStack() as stack:
            # Like vLLM's, it takes its endpoint and credentials from the usual AWS settings.
            client = stack.enter_context(closing(boto3.Session().client("s3")))
            objects = sorted(_loaded_objects(client, url, pattern, nested))
            with suppress(KvgraftError):  # Without the lock, each process hashes them itself.
                files.make_folder(folder)
                lock = FileLock(folder / ".objects.lock", mode=0o600)
                stack.enter_context(files.holding(lock, _LOCK_SECONDS))
            found = list(parallel.ordered(partial(_of_object, client, folder), objects, _CONNECTIONS))
    except (BotoCoreError, ClientError) as error:
        raise StorageError(f"cannot read the weights in {url} to hash them: {error!s:.300}") from error
    if not found:
        raise UnsupportedModel(f"kvgraft finds no {pattern} in {url} to hash")
    return found[0] if len(found) == 1 else Digest.of(b"".join(each.raw for each in found))
