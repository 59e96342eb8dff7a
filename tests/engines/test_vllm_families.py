"""Each family of models that stock vLLM runs on the CPU, against vLLM without the connector."""

import secrets
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import engines, servers, vllm_models
from tests.support.artifacts import chunk_file, flip_bit
from tests.support.models import ids

STEP = 256
VISION = {"PYTHONPATH": servers.ROOT / ".engines/vllm/vision"}


def case(family, groups, environment=None, *, marks=pytest.mark.long, name="", **options):
    options = {flag.replace("_", "-"): value for flag, value in options.items()}
    return pytest.param(family, groups, environment or {}, options, id=family + name, marks=marks)


MIXED = ["append 200", "append None"]
CASES = [
    case("llama", ["append None"]),
    case("llama", ["append None"], name="-fp8", kv_cache_dtype="fp8", dtype="bfloat16"),
    case("llama", ["append None"] * 2, name="-2-stages", pipeline_parallel_size=2),
    case("gemma3", MIXED * 2, name="-2-stages", pipeline_parallel_size=2),
    case("llama-one-head", ["append None"] * 2, tensor_parallel_size=2),
    case("qwen3", ["append None"]),
    case("qwen3-moe", ["append None"], dtype="bfloat16"),
    case("mistral", ["append 200"]),
    case("gemma2", MIXED),
    case("gemma3", MIXED),
    case("gemma3", MIXED, {"ASYNC": 1}, name="-async"),
    case("gemma3", MIXED * 2, name="-2-ranks", tensor_parallel_size=2, dtype="bfloat16"),
    case("gemma3", ["append None"], name="-one-group", disable_hybrid_kv_cache_manager=True),
    case("gemma3-multimodal", MIXED, VISION, language_model_only=True),
    case("gemma3-multimodal", MIXED, VISION, name="-images-on"),
    case("gemma4", MIXED, marks=()),
    case("llama4", ["append 384", "append None"]),
    case("lfm2", ["append None", "snapshot None"], dtype="bfloat16"),
    case("qwen3-next", ["append None", "snapshot None"], dtype="bfloat16"),
    case("mamba2", ["snapshot None"], dtype="bfloat16"),
]


@pytest.mark.parametrize(("family", "groups", "environment", "options"), CASES)
def test_misses_hits_and_damage_give_vllms_own_logits(
    registry, tmp_path, family, groups, environment, options
):
    if options.get("kv-cache-dtype") == "fp8" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("vLLM's FP8 cache needs AVX-512 on a CPU")
    job = {
        "model": vllm_models.save(family, tmp_path / "model"),
        "options": {"kv-cache-memory-bytes": 1 << 26, "max-model-len": 2048, "dtype": "float32"} | options,
        "step": STEP,
        "replay": ["good"],
        "pinned": engines.pinned(STEP),
        "connector": engines.transfer_config(exact=True, self_check=True, step=STEP, deadline=60),
    }
    if options.keys() & {"tensor-parallel-size", "pipeline-parallel-size"}:
        environment = environment | engines.ALL_PROCESSES
    good, damaged, question = ids(5 * STEP + 40), ids(3 * STEP, 1), ids(9, 9)
    engines.drive(
        "vllm", job | {"do": "deposit", "prompts": {"good": [good], "damaged": [damaged]}}, **environment
    )
    [stored], [broken] = registry.verify("good"), registry.inspect("damaged")
    parts = stored.state.parts
    assert sorted(f"{part.mode} {part.window}" for part in parts) == sorted(groups)
    flip_bit(chunk_file(registry, broken.state.steps[-1].parts[-1][0]))

    # Only the last two steps are restore points, and a window of 200 is all in the step before each.
    plain = {*groups} == {"append None"}
    assert plain == all(chunks for step in stored.state.steps for chunks in step.parts)
    cases = {
        "miss": (ids(600, 7), 0),
        "partial": (good[: 4 * STEP + 50] + ids(300, 8), 4 * STEP),
        "before any restore point": (good[: STEP + 50], STEP * plain),
        "past the window": (good + question, 5 * STEP),
        "again": (good + ids(400, 5), 5 * STEP),
        # Where it keeps part of a load, vLLM counts all that it was promised.
        "damaged": (damaged + question, 3 * STEP * plain),
    }
    job["prompts"] = {name: [prompt] for name, (prompt, _) in cases.items()}
    job["check_with"] = [good + question]
    grafted = engines.drive("vllm", job | {"do": "graft"}, **environment)
    baseline = {"do": "fresh"}
    if "pipeline-parallel-size" in options:  # Eager vLLM runs no stages on a CPU without kvgraft's warm-up.
        baseline = {
            "do": "graft",
            "check_with": None,
            "connector": engines.transfer_config(namespace="empty"),
        }
    fresh = engines.drive("vllm", job | baseline, **environment)
    assert {name: grafted[name].pop("grafted") for name in cases} == {n: c for n, (_, c) in cases.items()}
    assert not any(fresh[name].pop("grafted") for name in cases)
    assert (
        fresh["miss"]["capacity"] and grafted == fresh
    )  # With each, the number of tokens that the server's cache has room for.
    assert len({fresh[name]["logits"] for name in cases}) == len(cases)


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma4", "qwen3-next"])
def test_a_server_that_batches_and_has_its_own_prefix_cache(registry, tmp_path, family):
    config = {"model": vllm_models.save(family, tmp_path / "model"), "kv-cache-memory-bytes": 1 << 26}
    config |= {"max-model-len": 4096, "enforce-eager": True, "enable-prefix-caching": True}
    config |= {"dtype": "float32" if family == "gemma4" else "bfloat16"}
    good, damaged = ids(6 * STEP), ids(3 * STEP, 1)
    job = {"do": "deposit", "model": None, "options": config, "step": STEP}
    engines.drive("vllm", job | {"prompts": {"good": [good], "damaged": [damaged]}})
    flip_bit(chunk_file(registry, registry.inspect("damaged")[0].state.steps[-1].parts[-1][0]))
    config["kv-transfer-config"] = engines.transfer_config(deadline=60, self_check=True)
    with engines.VllmServer(
        tmp_path / "vllm", config, VLLM_SERVER_DEV_MODE="1", **engines.ALL_PROCESSES
    ) as server:

        def scores(prompt, **options):
            reply = server.complete(prompt, logprobs=5, **options)
            return sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())

        def compare(*prompts):
            """Against the same server, where both caches are passed by. Returns the new counts."""
            before = Counter(server.counts())
            with ThreadPoolExecutor(len(prompts)) as threads:
                replies = list(threads.map(scores, prompts))
            counts = Counter(server.counts()) - before
            for prompt, reply in zip(prompts, replies, strict=True):
                cold = scores(prompt, cache_salt=secrets.token_hex(), prompt_logprobs=0)
                assert reply == pytest.approx(cold, abs=1e-3 if family == "gemma4" else 0.05)
            return counts

        assert compare(good + ids(40, 2))["bypasses:self_check"] == 1
        servers.wait_until(lambda: server.complete([5]) and server.counts()["checks:passed"])
        servers.wait_until(lambda: server.post("/reset_prefix_cache").get("success", True))
        assert not compare(good[: 2 * STEP] + ids(20, 2))["hits"]
        # One token, since a tiny recurrent layer would soon forget wrong state.
        counts = compare(*(good + ids(1, seed) for seed in range(4)), ids(500, 3))
        # The first two steps were in vLLM's own cache. Those that come late find all of them there.
        assert counts["hits"] and counts["grafted_tokens"] == counts["hits"] * 4 * STEP
        counts = compare(damaged + ids(9, 4))
        assert (counts["misses:damaged"], counts["grafted_tokens"]) == (1, 0)

        server.post("/collective_rpc", method="reload_weights")
        for seed in (5, 6):
            server.post("/reset_prefix_cache")
            counts = compare(good + ids(9, seed))
            assert counts == {"misses:another fingerprint": 1}
        assert "restart vLLM to graft again" in server.log.read_text()
