"""A portable model's logits are a function of its weights and its tokens alone."""

import copy
import json
import subprocess
import sys
import threading

import peft
import pytest
import torch
import transformers

import kvgraft
from benchmarks import portable_sweep
from kvgraft_worker import Worker
from kvgraft_worker.base.engine import CutsFreely
from kvgraft_worker.engines.portable import cpu
from kvgraft_worker.engines.transformers.portable import engine, families
from tests.support import architectures, devices, portable_hashes
from tests.support.models import STEP, as_bytes, count_tokens, ids, reference, tiny
from tests.support.portable import threads
from tests.support.portable_hashes import COMMITTED, DOCUMENT, FAMILIES, QUESTION, outcome, tiny_worker
from tests.support.servers import ROOT


def portable(model, registry, step=STEP):
    return Worker.from_transformers(model, registry=registry, step=step, portable=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_committed_hashes_for_any_cut(registry, family):
    worker = tiny_worker(family, registry)
    assert outcome(worker) == COMMITTED[family]
    assert not {"engine_version", "torch", "threads", "device"} & worker.fingerprint.keys()
    assert isinstance(worker.core.runner.open(1), CutsFreely)

    whole = DOCUMENT + QUESTION
    for cuts in ([157], [1, 23, 24, 25, 127, 128, 129, 157], [140, *range(141, 158)]):
        with worker.core.runner.working():
            context = worker.core.runner.engine.open(len(whole), stock=True)
            logits = [context.run(whole[start:end]) for start, end in zip([0, *cuts], cuts, strict=False)]
        assert logits[-1].digest().hex == COMMITTED[family]["logits"], cuts


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_close_to_stock_float32(registry, family):
    model = families.listed()[family].tiny_model().float()
    model.set_attn_implementation("eager")  # The others leave out Gemma 2's soft cap.
    found = portable(model, registry).prefill([DOCUMENT]).logits
    torch.testing.assert_close(found, reference(model, [DOCUMENT])[0], rtol=0, atol=2e-3)


@pytest.mark.parametrize("instructions", cpu.instruction_sets())
@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_any_instruction_set_and_thread_count_gives_them(registry, monkeypatch, instructions, count):
    monkeypatch.setenv("KVGRAFT_INSTRUCTIONS", instructions)
    with threads(count):
        assert outcome(tiny_worker("gpt_oss", registry)) == COMMITTED["gpt_oss"]


@pytest.mark.slow
def test_torchs_scalar_code_gives_them_too(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    code = """
import json, kvgraft
from tests.support.portable_hashes import FAMILIES, outcome, tiny_worker
print(json.dumps({name: outcome(tiny_worker(name, kvgraft.connect())) for name in FAMILIES}))
"""
    printed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout
    assert json.loads(printed) == {name: COMMITTED[name] for name in FAMILIES}


@pytest.mark.slow
def test_smollm2_gives_its_committed_hashes_in_half_the_bytes(registry):
    worker = portable_hashes.real_worker(registry)
    assert outcome(worker) == COMMITTED[portable_hashes.REAL_MODEL]
    assert {weight.dtype for weight in worker.core.runner.engine.model.parameters()} == {torch.bfloat16}
    assert worker.deposit([DOCUMENT]).size == len(DOCUMENT) * (30 * 2 * 3 * 64 * 2 + 4)


def test_a_devices_route_gives_them(registry, monkeypatch):
    device = devices.simulate(monkeypatch, engine_class=engine.PortableEngine)
    assert outcome(tiny_worker("gemma3_text", registry)) == COMMITTED["gemma3_text"]
    assert device.counts["uploads"] and device.counts["downloads"]


def test_a_programs_flags_and_autocast_change_nothing_and_its_random_numbers_are_left_alone(registry):
    engine._hash_here.cache_clear()
    before = torch.get_rng_state()
    torch.set_flush_denormal(True)
    try:
        with torch.autocast("cpu"):
            assert outcome(tiny_worker("llama", registry)) == COMMITTED["llama"]
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("architecture", ["gpt2", "deepseek-v3", "lfm2", "qwen3-next"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_unlisted_family_grafts_exactly_and_keeps_the_version_of_transformers(
    registry, architecture, dtype
):
    model = tiny(architecture, dtype)
    portable(model, registry).deposit([DOCUMENT])
    with threads(3):
        reader = portable(copy.deepcopy(model), registry)
        grafted, fresh = (reader.prefill([DOCUMENT, QUESTION], fresh=fresh) for fresh in (False, True))
    assert (grafted.grafted, grafted.logits_sha256) == (len(DOCUMENT), fresh.logits_sha256)
    assert reader.fingerprint["engine_version"] == transformers.__version__


def test_a_transformers_that_computes_a_family_otherwise_puts_its_version_in(registry, monkeypatch):
    listed = families.listed()["llama"]
    other = families.Family("llama", listed.tiny_config, listed.defaults, "another hash")
    monkeypatch.setitem(families.listed(), "llama", other)
    with pytest.warns(kvgraft.KvgraftWarning, match="tiny llama model as expected .it gives another hash"):
        assert tiny_worker("llama", registry).fingerprint["engine_version"] == transformers.__version__


def test_a_passing_failure_of_the_tiny_model_is_not_remembered(registry, monkeypatch):
    engine._hash_here.cache_clear()
    with monkeypatch.context() as patch, pytest.warns(kvgraft.KvgraftWarning, match="ZeroDivisionError"):
        patch.setattr(families, "hash_of_probe", lambda _: 1 / 0)
        tiny_worker("llama", registry)
    assert tiny_worker("llama", registry).fingerprint.digest.hex == COMMITTED["llama"]["fingerprint"]


def test_a_device_that_misses_the_hash_which_the_cpu_gives_is_refused(monkeypatch):
    monkeypatch.setattr(engine, "_hash_here", lambda family, device: family.hash * (device.type == "cpu"))
    with pytest.raises(kvgraft.UnsupportedModel, match="cuda:0 does not give portable-1's bytes"):
        engine._is_computed_as_listed(families.listed()["llama"], torch.device("cuda:0"))


def test_a_table_that_is_a_plain_attribute_is_in_the_fingerprint(registry):
    config = architectures.tiny_config("trocr")
    config.use_learned_position_embeddings = False
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    before = portable(model, registry).fingerprint
    model.model.decoder.embed_positions.weights[900, 0] += 2**-20  # As another machine's sine might.
    assert portable(model, registry).fingerprint.differences(before) == ["tables"]


def test_a_hook_gets_its_own_module_and_torchs_own_functions_and_a_lock_is_shared(registry):
    model, seen = families.listed()["llama"].tiny_model(), []
    model.lock = threading.Lock()
    model.model.norm.register_forward_hook(lambda module, given, output: seen.append((module, output.std())))
    assert outcome(portable(model, registry)) == COMMITTED["llama"]
    assert {module for module, _ in seen} == {model.model.norm}


def test_a_name_that_only_some_versions_know_is_harmless_only_with_its_default(registry, monkeypatch):
    listed = families.listed()["llama"]
    earlier = {name: value for name, value in listed.defaults.items() if name != "mlp_bias"} | {"dropped": 7}
    monkeypatch.setitem(
        families.listed(), "llama", families.Family("llama", listed.tiny_config, earlier, listed.hash)
    )

    def fingerprint(**changes):
        return portable(tiny(**changes), registry).fingerprint

    assert fingerprint(dropped=7) == fingerprint() and "engine_version" not in fingerprint()
    assert "engine_version" in fingerprint(dropped=5) and "engine_version" in fingerprint(mlp_bias=True)


def test_the_fingerprint_has_the_configs_values_but_not_how_the_model_was_loaded(registry):
    def fingerprint(**changes):
        return portable(tiny("mistral", torch.bfloat16, **changes), registry).fingerprint

    plain = fingerprint()
    assert fingerprint(attention="eager") == plain
    assert fingerprint(sliding_window=900).differences(fingerprint(sliding_window=901)) == [
        "config.sliding_window"
    ]
    assert fingerprint(a_later_setting=3).differences(plain) == ["config.a_later_setting"]
    # This rounds the rotary frequencies too, which portable arithmetic computes again.
    assert portable(tiny("mistral", torch.bfloat16).to(torch.bfloat16), registry).fingerprint == plain


def test_the_programs_model_is_left_as_it_was_and_a_change_to_it_is_followed(registry):
    model = tiny("gemma3")
    stock = as_bytes(reference(model, [DOCUMENT])[0])
    worker = portable(model, registry)
    worker.deposit([DOCUMENT])
    assert as_bytes(reference(model, [DOCUMENT])[0]) == stock
    before = worker.prefill([DOCUMENT, QUESTION])
    model.model.norm.weight.data[3] += 1
    after = worker.prefill([DOCUMENT, QUESTION])
    assert (before.grafted, after.grafted) == (
        len(DOCUMENT),
        0,
    ) and before.logits_sha256 != after.logits_sha256


def test_a_table_that_the_program_has_edited_is_used_and_is_in_the_fingerprint(registry):
    model = tiny()
    worker = portable(model, registry)
    before = worker.fingerprint
    model.model.rotary_emb.inv_freq /= 4
    assert worker.fingerprint.differences(before) == ["tables"]
    torch.testing.assert_close(
        worker.prefill([DOCUMENT]).logits, reference(model, [DOCUMENT])[0], rtol=0, atol=1e-4
    )


def test_an_adapter_is_computed_portably(registry):
    model = peft.get_peft_model(
        tiny(), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    ).eval()
    worker = portable(model, registry)
    found = worker.prefill([DOCUMENT]).logits
    torch.testing.assert_close(found, reference(model, [DOCUMENT])[0], rtol=0, atol=1e-4)
    with model.disable_adapter():
        assert as_bytes(worker.prefill([DOCUMENT]).logits) == as_bytes(
            portable(tiny(), registry).prefill([DOCUMENT]).logits
        )


def test_an_edited_model_is_refused_at_every_call_until_the_edit_is_undone(registry):
    model = tiny()
    worker = portable(model, registry)
    scaling = model.model.layers[1].self_attn.scaling
    model.model.layers[1].self_attn.scaling = 2.0
    for _ in range(2):
        with pytest.raises(kvgraft.UnsupportedModel, match="only a stock model.*scaling"):
            worker.deposit([DOCUMENT])
    model.model.layers[1].self_attn.scaling = scaling
    assert worker.deposit([DOCUMENT]).tokens == len(DOCUMENT)


def test_an_operator_that_is_not_defined_is_named(registry):
    with pytest.raises(kvgraft.UnsupportedModel, match="portable arithmetic has no mish"):
        portable(tiny(hidden_act="mish"), registry)


def test_state_that_is_not_finite_is_refused_and_nothing_is_signed(registry):
    model = tiny()
    model.model.embed_tokens.weight.data[319] = torch.inf
    worker = portable(model, registry, step=4)
    with pytest.raises(kvgraft.UnsupportedModel, match="state is NaN or infinite"):
        worker.deposit([[319, *QUESTION]])
    assert not list(registry.artifacts())


def test_short_steps_share_a_pass(registry):
    model = tiny()
    passes = count_tokens(model)
    worker = portable(model, registry)
    passes.clear()
    artifact = worker.deposit([ids(40), ids(3), ids(400)])
    assert len(artifact.state.steps) == 29 and passes == [379, 64]


def test_stock_generate_goes_on_from_the_cache(registry):
    model = tiny("gemma3", torch.bfloat16)
    worker = portable(model, registry)
    result = worker.prefill([DOCUMENT])
    reply = model.generate(**result.generate_arguments(), max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert reply[0, : len(DOCUMENT)].tolist() == DOCUMENT and reply.shape[1] > len(DOCUMENT) + 2


@pytest.mark.long
def test_every_architecture_is_portable_or_refused_by_name():
    results = portable_sweep.run()
    assert {kind: found for kind, found in results.items() if found[0] not in portable_sweep.SOUND} == {}
    assert [verdict for verdict, _ in results.values()].count("portable") >= 0.7 * len(results)
