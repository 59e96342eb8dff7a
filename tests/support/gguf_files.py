"""GGUF files: a transformers Llama, and tiny models of other families with random weights."""

import json

import gguf
import numpy as np


def write_gguf(model, tokenizer, path, kind="F32", top_k=None):
    """`kind` is the type of the matrices, such as F16 or Q8_0."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if top_k:
        writer.add_sampling_top_k(top_k)
        writer.add_sampling_temp(1.5)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels, not halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quants.quantize(weight.contiguous().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=stored)
    return _finish(writer, path)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def _add_tokenizer(writer, tokenizer, size):
    texts = {number: text for text, number in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for number, token in tokenizer.added_tokens_decoder.items():
        kinds[number] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in range(size)])
    writer.add_token_types([kinds.get(number, gguf.TokenType.UNUSED) for number in range(size)])
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id or 1)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


# Shapes are in llama.cpp's order, with the input's size first.
_WIDTH, _HEADS, _HEAD, _INNER, _STATE, _RANK = 64, 2, 32, 128, 16, 8
_VECTOR, _SQUARE = (_WIDTH,), (_WIDTH, _WIDTH)


def _weights(shape, names):
    return {f"{name}.weight": shape for name in names.split()}


_NORM = _weights(_VECTOR, "attn_norm")
_ATTENTION = _NORM | _weights(_SQUARE, "attn_q attn_output") | _weights((_WIDTH, _HEAD), "attn_k attn_v")
_HEAD_NORMS = _weights((_HEAD,), "attn_q_norm attn_k_norm")
_MATRICES = _weights(_SQUARE, "ffn_gate ffn_up ffn_down")
_FEED_FORWARD = _MATRICES | _weights(_VECTOR, "ffn_norm")
_GEMMA = _ATTENTION | _FEED_FORWARD | _weights(_VECTOR, "post_attention_norm post_ffw_norm")
_SHORT_CONVOLUTION = _NORM | {
    "shortconv.conv.weight": (3, _WIDTH),
    "shortconv.in_proj.weight": (_WIDTH, 3 * _WIDTH),
    "shortconv.out_proj.weight": _SQUARE,
}
_MAMBA = _NORM | {
    "ssm_in.weight": (_WIDTH, 2 * _INNER),
    "ssm_conv1d.weight": (4, _INNER),
    "ssm_conv1d.bias": (_INNER,),
    "ssm_x.weight": (_INNER, _RANK + 2 * _STATE),
    "ssm_dt.weight": (_RANK, _INNER),
    "ssm_dt.bias": (_INNER,),
    "ssm_a": (_STATE, _INNER),
    "ssm_d": (_INNER,),
    "ssm_out.weight": (_INNER, _WIDTH),
}
_MAMBA2 = _NORM | {
    "ssm_in.weight": (_WIDTH, 2 * _INNER + 2 * _STATE + _RANK),
    "ssm_conv1d.weight": (4, _INNER + 2 * _STATE),
    "ssm_conv1d.bias": (_INNER + 2 * _STATE,),
    "ssm_dt.bias": (_RANK,),
    "ssm_a": (1, _RANK),
    "ssm_d": (1, _RANK),
    "ssm_norm.weight": (_INNER, 1),
    "ssm_out.weight": (_INNER, _WIDTH),
}
_GATED_DELTA_NET = _NORM | {
    "attn_qkv.weight": (_WIDTH, _INNER + 2 * _STATE),
    "attn_gate.weight": (_WIDTH, _INNER),
    "ssm_conv1d.weight": (4, _INNER + 2 * _STATE),
    "ssm_dt.bias": (_RANK,),
    "ssm_a": (_RANK,),
    "ssm_alpha.weight": (_WIDTH, _RANK),
    "ssm_beta.weight": (_WIDTH, _RANK),
    "ssm_norm.weight": (_STATE,),
    "ssm_out.weight": (_INNER, _WIDTH),
}
_GATED_ATTENTION = _ATTENTION | _HEAD_NORMS | _weights((_WIDTH, 2 * _WIDTH), "attn_q")
_QWEN35_FEED_FORWARD = _MATRICES | _weights(_VECTOR, "post_attention_norm")
# Gemma 4 has wider heads in its layers of full attention, and gives each layer an embedding of its own.
_GEMMA4_IS_WINDOWED, _LAYER_EMBEDDING = [True, True, False, True, False], 32
_GEMMA4_WINDOWED = (
    _GEMMA
    | _HEAD_NORMS
    | {
        "inp_gate.weight": (_WIDTH, _LAYER_EMBEDDING),
        "proj.weight": (_LAYER_EMBEDDING, _WIDTH),
        "post_norm.weight": _VECTOR,
    }
)
_GEMMA4_FULL = _GEMMA4_WINDOWED | {
    "attn_q.weight": (_WIDTH, 2 * _WIDTH),
    "attn_output.weight": (2 * _WIDTH, _WIDTH),
    **_weights((_WIDTH, 2 * _HEAD), "attn_k attn_v"),
    **_weights((2 * _HEAD,), "attn_q_norm attn_k_norm"),
}
_SSM = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": _INNER,
    "ssm.state_size": _STATE,
    "ssm.time_step_rank": _RANK,
}
_SSM2 = _SSM | {"ssm.group_count": 1}
_WINDOW = {"attention.sliding_window": 24}
_GEMMA4 = _WINDOW | {
    "attention.sliding_window_pattern": _GEMMA4_IS_WINDOWED,
    "attention.shared_kv_layers": 2,  # The last two layers read the cells of the two before them.
    "attention.key_length": 2 * _HEAD,
    "attention.value_length": 2 * _HEAD,
    "attention.key_length_swa": _HEAD,
    "attention.value_length_swa": _HEAD,
    "rope.dimension_count": 2 * _HEAD,
    "rope.dimension_count_swa": _HEAD,
    "embedding_length_per_layer_input": _LAYER_EMBEDDING,
}
FAMILIES = {
    "gemma2": (_WINDOW, [_GEMMA] * 2),
    "gemma3": (_WINDOW, [_GEMMA | _HEAD_NORMS] * 6),  # Every sixth layer has full attention.
    "gemma4": (_GEMMA4, [_GEMMA4_WINDOWED if windowed else _GEMMA4_FULL for windowed in _GEMMA4_IS_WINDOWED]),
    "mamba": (_SSM, [_MAMBA] * 2),
    "lfm2": (
        {"shortconv.l_cache": 3},
        [layer | _FEED_FORWARD for layer in (_SHORT_CONVOLUTION, _ATTENTION | _HEAD_NORMS) * 2],
    ),
    "falcon-h1": (_SSM2, [_MAMBA2 | _ATTENTION | _MATRICES | {"ffn_norm": _VECTOR}] * 2),
    "qwen35": (
        _SSM2 | {"rope.dimension_sections": [6, 5, 5, 0], "full_attention_interval": 2},
        [layer | _QWEN35_FEED_FORWARD for layer in (_GATED_DELTA_NET, _GATED_ATTENTION) * 2],
    ),
}
"""For each of llama.cpp's architectures, its own metadata and the tensors of each layer."""


def _shapes_outside_layers(family, vocabulary):
    shapes = _weights((_WIDTH, vocabulary), "token_embd")
    shapes |= _weights(_VECTOR, "token_embd_norm" if family == "lfm2" else "output_norm")
    if family == "gemma4":
        all_layers = _LAYER_EMBEDDING * len(_GEMMA4_IS_WINDOWED)
        shapes |= {
            "per_layer_token_embd.weight": (all_layers, vocabulary),
            "per_layer_model_proj.weight": (_WIDTH, all_layers),
            "per_layer_proj_norm.weight": (_LAYER_EMBEDDING,),
            "rope_freqs.weight": (_HEAD,),
        }
    return shapes


def write_family(family, tokenizer, path, vocabulary, kind="F32", metadata=None):
    """`metadata` has more keys, without the architecture's prefix."""
    (own, layers), writer = FAMILIES[family], gguf.GGUFWriter(path, family)
    writer.add_context_length(16384)
    writer.add_embedding_length(_WIDTH)
    writer.add_block_count(len(layers))
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(_HEADS)
    # llama.cpp sizes all of Qwen3.5's attention by the first layer's count, though that layer is recurrent.
    writer.add_head_count_kv(1 if family == "qwen35" else [int("attn_k.weight" in layer) for layer in layers])
    writer.add_layer_norm_rms_eps(1e-5)
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (own | (metadata or {})).items():
        add[type(value)](f"{family}.{key}", value)
    _add_tokenizer(writer, tokenizer, vocabulary)
    shapes = _shapes_outside_layers(family, vocabulary)
    shapes |= {f"blk.{n}.{name}": shape for n, layer in enumerate(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.standard_normal(shape[::-1], np.float32) / np.float32(np.sqrt(shape[0]))
        if "norm" in name or "rope_freqs" in name:
            weight += 1
        elif name.endswith("ssm_a"):  # A slow decay, so that early tokens still count.
            weight = -np.abs(weight) / 50
        is_matrix = len(shape) == 2 and shape[0] % 32 == 0 and "norm" not in name
        stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quants.quantize(weight, stored), raw_dtype=stored)
    return _finish(writer, path)
