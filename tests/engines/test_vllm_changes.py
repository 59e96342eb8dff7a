"""vLLM tells its connector nothing of a trainer's new weights, or of a patch."""

import pytest

from tests.support import engines, vllm_models, vllm_releases
from tests.support.models import ids

STEP = 256
EMBEDDINGS, NORM = "model.embed_tokens.weight", "model.layers.0.input_layernorm.weight"


def update(weight, scale, through, reset=False):
    return {"weight": weight, "scale": scale, "through": through, "reset": reset}


def training_job(tmp_path, updates):
    document = ids(2 * STEP)
    return {
        "model": vllm_models.save("llama", tmp_path / "model"),
        "options": {"kv-cache-memory-bytes": 1 << 26, "max-model-len": 2048, "dtype": "float32"},
        "step": STEP,
        "pinned": engines.pinned(STEP),
        "prompts": {"document": [document]},
        "prompt": [document, ids(9, 9)],
        "updates": updates,
    }


def test_nothing_is_grafted_until_the_weights_are_the_fingerprints_again(registry, tmp_path):
    job = training_job(
        tmp_path,
        [
            update(NORM, 1, "apply_model"),
            update(NORM, 2, "apply_model"),
            update(NORM, 3, "apply_model", reset=True),
            update(NORM, 1, "collective_rpc"),
            update(EMBEDDINGS, -1, "collective_rpc"),
            update(NORM, 2, "collective_rpc", reset=True),
            update(EMBEDDINGS, 1, "apply_model"),
            update(NORM, 1, "apply_model", reset=True),
        ],
    )
    [document] = job["prompts"]["document"]

    def drive(action, connector=None):
        given = job | {"do": action, "connector": connector}
        return engines.drive("vllm", given)

    drive("deposit")
    grafting = drive("train", engines.transfer_config(exact=True, step=STEP, deadline=60))
    stock = drive("train")
    assert grafting == stock
    assert [logits == stock[0] for logits in stock] == [True, False, False, True, False, False, False, True]
    [used] = registry.stats()
    assert (used.hits, used.tokens_grafted) == (3, 3 * len(document))
    assert used.prompt_tokens == len(job["updates"]) * (len(document) + 9)
    assert (used.tokens_from_registry, used.tokens_from_memory) == (len(document), 2 * len(document))


@pytest.mark.long
def test_waking_up_does_not_make_new_weights_the_fingerprints(registry, tmp_path, monkeypatch):
    """From 0.33, vLLM repeats its handshake with the connector when it wakes."""
    vllm_releases.use("0.33.0", monkeypatch)
    job = training_job(
        tmp_path, [update(NORM, 1, "apply_model"), update(NORM, 2, "apply_model") | {"wake": True}]
    )
    engines.drive("vllm", job | {"do": "deposit"})
    engines.drive(
        "vllm",
        job | {"do": "train", "connector": engines.transfer_config(exact=True, step=STEP, deadline=60)},
    )
    assert [used.hits for used in registry.stats()] == [1]


def test_a_patched_depositor_signs_under_another_fingerprint(registry, tmp_path):
    job = {
        "do": "deposit",
        "model": vllm_models.save("llama", tmp_path / "model"),
        "options": {"kv-cache-memory-bytes": 1 << 26, "max-model-len": 2048, "dtype": "float32"},
        "step": STEP,
    }
    for name in ("clean", "patched"):
        given = job | {"prompts": {name: [ids(3 * STEP)]}, "patched": name == "patched"}
        engines.drive("vllm", given)
    [clean], [patched] = registry.inspect("clean"), registry.inspect("patched")
    assert patched.fingerprint.differences(clean.fingerprint) == ["edited"]
    assert "RotaryEmbedding.forward" in patched.fingerprint["edited"]
    assert patched.state.steps[-1].parts != clean.state.steps[-1].parts
