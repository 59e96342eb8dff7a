"""What decides the bits on a GPU, beyond torch's settings: the kernels that vLLM chose, and their builds."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch

from kvgraft.formats.fingerprint import Value
from kvgraft_worker.base import environment
from kvgraft_worker.engines.vllm import flashinfer_reduce, version

_VARIABLES = re.compile(
    r"VLLM_(?!.*(WARMUP|CACHE_DIR)).*(GEMM|MOE|MARLIN|AITER|ALLREDUCE|QUICK_REDUCE|FLASHINFER|OINK"
    r"|TOPK|SP_MIN_TOKENS|SHARD_SP|LOCALITY_DOMAINS|FP8_QUERY).*"
)
_NCCL_VARIABLES = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "VLLM_USE_NCCL_SYMM_MEM")
_OPTIONS = {
    "attention_config": (
        "mla_prefill_backend", "use_prefill_query_quantization", "sparse_mla_force_mqa", "indexer_kv_dtype",
    ),
    "kernel_config": ("sparse_indexer_topk_backend",),
}  # fmt: skip
# From vLLM 0.33 on. Each release has only some of them.
_LATER_OPTIONS = {
    "attention_config": (
        "trtllm_ragged_backend", "flashinfer_paged_backend", "indexer_tp_shard_min_rows",
        "indexer_logits_dtype", "indexer_sparse_logits", "sparse_mla_shard_q",
        "sparse_mla_shard_q_min_tokens", "sparse_mla_shard_q_mode",
    ),
    "kernel_config": (
        "rdna_hybrid_w4a16_prefill_dequant", "step5_attention_backend", "flashinfer_sparse_mla_kernel",
        "amd_kernels", "deepep_v2_do_expand",
    ),
    "cache_config": ("sliding_window_cache_dtype",),
    "mamba_config": ("prefill_backend",),
    "lora_config": ("split_k_reduction", "enable_embedding_modules"),
}  # fmt: skip
_ADDITIONAL_OPTIONS = ("gdn_prefill_backend", "kda_prefill_backend")
# The attributes of vLLM's communicator. Each sums the ranks' shares in an order of its own.
# FlashInfer's are left out, since no deposit uses them.
_ALL_REDUCES = {
    "ca_comm": "custom",
    "qr_comm": "quick",
    "symm_mem_comm": "symmetric-memory",
    "aiter_ar_comm": "aiter",
    "pynccl_comm": "nccl",
}


def _experts(config: Any) -> Iterator[str]:
    """What `moe_backend: auto` came to."""
    for layer in config.compilation_config.static_forward_context.values():
        if method := getattr(getattr(layer, "routed_experts", None), "quant_method", None):
            kernel = getattr(method, "experts_cls", None)
            yield f"{type(method).__name__}:{getattr(kernel, '__name__', 'own')}"


def _chosen_operators(config: Any) -> Iterator[tuple[str, str]]:
    """What `--ir-op-priority` changed. Its default is not the same for a compiled server and a depositor."""
    from vllm.platforms import current_platform

    defaults = asdict(current_platform.get_default_ir_op_priority(config))
    for operator, priority in asdict(config.kernel_config.ir_op_priority).items():
        if priority and priority != defaults[operator]:
            # vLLM appends its defaults to what was asked for.
            added = [name for name in priority if name not in defaults[operator]]
            yield f"ir_op_priority.{operator}", " ".join(added or priority[:1])


def _all_reduces(communicator: Any) -> Iterator[str]:
    for attribute, name in _ALL_REDUCES.items():
        found = getattr(communicator, attribute, None)
        if found is not None and not getattr(found, "disabled", False):
            yield name


def _later_options(config: Any, additional: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    if version.series() < (0, 33):
        return
    for part, names in _LATER_OPTIONS.items():
        section = getattr(config, part)
        yield from ((f"{part}.{name}", getattr(section, name)) for name in names if hasattr(section, name))
    yield "kda_prefill_conv", additional.get("kda_prefill_conv", "auto")


def fields(config: Any, device: torch.device, communicator: Any) -> dict[str, Value]:
    """Return the fingerprint's fields for the GPU kernels that vLLM chose.

    `communicator` is that of the tensor-parallel group, if there is one.
    """
    if device.type == "cpu":
        return {}
    variables = [*environment.names_matching(_VARIABLES), *(_NCCL_VARIABLES if communicator else ())]
    options = {
        name: getattr(getattr(config, part), name) for part, names in _OPTIONS.items() for name in names
    }
    additional = config.additional_config if isinstance(config.additional_config, dict) else {}
    options |= {name: additional.get(name, "auto") for name in _ADDITIONAL_OPTIONS}
    options |= dict(_later_options(config, additional))
    return {
        **{name: str(value) for name, value in options.items()},
        "flashinfer_autotune": bool(config.kernel_config.enable_flashinfer_autotune),
        "moe_kernels": " ".join(sorted({*_experts(config)})) or "none",
        "all_reduce": " ".join(_all_reduces(communicator)) or "none",
        **dict(_chosen_operators(config)),
        **environment.fingerprint_fields(variables),
        # As they are for the depositor.
        **{f"env.{name}": flashinfer_reduce.OFF for name in flashinfer_reduce.switches_on(config)},
    }
