"""Tiny random-weight models, and the reference that every exactness test compares with."""

import random
import traceback
from contextlib import contextmanager
from inspect import signature
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 320
STEP = 16
# transformers has renamed the argument.
CACHE = "cache" if "cache" in signature(transformers.LlamaModel.forward).parameters else "past_key_values"

_COMMON = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=1024, initializer_range=0.1, pad_token_id=0,
    bos_token_id=1, eos_token_id=2,
)  # fmt: skip
_MIXED = ["sliding_attention", "full_attention"] * 2

ARCHITECTURES = {
    "llama": ("llama", dict(head_dim=32)),
    "llama-odd-heads": ("llama", dict(head_dim=12)),
    "qwen3": ("qwen3", dict(head_dim=32)),
    "mistral": ("mistral", dict(head_dim=32, sliding_window=24)),
    "gpt2": ("gpt2", dict(num_attention_heads=2)),
    "deepseek-v3": ("deepseek_v3", dict(
        num_key_value_heads=4, kv_lora_rank=32, q_lora_rank=32, qk_rope_head_dim=32, qk_nope_head_dim=16,
        v_head_dim=16, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1,
        first_k_dense_replace=1, moe_intermediate_size=32,
    )),
    "gemma3": ("gemma3_text", dict(head_dim=32, sliding_window=24, num_hidden_layers=4, layer_types=_MIXED)),
    "gemma4": ("gemma4_text", dict(
        head_dim=32, global_head_dim=64, sliding_window=24, num_hidden_layers=4, layer_types=_MIXED,
        num_kv_shared_layers=2, vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=8,
    )),
    "lfm2": ("lfm2", dict(num_attention_heads=2, layer_types=["conv", "full_attention", "conv"])),
    "qwen3-next": ("qwen3_next", dict(
        head_dim=32, layer_types=["linear_attention", "linear_attention", "full_attention"],
        linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4,
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32,
    )),
}  # fmt: skip
RECURRENT = ("lfm2", "qwen3-next")

TEMPLATE = (
    "{% if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}<call>{{ m.tool_calls[0].function.name }}"
    "{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}"
    "<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny(architecture="llama", dtype=torch.float32, seed=0, attention=None, **changes):
    kind, options = ARCHITECTURES.get(architecture, (architecture, {}))
    config = transformers.AutoConfig.for_model(kind, **{**_COMMON, **options, **changes})
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=attention
    ).eval()


def tiny_tokenizer(template=TEMPLATE):
    """A byte-level BPE whose merges make "unable" one token."""
    control = ["<|pad|>", "<|start|>", "<|end|>", "<|tools|>"]
    merges = [("u", "n"), ("a", "b"), ("l", "e"), ("ab", "le"), ("un", "able")]
    pieces = [*control, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(control)
    backend.add_tokens(["<call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", chat_template=template
    )


def ids(count, seed=0):
    return random.Random(seed).choices(range(4, VOCABULARY), k=count)


def reference(model, segments, step=STEP, cache=None):
    """Stock transformers on the schedule. It uses no kvgraft code."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    with torch.no_grad():
        for segment in segments:
            for start in range(0, len(segment), step):
                tokens = torch.tensor([segment[start : start + step]], device=model.device)
                logits = model(input_ids=tokens, **{CACHE: cache}, use_cache=True, logits_to_keep=1).logits
    return logits[0, -1], cache


def as_bytes(tensor):
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()


def assert_exact(result, model, segments, *, grafted, step=STEP):
    assert (result.grafted, result.computed) == (grafted, sum(map(len, segments)) - grafted)
    assert as_bytes(result.logits) == as_bytes(reference(model, segments, step)[0])


def forget(worker):
    """As a new process has: the steps that it computed itself."""
    worker.core.runner.kept.forget()


def count_tokens(model, *, probes=False):
    """A list that gains the length of each forward pass. The canary's count only with `probes`."""
    lengths = []

    def note(module, arguments, output):
        if probes or not any(
            f.f_code.co_filename.endswith("canary.py") for f, _ in traceback.walk_stack(None)
        ):
            lengths.append(arguments[0].shape[1])

    model.get_input_embeddings().register_forward_hook(note)
    return lengths


def without_probes():
    """As a forger would work: nothing runs the canary again before signing."""
    return mock.patch("kvgraft_worker.core.canary.Probe.still_holds", return_value=True)


@contextmanager
def poisoning(step, layer, size=STEP):
    """Makes a worker nudge one number of one step's values, and sign the result as honest."""
    from kvgraft_worker.engines.transformers.context import TransformersContext

    honest = TransformersContext.advance

    def advance(context, tokens):
        honest(context, tokens)
        if context._start == step * size:
            context._cache.layers[layer].values[0, 0, -1, 0] += 0.5

    with mock.patch.object(TransformersContext, "advance", advance), without_probes():
        yield
