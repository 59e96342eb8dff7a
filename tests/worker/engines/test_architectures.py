"""Layers of every kind, multimodal checkpoints loaded by name, and how a file lays its weights out."""

import pytest
import safetensors.torch
import torch
import transformers

import kvgraft
from benchmarks import sweep
from kvgraft.formats import fingerprint
from kvgraft_worker import Worker
from tests.support import architectures
from tests.support.devices import simulate
from tests.support.models import STEP, assert_exact, ids, tiny, tiny_tokenizer

DOCUMENT, QUESTION = ids(50), ids(7, seed=1)
PROMPT = [DOCUMENT, QUESTION]


@pytest.mark.parametrize("kind", ["falcon_h1", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "dory"])
def test_hybrid_compressed_and_indexed_layers_graft_exactly(kind, tmp_path):
    assert sweep.verdict(lambda: architectures.tiny_model(kind), tmp_path) == ("exact", "")


@pytest.mark.parametrize("kind", ["falcon_h1", "deepseek_v4"])
def test_they_do_so_in_bfloat16_through_a_device(kind, tmp_path, monkeypatch):
    device = simulate(monkeypatch)
    assert sweep.verdict(lambda: architectures.tiny_model(kind, dtype=torch.bfloat16), tmp_path) == (
        "exact",
        "",
    )
    assert device.counts


def test_compressed_rows_are_exact_wherever_a_segment_ends(make_worker):
    model = architectures.tiny_model("deepseek_v4")
    worker, segments = make_worker(model), [ids(length, seed=length) for length in (1, 2, 1, 7, 1, 17, 3, 4)]
    digest = worker.deposit(segments).digest
    for count in range(1, len(segments) + 1):
        prompt = [*segments[:count], QUESTION]
        assert_exact(worker.prefill(prompt), model, prompt, grafted=sum(map(len, segments[:count])))
    assert worker.replay(digest).matches


@pytest.mark.parametrize("kind", ["blt", "xlm", "prophetnet", "rwkv"])
def test_what_stock_cannot_run_in_steps_is_refused(kind, tmp_path):
    assert sweep.verdict(lambda: architectures.tiny_model(kind), tmp_path)[0] == "not run by stock"


def test_a_model_with_state_in_its_modules_is_refused(tmp_path):
    verdict, why = sweep.verdict(lambda: architectures.tiny_model("recurrent_gemma"), tmp_path)
    assert verdict == "refused" and "state outside its cache" in why


@pytest.mark.long
def test_every_causal_architecture_is_exact_or_refused():
    verdicts = [verdict for verdict, _ in sweep.run().values()]
    assert not {"inexact", "crashed"} & {*verdicts} and verdicts.count("not built") < 8
    assert verdicts.count("exact") >= 0.97 * (verdicts.count("exact") + verdicts.count("refused"))


@pytest.mark.parametrize("kind", architectures.MULTIMODAL)
def test_a_multimodal_checkpoint_grafts_text_by_name(kind, cli, tmp_path):
    auto = transformers.AutoModelForImageTextToText
    saved = architectures.tiny_model(kind, auto, torch.bfloat16)
    assert any("vision" in name or "visual" in name for name, _ in saved.named_parameters())
    saved.save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    (tmp_path / "doc.txt").write_text("Be on time. " * 6)
    assert cli("deposit", "doc.txt", "--model", "model", "--step", STEP, "-t", "doc").code == 0
    worker, stock = (
        Worker.from_pretrained("model", step=STEP),
        auto.from_pretrained("model", dtype=torch.float32),
    )
    prompt = [*worker.chat([{"role": "system", "content": ("Be on time. " * 6).strip()}]), QUESTION]
    assert_exact(worker.prefill(prompt), stock, prompt, grafted=len(prompt[0]))


def test_a_model_that_writes_no_text_is_refused_by_name():
    transformers.ViTConfig().save_pretrained("vit")
    tiny_tokenizer().save_pretrained("vit")
    with pytest.raises(kvgraft.UnsupportedModel, match="vit model is not a causal"):
        Worker.from_pretrained("vit")


def test_aligned_weights_match_whatever_their_files_header(cli, make_worker, tmp_path):
    offsets = set()
    for padding in (0, 8, 24):
        folder = tmp_path / f"model{padding}"
        tiny().save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        metadata = {"format": "pt", "note": "x" * padding}
        safetensors.torch.save_file(tiny().state_dict(), folder / "model.safetensors", metadata)
        mapped = Worker.from_pretrained(folder, step=STEP).core.runner.engine.model
        offsets.add(mapped.lm_head.weight.data_ptr() % 64)
        aligned = Worker.from_pretrained(folder, step=STEP, align_weights=True)
        assert not any(tensor.data_ptr() % 64 for tensor in aligned.core.runner.engine.model.parameters())
        aligned.deposit([DOCUMENT], "doc")
        assert aligned.fingerprint == make_worker(tiny()).fingerprint
        assert_exact(
            Worker.from_transformers(mapped, step=STEP, align_weights=True).prefill(PROMPT),
            tiny(),
            PROMPT,
            grafted=50,
        )
    assert len(offsets) == 3
    assert "--align-weights --" in cli("inspect", "doc").out.replace("\n", " --")
    flags = ("--model", folder, "--step", STEP, "--align-weights", "--json")
    assert cli("fingerprint", *flags).json["digest"] == aligned.fingerprint.digest


def test_a_miss_by_the_canary_alone_names_alignment():
    mine = {"engine": "transformers", "device": "cpu", "canary": "a"}
    pair = kvgraft.Fingerprint(mine | {"canary": "b"}), kvgraft.Fingerprint(mine)
    for said in (fingerprint.summarise_mismatch(*pair), str(fingerprint.mismatch("doc", *pair))):
        assert "alignment" in said and "--align-weights" in said
