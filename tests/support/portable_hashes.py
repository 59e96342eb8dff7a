"""What every machine must compute: each listed family's tiny model, and SmolLM2-135M.

`python -m tests.support.portable_hashes` adds to portable_hashes.json what it lacks. A hash there never
changes: if one fails, a machine computes other bytes, or users' stored state has stopped matching.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import kvgraft
from kvgraft_worker import Worker
from kvgraft_worker.engines.transformers.portable import families
from tests.support.models import STEP

FILE = Path(__file__).with_suffix(".json")
COMMITTED = json.loads(FILE.read_text())
FAMILIES = list(families.listed())
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def tokens(count, label):
    return [4 + byte for byte in hashlib.shake_256(label.encode()).digest(count)]


DOCUMENT, QUESTION = tokens(150, "document"), tokens(7, "question")


def tiny_worker(family, registry, device="cpu", step=STEP):
    model = families.listed()[family].tiny_model().to(device)
    return Worker.from_transformers(model, registry=registry, step=step, portable=True)


def real_worker(registry, device="cpu"):
    return Worker.from_pretrained(
        REAL_MODEL, revision=REAL_REVISION, registry=registry, device=device, portable=True
    )


def read(worker, artifact):
    """The outcome of grafting a deposit of the document, and sampling a reply after it."""
    reply = worker.generate([DOCUMENT, QUESTION], max_new_tokens=12, temperature=0.9, top_p=0.95, seed=7)
    assert (reply.grafted, reply.artifact) == (len(DOCUMENT), artifact.digest), reply.miss_reason
    chunks = [chunk.digest.raw for step in artifact.state.steps for part in step.parts for chunk in part]
    return {
        "fingerprint": worker.fingerprint.digest.hex,
        "state": hashlib.sha256(b"".join(chunks)).hexdigest(),
        "logits": reply.logits_sha256,
        "reply": reply.token_ids,
    }


def outcome(worker):
    return read(worker, worker.deposit([DOCUMENT]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, kvgraft.connect(home=home) as registry:
        for name in [name for name in (*FAMILIES, REAL_MODEL) if name not in COMMITTED]:
            COMMITTED[name] = outcome(
                real_worker(registry) if name == REAL_MODEL else tiny_worker(name, registry)
            )
    lines = [f" {json.dumps(name)}: {json.dumps(found)}" for name, found in COMMITTED.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
