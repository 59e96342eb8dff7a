"""Today's workers and registries, beside those of the released version."""

import pytest
import torch
import transformers

import kvgraft
from kvgraft_worker import Worker
from tests.support import architectures, released
from tests.support.models import ARCHITECTURES, STEP, assert_exact, ids, tiny

pytestmark = pytest.mark.slow

DOCUMENT, QUESTION = ids(200), ids(7, seed=1)
WINDOWS = ("mistral", "gemma3", "gemma4")
CASES = [(name, "float32", None) for name in ARCHITECTURES]
CASES += [("llama", "bfloat16", None), ("qwen3-next", "float16", None), ("gemma4", "bfloat16", "eager")]

PRELUDE = """
import json, torch, kvgraft, warnings
from kvgraft_worker import Worker
from tests.support.models import ids, tiny
warnings.simplefilter("error", kvgraft.KvgraftWarning)
def worker(name, dtype="float32", attention=None):
    return Worker.from_transformers(tiny(name, getattr(torch, dtype), attention=attention), step=16)
"""


def test_what_it_deposited_has_todays_fingerprint_and_grafts(release, registry, tmp_path):
    code = f"print(json.dumps([worker(*case).deposit([ids(200)]).digest for case in {CASES}]))"
    for (name, dtype, attention), digest in zip(CASES, released.run(release, PRELUDE + code), strict=True):
        model = tiny(name, getattr(torch, dtype), attention=attention)
        worker = Worker.from_transformers(model, registry=registry, step=STEP)
        assert worker.fingerprint == registry.inspect(digest)[0].fingerprint
        assert_exact(worker.prefill([DOCUMENT, QUESTION]), model, [DOCUMENT, QUESTION], grafted=200)
        assert worker.replay(digest).matches
        anew = Worker.from_transformers(model, registry=kvgraft.connect(tmp_path / "new"), step=STEP)
        assert (anew.deposit([DOCUMENT]).digest == digest) == (name not in WINDOWS)


def test_a_model_that_is_now_given_its_positions_keeps_its_fingerprint_and_a_home_is_shared(
    release, registry
):
    auto = transformers.AutoModelForImageTextToText
    architectures.tiny_model("qwen2_5_vl", auto).save_pretrained("qwen")
    worker = Worker.from_transformers(auto.from_pretrained("qwen"), registry=registry, step=STEP)
    digest, revoked = worker.deposit([DOCUMENT]).digest, kvgraft.Keys("other").own().key
    code = f"""
from transformers import AutoModelForImageTextToText as auto
from kvgraft_cli.main import run
theirs = Worker.from_transformers(auto.from_pretrained("qwen"), step=16)
found = [theirs.prefill([ids(200), [5]]).grafted, theirs.deposit([ids(200)]).digest]
with contextlib.redirect_stdout(None):
    found.append(run(["key", "revoke", "{revoked}"]))
print(json.dumps(found))
"""
    assert released.run(release, PRELUDE + "import contextlib" + code) == [200, digest, 0]
    known = registry._connection.log.known()
    assert known.notices.revoked == {revoked} and not known.damage
    assert worker.prefill([DOCUMENT, QUESTION]).grafted == 200


def test_it_misses_format_2_cleanly_and_by_name_is_told_to_upgrade(release, serve, home):
    replica = serve("--no-auth")
    for address in (replica.address, home / "registry"):
        for name, document in (("llama", ids(200, 1)), ("gemma3", DOCUMENT)):
            Worker.from_transformers(tiny(name), registry=kvgraft.connect(address), step=STEP).deposit(
                [document], name
            )
    code = f"""
import os
found = []
for os.environ["KVGRAFT_REGISTRY"] in {[replica.address, str(home / "registry")]}:
    gemma = worker("gemma3")
    try:
        gemma.prefill([[5]], context="gemma3")
    except kvgraft.KvgraftError as error:
        hit, miss = worker("llama").prefill([ids(200, 1), [5]]), gemma.prefill([ids(200), [5]])
        found.append([hit.grafted, miss.grafted, miss.miss_reason.kind, "upgrade kvgraft" in str(error)])
print(json.dumps(found))
"""
    assert released.run(release, PRELUDE + code) == [[200, 0, "nothing stored", True]] * 2


def test_its_registry_gets_format_1_from_todays_worker(release, serve):
    model = tiny("gemma3")
    worker = Worker.from_transformers(
        model, registry=kvgraft.connect(serve("--no-auth", **release).address), step=STEP
    )
    assert worker.deposit([DOCUMENT]).state.format == 1
    assert_exact(worker.prefill([DOCUMENT[:80], QUESTION]), model, [DOCUMENT[:80], QUESTION], grafted=80)
