"""A tiny random-weight model of any architecture in transformers, made by shrinking its default config."""

import dataclasses
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support.models import VOCABULARY

LAYERS, WINDOW, MOST_PARAMETERS = 4, 24, 60_000_000
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_vl", "qwen2_5_vl")

# Each value, and the names that architectures have for it.
_SIZES = (
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim embed_dim "
         "out_hidden_size lru_width attention_hidden_size "
         "adapter_in_dim adapter_out_dim adapter_input_size adapter_output_size"),
    (96, "intermediate_size ffn_dim d_ff n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff "
         "intermediate_size_mlp dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank "
         "q_lora_rank o_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
        "index_n_heads linear_num_value_heads num_experts num_local_experts n_routed_experts "
        "moe_num_experts"),
    (2, "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk o_groups"),
    (16, "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim index_head_dim linear_key_head_dim "
         "linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size"),
    (8, "rotary_dim hidden_size_per_layer_input index_topk"),
    (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups"),
    (WINDOW, "sliding_window attention_chunk_size window_size attention_window_size"),
    (1024, "max_position_embeddings n_positions max_seq_len"),
)  # fmt: skip
_TINY = {name: value for value, names in _SIZES for name in names.split()}
_TINY |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.1)

# What the rules above get wrong.
_MAMBA = dict(mamba_n_heads=8, mamba_d_head=16)
_HYBRID = ["linear_attention", "full_attention"] * 2
_EXPERTS = dict(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2)
_ROPE = dict(rope_type="default", rope_theta=10_000.0)
_GEMMA_AUDIO = dict(hidden_size=64, num_hidden_layers=1, num_attention_heads=4, output_proj_dims=64)
_GEMMA_VISION = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=4,
                     num_key_value_heads=4, head_dim=16, position_embedding_size=64)  # fmt: skip
_SPECIAL = {
    "bamba": dict(_MAMBA, attn_layer_indices=[1, 3]),
    "blt": dict(encoder_hash_byte_group_vocab=100),
    "cohere_compass_text": dict(rope_parameters={"full_attention": dict(_ROPE, mrope_section=[3, 3, 2])}),
    "dbrx": dict(attn_config=dict(kv_n_heads=2, rope_theta=10_000.0, clip_qkv=8.0),
                 ffn_config=dict(hidden_size=64, ffn_hidden_size=64)),
    "deepseek_v2": _EXPERTS,
    "deepseek_v4": dict(head_dim=32, compress_rates=dict(compressed_sparse_attention=4,
                                                         heavily_compressed_attention=12)),
    "dory": dict(n_input_layers=2, n_recurrent_layers=2, n_output_layers=2, num_hidden_layers=6,
                 layer_types=["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"]),
    "dots1": _EXPERTS,
    "dots3_note_text": dict(per_layer_config={}, shared_experts_intermediate_size=32, head_dim=32),
    "falcon_h1": dict(_MAMBA, mamba_d_ssm=128),
    "gemma4": dict(vision_config=_GEMMA_VISION, audio_config=_GEMMA_AUDIO),
    "gemma4_text": dict(num_kv_shared_layers=2, use_bidirectional_attention="vision"),
    "gemma4_unified": dict(vision_config={}, audio_config={}),
    "gemma3n_text": dict(num_kv_shared_layers=2, laurel_rank=8),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]]),
    "granitemoehybrid": dict(_MAMBA, layer_types=_HYBRID),
    "hunyuan_v1_dense": dict(head_dim=16),
    "hunyuan_v1_moe": dict(head_dim=16),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "kolibri1_1": dict(layer_types=["sliding_attention", "indexed_attention"] * 2, index_layers=[1],
                       kv_source_layers=[0, 1, 2, 1], index_num_heads=2, index_pool_size=32, index_topk=16,
                       index_compression=4, index_num_local_tokens=4, index_num_sink_tokens=4),
    "lfm2": dict(layer_types=["conv", "full_attention"] * 2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "mamba2": dict(num_heads=8),
    "ministral": dict(head_dim=16),
    "nemotron": dict(num_key_value_heads=2),
    "qwen2_5_vl": dict(image_token_id=317, video_token_id=318, vision_start_token_id=319),
    "qwen2_5_vl_vision": dict(window_size=56, fullatt_block_indexes=[1]),
    "qwen2_5_vl_text": dict(rope_parameters=dict(_ROPE, mrope_section=[2, 3, 3])),
    "qwen4_exp_text": dict(indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=8,
                           indexer_compress_ratio=4),
    "reformer": dict(axial_pos_embds=False),
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(attention_hidden_size=128, attention_head_dim=32),
    "zaya": dict(num_experts_per_tok=1),
}  # fmt: skip


def causal():
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _each_kind(values):
    """A list with an entry for each layer, cut so that every kind of layer is left."""
    kinds = [value for at, value in enumerate(values) if value not in values[:at]]
    return (kinds * LAYERS)[:LAYERS]


def _shrunk(config):
    names = {
        *inspect.signature(type(config).__init__).parameters,
        *(f.name for f in dataclasses.fields(config)),
    }
    values = {name: value for name, value in vars(config).items() if name in names}
    layers = next((values[n] for n in _SIZES[4][1].split() if values.get(n)), None)
    options = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = type(value)(**_shrunk(value))
        elif name in _TINY and type(value) in (int, float):
            options[name] = _TINY[name]
        elif isinstance(value, list | tuple) and len(value) == layers and layers > LAYERS:
            options[name] = _each_kind(list(value))
    if "is_decoder" in values:
        options["is_decoder"] = True
    if "kv_lora_rank" in options and "num_key_value_heads" in options:
        options["num_key_value_heads"] = 4
    return options | _SPECIAL.get(config.model_type, {})


def tiny_config(kind):
    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**_shrunk(default))


def tiny_model(kind, auto=transformers.AutoModelForCausalLM, dtype=torch.float32):
    with torch.device("meta"):
        size = auto.from_config(tiny_config(kind)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"its config does not shrink: {size:,} parameters")
    torch.manual_seed(0)
    return auto.from_config(tiny_config(kind), dtype=dtype).eval()
