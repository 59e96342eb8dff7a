"""Portable arithmetic: the GPU must give the committed hashes, and a CPU must graft what it deposited."""

import torch

import kvgraft
from tests.support import portable_hashes
from tests.support.portable_hashes import COMMITTED, DOCUMENT, FAMILIES, tiny_worker


def run(name, tiny):
    """Yields, for each family so far, whether each of the three checks held. A CPU stands in for a GPU."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    held = {}
    with kvgraft.connect() as registry:
        for family in FAMILIES:
            depositor, reader = tiny_worker(family, registry, device), tiny_worker(family, registry)
            artifact = depositor.deposit([DOCUMENT])
            held[family] = {
                "gives the hashes": portable_hashes.read(depositor, artifact) == COMMITTED[family],
                "a CPU grafts it": portable_hashes.read(reader, artifact) == COMMITTED[family],
                "a CPU replays it": reader.replay(artifact.digest).matches,
            }
            yield held
