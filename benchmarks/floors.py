"""The least work that a graft must do, with nothing of kvgraft around it. Each function returns a trial."""

import hashlib
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import urllib3

from kvgraft.base import parallel
from kvgraft.formats import codec
from kvgraft_worker.bench import timed


def _median(work):
    """As a graft is timed: the median of three, once warm."""
    return lambda: statistics.median([timed(work) for _ in range(4)][1:])


def question_alone(worker, document, question):
    """Its forward pass on state that is in place, by kvgraft's route, which is faster than stock's."""
    runner = worker.core.runner
    with runner.working():
        context = runner.open(len(document) + 256)
    state = worker.prefill([document, question]).cache
    for ours, theirs in zip(context._cache.layers, state.layers, strict=True):
        ours.update(theirs.keys, theirs.values)

    def forward():
        context.resume(len(document))
        context.run(question)

    def trial():
        with runner.working():
            return _median(forward)()

    return trial


def bare_copy(size):
    source, target = torch.ones(size // 8, dtype=torch.int64), torch.zeros(size // 8, dtype=torch.int64)
    return _median(lambda: target.copy_(source))


def _hash_each(read, chunks, threads):
    with ThreadPoolExecutor(threads) as pool:
        hashes = list(pool.map(lambda chunk: hashlib.sha256(read(chunk)).hexdigest(), chunks))
    if hashes != [chunk.digest.hex for chunk in chunks]:
        raise AssertionError("the floor read other bytes")


def bare_read(registry, artifact):
    """The local cache's files, into memory that has its pages, and through hashlib."""
    chunks = [chunk for step in artifact.state.steps for part in step.parts for chunk in part]
    room = {chunk: np.ones(chunk.size, np.uint8) for chunk in chunks}

    def read(chunk):
        with registry.connection.resolver.cache.path(chunk).open("rb", buffering=0) as file:
            file.seek(codec.HEADER_BYTES)
            file.readinto(room[chunk])
        return room[chunk]

    return _median(lambda: _hash_each(read, chunks, parallel.cores()))


def bare_get(registry, minio, artifact):
    """The uncompressed chunks from the same MinIO, through hashlib and then dropped."""
    source, urls, threads = registry.connection.resolver.source("default"), {}, 2 * parallel.cores()
    for chunk in artifact.chunks:
        where = {"Bucket": "bucket", "Key": f"raw/{chunk.digest.hex}"}
        minio.client.put_object(**where, Body=source.content([chunk]))
        urls[chunk] = minio.client.generate_presigned_url("get_object", where, ExpiresIn=86_400)
    http = urllib3.PoolManager(maxsize=threads)
    return _median(lambda: _hash_each(lambda c: http.request("GET", urls[c]).data, artifact.chunks, threads))
