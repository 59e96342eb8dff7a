"""The self-check against faults that are planted in a real vLLM."""

import pytest

from tests.support import engines, vllm_models
from tests.support.models import ids

STEP = 128


def test_each_planted_fault_stops_the_graft_and_spoils_no_reply(registry, tmp_path):
    registry.namespaces.set_conversations(True)
    job = {
        "model": vllm_models.save("llama", tmp_path / "model"),
        "options": {
            "kv-cache-memory-bytes": 1 << 26,
            "max-model-len": 1024,
            "dtype": "float32",
            "enforce-eager": True,
        },
        "step": STEP,
        "connector": engines.transfer_config(conversations=True, self_check=True, step=STEP, deadline=60),
    }
    deposited = ids(4 * STEP + 1)
    engines.drive("vllm", job | {"do": "deposit", "prompts": {"rules": [deposited]}})
    found = engines.drive(
        "vllm", job | {"do": "plant faults", "deposited": deposited, "served": ids(4 * STEP + 1, 1)}
    )
    # The fourth request and the seventh are samples, which compute their last step.
    assert found.pop("later") == [count * STEP for count in (0, 4, 4, 3, 4, 4, 3, 0)]
    for kind, by_fault in found.items():
        cold = pytest.approx(by_fault.pop("cold")["scores"], abs=1e-4)
        assert len(by_fault) == 6
        for fault, seen in by_fault.items():
            is_sound = fault == "none"
            assert [reply["scores"] for reply in seen["replies"]] == [cold] * 3, (kind, fault)
            assert [reply["grafted"] for reply in seen["replies"]] == [0, *[4 * STEP * is_sound] * 2], (
                kind,
                fault,
            )
            [drift] = seen["drifts"]
            assert drift < 0.001 if is_sound else drift > 0.5, (kind, fault)
            assert seen["unchecked"]["grafted"] == 4 * STEP
            assert (seen["unchecked"]["scores"] == cold) == is_sound, (kind, fault)
