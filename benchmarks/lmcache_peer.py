"""LMCache's side of the retrieval rows. It runs in LMCache's own environment.

It stores the state in S3, and then retrieves it into a preallocated cache for each line on standard input.
"""

import os
import sys
import time

import torch
from lmcache.inprocess.v1.cache_engine import LMCacheEngineBuilder
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.gpu_connector.mock_gpu_connector import MockGPUConnector
from lmcache.inprocess.v1.metadata import LMCacheMetadata

CHUNK, HEADS = 256, 3

saved = torch.load(sys.argv[1])
state, tokens = saved["state"], torch.tensor(saved["tokens"])  # Keys and values, layers, tokens, channels.
restored = torch.zeros_like(state)


class Copier(MockGPUConnector):
    def batched_from_gpu(self, objects, starts, ends, **_):
        for held, start, end in zip(objects, starts, ends, strict=True):
            held.tensor.copy_(state[:, :, start:end])

    def batched_to_gpu(self, objects, starts, ends, **_):
        for held, start, end in zip(objects, starts, ends, strict=True):
            restored[:, :, start:end].copy_(held.tensor)


shape = (state.shape[1], 2, CHUNK, HEADS, state.shape[3] // HEADS)
s3 = {
    "s3_region": "us-east-1",
    "disable_tls": True,
    "s3_prefer_http2": False,
    "save_chunk_meta": False,
    "aws_access_key_id": os.environ["AWS_ACCESS_KEY_ID"],
    "aws_secret_access_key": os.environ["AWS_SECRET_ACCESS_KEY"],
}
config = LMCacheEngineConfig.from_defaults(
    chunk_size=CHUNK,
    local_cpu=False,
    max_local_cpu_size=1.0,
    remote_url=sys.argv[2],
    remote_serde="naive",
    extra_config=s3,
)
metadata = LMCacheMetadata("smollm2", 1, 1, 0, 0, state.dtype, shape)
engine = LMCacheEngineBuilder.get_or_create(
    "bench", config, metadata, Copier(shape), lambda *_: None, lambda found, _: found
)
engine.post_init()
engine.store(tokens)
deadline = time.monotonic() + 120
while engine.lookup(tokens) < len(tokens):  # It stores in the background.
    if time.monotonic() > deadline:
        sys.exit("LMCache did not store the state")
    time.sleep(0.5)
for _ in sys.stdin:
    restored.zero_()
    started = time.perf_counter()
    engine.retrieve(tokens)
    seconds = time.perf_counter() - started
    if not torch.equal(restored, state):
        sys.exit("LMCache did not retrieve the state")
    print("seconds", seconds, flush=True)
os._exit(0)  # Its S3 client hangs on close.
