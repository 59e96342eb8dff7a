"""Tiny random-weight checkpoints in shapes that vLLM's CPU kernels take."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import tiny, tiny_tokenizer

_LONG = dict(max_position_embeddings=4096)
_MIXED = dict(
    head_dim=32,
    sliding_window=200,
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
FAMILIES = {
    "llama": ("llama", {}),
    "llama-one-head": ("llama", dict(num_key_value_heads=1)),
    "qwen3": ("qwen3", {}),
    "qwen3-moe": ("qwen3_moe", dict(head_dim=32, **_EXPERTS)),
    "mistral": ("mistral", dict(sliding_window=200)),
    "gemma2": ("gemma2", _MIXED | dict(attn_logit_softcapping=None)),
    "gemma3": ("gemma3", _MIXED),
    "gemma4": ("gemma4", _MIXED),
    "llama4": ("llama4_text", dict(
        head_dim=32, num_hidden_layers=2, no_rope_layers=[1, 0], attention_chunk_size=384, moe_layers=[],
        interleave_moe_layer_step=0, intermediate_size_mlp=96, num_local_experts=2,
    )),
    "lfm2": ("lfm2", dict(
        num_hidden_layers=2, layer_types=["conv", "full_attention"], conv_dim=64, block_dim=64,
        block_ff_dim=96, num_attention_heads=2,
    )),
    "qwen3-next": ("qwen3-next", dict(
        num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], head_dim=64,
        linear_key_head_dim=64, linear_value_head_dim=64, linear_num_key_heads=1, linear_num_value_heads=2,
    )),
    "mamba2": ("mamba2", dict(num_heads=4, head_dim=32, state_size=16, n_groups=1, intermediate_size=128)),
}  # fmt: skip


def _add_vision(model, tokenizer, folder):
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer.add_special_tokens({"extra_special_tokens": [*marks.values()]})
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"extra_special_tokens": marks}))
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 28, "width": 28}}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 4}))
    vision = dict(hidden_size=64, num_hidden_layers=1, num_attention_heads=1, image_size=28, patch_size=14)
    config = transformers.Gemma3Config(
        text_config=model.config.to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    as_published = {
        name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in saved.items()
    }
    save_file({name: tensor.clone() for name, tensor in as_published.items()}, folder / "model.safetensors")


def save(family, folder):
    architecture, changes = FAMILIES[family.removesuffix("-multimodal")]
    model, tokenizer = tiny(architecture, **_LONG | changes), tiny_tokenizer()
    if family.endswith("-multimodal"):
        _add_vision(model, tokenizer, folder)
    else:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def save_eagle(folder, seed=1):
    """An EAGLE draft for the `llama` family: one layer, fed by a projection of an embedding and a state."""
    draft = tiny("llama", seed=seed, num_hidden_layers=1, **_LONG)
    width = draft.config.hidden_size
    weights = draft.model.state_dict() | {"fc.weight": torch.randn(width, 2 * width) * 0.1}
    del weights["layers.0.input_layernorm.weight"], weights["norm.weight"]
    draft.config.architectures = ["LlamaForCausalLM"]
    draft.config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    return str(folder)
