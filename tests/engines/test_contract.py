"""What every engine must show. Depositing, grafting and the fresh run each have a process of their own."""

import msgspec
import pytest

from kvgraft.formats import codec
from tests.support import engines, llama_releases
from tests.support.artifacts import chunk_file, flip_bit, key_of, signed
from tests.support.models import ids

STEP = 128
VLLM = {"kv-cache-memory-bytes": 1 << 26, "max-model-len": 1024}
LLAMA_CASES = {
    "llama.cpp-f16": ("llama.cpp", "F16", {"threads": 2, "flash_attention": False}),
    "llama.cpp-f16-flash": ("llama.cpp", "F16", {"threads": 2, "flash_attention": True}),
    "llama.cpp-q8": ("llama.cpp", "Q8_0", {"threads": 1, "flash_attention": False}),
    "llama.cpp-q4-flash": ("llama.cpp", "Q4_0", {"threads": 2, "flash_attention": True}),
}
# Each starts with its release of llama-cpp-python, if it needs one.
CASES = {
    "numpy": (None, "numpy", None, {}),
    "transformers": (None, "transformers", None, {}),
    **{name: (llama_releases.OLDEST, *case) for name, case in LLAMA_CASES.items()},
    **{f"{name}-newest": llama_releases.on_newest(*case) for name, case in LLAMA_CASES.items()},
    "vllm-float32": pytest.param(None, "vllm", None, VLLM | {"dtype": "float32"}, marks=pytest.mark.long),
    "vllm-bfloat16-2-ranks": (None, "vllm", None, VLLM | {"dtype": "bfloat16", "tensor-parallel-size": 2}),
}


def zero_the_state(registry, name):
    """Replace an artifact with one that is signed as well, but has zeros for its last layer's values."""
    connection = registry.connection
    [resolved] = connection.resolver.resolve(name)
    state, steps = resolved.artifact.state, []
    with connection.publisher.upload(registry.namespace) as upload:
        upload.lease(state.tokens.chunks)
        for step in state.steps:
            parts = []
            for part, chunks in zip(state.parts, step.parts, strict=True):
                # Opaque bytes have headers too, and end in the values of 2 heads of 32 in float16.
                size = part.tensors[-1].size(step.tokens) if part.tensors else step.tokens * 128
                content = resolved.source.content(chunks)[:-size] + bytes(size)
                parts.append(upload.send_content([codec.as_bytes(content)], part.width))
            steps.append(msgspec.structs.replace(step, parts=tuple(parts)))
        upload.commit(signed(msgspec.structs.replace(state, steps=tuple(steps)), key_of(registry)))
    registry.remove(resolved.artifact.digest)


@pytest.mark.parametrize(
    ("llama_release", "engine", "kind", "options"), CASES.values(), ids=CASES, indirect=["llama_release"]
)
def test_a_miss_a_partial_hit_and_a_hit_equal_the_engines_own_run(
    registry, model_folder, gguf_file, monkeypatch, llama_release, engine, kind, options
):
    if llama_release == llama_releases.NEWEST and options["flash_attention"]:
        # A unified cache, as kvgraft's is, has a flash kernel of its own, and `llama_cpp.Llama` offers no
        # such cache. The families' tests compare that kernel with llama.cpp's own run.
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    job = {"model": gguf_file(kind) if kind else model_folder, "options": options, "step": STEP}
    job |= {
        "pinned": engines.pinned(STEP),
        "connector": engines.transfer_config(exact=True, step=STEP, deadline=60),
    }
    stored, question = (
        {n: ids(3 * STEP + 40, seed) for seed, n in enumerate(("good", "zeroed", "damaged"))},
        ids(9, 9),
    )
    digests = engines.drive(engine, job | {"do": "deposit", "prompts": {n: [t] for n, t in stored.items()}})
    [good], [damaged] = registry.verify("good"), registry.inspect("damaged")
    assert good.digest == digests["good"] and good.fingerprint["engine"] == engine
    if llama_release:
        assert good.fingerprint["engine_version"] == llama_release
    assert [part.rank for part in good.state.parts] == [*range(options.get("tensor-parallel-size", 1))]
    zero_the_state(registry, "zeroed")
    flip_bit(chunk_file(registry, damaged.state.steps[1].parts[-1][0]))

    whole = 3 * STEP if engine == "vllm" else len(stored["good"])
    cases = {
        "miss": ([ids(300, 7), question], 0),
        "partial": ([stored["good"][: 2 * STEP + 50] + ids(100, 8), question], 2 * STEP),
        "hit": ([stored["good"], question], whole),
        "hit again": ([stored["good"], ids(1, 5)], whole),
        "no more than stored": ([stored["good"][: 3 * STEP]], 2 * STEP),
        # vLLM counts what it was promised. The connector's own count is tested on a server.
        "damaged": ([stored["damaged"], question], whole if engine == "vllm" else STEP),
        "zeroed": ([stored["zeroed"], question], whole),
    }
    job["prompts"] = {name: prompt for name, (prompt, _) in cases.items()}
    grafted, fresh = (engines.drive(engine, job | {"do": action}) for action in ("graft", "fresh"))
    assert {name: grafted[name].pop("grafted") for name in cases} == {
        n: count for n, (_, count) in cases.items()
    }
    assert not any(run.pop("grafted", 0) for run in fresh.values())
    assert grafted.pop("zeroed")["logits"] != fresh.pop("zeroed")["logits"]
    assert grafted == fresh
