"""The tiny config of each listed family.

`python -m tests.support.portable_families` adds to families.json those that it lacks. An entry that is there
never changes, since fingerprints rest on it.
"""

import json

import torch
import transformers

from kvgraft_worker.engines.torch import configuration
from kvgraft_worker.engines.transformers.portable import engine, families

_SIZES = dict(
    vocab_size=320, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=1024, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
_MIXED = dict(_SIZES, sliding_window=24, layer_types=["sliding_attention", "full_attention"])
_SCALED = dict(rope_theta=10_000.0, factor=16.0, original_max_position_embeddings=64)
_GEMMA3 = dict(
    _MIXED,
    head_dim=32,
    query_pre_attn_scalar=24,
    rope_parameters=dict(
        full_attention=dict(rope_type="linear", rope_theta=1e6, factor=8.0),
        sliding_attention=dict(rope_type="default", rope_theta=1e4),
    ),
)
_GEMMA4 = dict(
    _MIXED, head_dim=32, global_head_dim=64, num_hidden_layers=4, layer_types=_MIXED["layer_types"] * 2,
    num_kv_shared_layers=2, vocab_size_per_layer_input=320, hidden_size_per_layer_input=8,
    final_logit_softcapping=30.0, enable_moe_block=True, num_experts=4, top_k_experts=2,
    moe_intermediate_size=32,
)  # fmt: skip
_SIGLIP = dict(
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    image_size=28,
    patch_size=14,
)

TINY_CONFIGS = {
    "llama": dict(
        _SIZES,
        head_dim=32,
        rope_parameters=dict(_SCALED, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    ),
    "mistral": dict(_SIZES, head_dim=32, sliding_window=24),
    "qwen2": dict(_MIXED, use_sliding_window=True),
    "qwen3": dict(_MIXED, head_dim=32, use_sliding_window=True,
        rope_parameters=dict(_SCALED, rope_type="yarn")),
    "qwen3_moe": dict(
        _SIZES, head_dim=32, use_sliding_window=True, sliding_window=24, num_experts=4, num_experts_per_tok=2,
        moe_intermediate_size=32, norm_topk_prob=True,
    ),
    "phi3": dict(_SIZES, sliding_window=24, partial_rotary_factor=0.75),
    "gpt_oss": dict(
        _MIXED, head_dim=32, num_local_experts=4, num_experts_per_tok=2,
        rope_parameters=dict(_SCALED, rope_type="yarn", beta_fast=32.0, beta_slow=1.0, truncate=False),
    ),
    "gemma2": dict(_MIXED, head_dim=32, query_pre_attn_scalar=24, attn_logit_softcapping=5.0),
    "gemma3_text": _GEMMA3,
    "gemma3": dict(text_config=_GEMMA3, vision_config=_SIGLIP, mm_tokens_per_image=4),
    "gemma4_text": _GEMMA4,
    "gemma4": dict(text_config=_GEMMA4),
}  # fmt: skip


def entry(model_type, tiny_config):
    text = transformers.AutoConfig.for_model(model_type).get_text_config(decoder=True)
    defaults = {
        name: value for name, value in text.to_dict().items() if configuration.affects_computing(name)
    }
    family = families.Family(model_type, tiny_config, defaults, "")
    return dict(
        tiny_config=tiny_config,
        defaults=defaults,
        hash=engine.hash_of_tiny_model(family, torch.device("cpu")),
    )


if __name__ == "__main__":
    listed = json.loads(families.LISTED.read_text())
    listed |= {name: entry(name, config) for name, config in TINY_CONFIGS.items() if name not in listed}
    lines = [f" {json.dumps(name)}: {json.dumps(fields)}" for name, fields in listed.items()]
    families.LISTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
