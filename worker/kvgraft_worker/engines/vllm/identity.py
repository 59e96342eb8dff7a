"""A vLLM server's fingerprint. Each rank describes itself, in the process that holds its device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvgraft.formats.fingerprint import Value
from kvgraft.formats.manifest import Part
from kvgraft_worker.base import environment
from kvgraft_worker.engines.torch import configuration, runtime
from kvgraft_worker.engines.torch.tensors import dtype_name
from kvgraft_worker.engines.vllm import checkpoint, data_parallel, draft_layers, gpu_kernels, patches
from kvgraft_worker.engines.vllm.groups import CacheGroup
from kvgraft_worker.engines.vllm.pages import Pages, parts

_VARIABLES = ("VLLM_BATCH_INVARIANT", "VLLM_CPU_SGL_KERNEL", "VLLM_FLOAT32_MATMUL_PRECISION")
_KERNELS = {
    "attention_config": ("flash_attn_version", "use_trtllm_attention", "disable_flashinfer_q_quantization"),
    "kernel_config": ("moe_backend", "linear_backend", "linear_backend_per_quant"),
}


@dataclass(frozen=True, slots=True)
class Rank:
    """What one of vLLM's processes says of itself: its fingerprint's fields, and its parts of a step."""

    fields: dict[str, Value]
    parts: tuple[Part, ...]
    groups: tuple[CacheGroup, ...]
    """One for each part."""
    leader: int
    """The first rank whose cache is the same as this one's. That is usually this one."""


def _recurrent_fields(config: Any) -> dict[str, Value]:
    """Return the fingerprint's fields for how recurrent state is kept.

    Recurrent state is stored as plain bytes, so its layout does not show these.
    """
    from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

    return {
        "convolution_dtype": str(config.cache_config.mamba_cache_dtype),
        "convolution_layout": str(get_conv_state_layout()),
        "recurrent_dtype": str(config.cache_config.mamba_ssm_cache_dtype),
        "recurrent_backend": str(config.mamba_config.backend),
        # The convolution's state has room for the tokens that may be taken back.
        **({"speculative_tokens": config.num_speculative_tokens} if config.speculative_config else {}),
    }


def _draft_fields(config: Any) -> dict[str, Value]:
    speculation = config.speculative_config
    draft = speculation.draft_model_config
    return {
        "draft.method": str(speculation.method),
        "draft.weights": str(checkpoint.digest(draft_layers.load_config(config), draft)),
        "draft.quantization": str(draft.quantization or "none"),
        "draft.tensor_parallel": speculation.draft_tensor_parallel_size,
        # These decide which rows a draft's pass has beside the step's own.
        "draft.extra_slots": draft_layers.extra_slots(config),
        "draft.lookahead": config.num_prefill_lookahead_tokens,
        "draft.kv_dtype": str(speculation.kv_cache_dtype or "same"),
        "draft.moe_backend": str(speculation.moe_backend or "same"),
        **dict(configuration.flattened(draft.hf_config.to_dict(), "config.draft.")),
    }


def _pipeline_fields(config: Any) -> dict[str, Value]:
    """Return the stages, and how many layers each has. `VLLM_PP_LAYER_PARTITION` can change that."""
    from vllm.distributed.utils import get_pp_indices

    stages = config.parallel_config.pipeline_parallel_size
    layers = config.model_config.get_total_num_hidden_layers()
    spans = (get_pp_indices(layers, stage, stages) for stage in range(stages))
    return {
        "pipeline_parallel": stages,
        "pipeline_layers": ",".join(str(end - start) for start, end in spans),
    }


def _leader(config: Any, pages: Sequence[Pages], rank: int) -> int:
    """With latent attention, or with one head for keys and values, tensor parallelism repeats the cache."""
    models = [config.model_config]
    if pages[-1].group.is_draft:
        models.append(config.speculative_config.draft_model_config)
    has_one_head = all(model.use_mla or model.get_total_num_kv_heads() == 1 for model in models)
    # Layers of several kinds may differ in their heads.
    is_repeated = has_one_head and all(each.group.keeps_every_block for each in pages)
    ranks: int = config.parallel_config.tensor_parallel_size
    return rank // ranks * ranks if is_repeated else rank


def describe(config: Any, worker: Any, pages: Sequence[Pages], rank: int, communicator: Any) -> Rank:
    import vllm

    model = config.model_config
    parallel = config.parallel_config
    layers = config.compilation_config.static_forward_context
    names = [name for each in pages for name in each.names]
    groups = [each.group for each in pages if not each.group.is_draft]
    fields: dict[str, Value] = {
        "engine": "vllm",
        "engine_version": vllm.__version__,
        "architecture": model.architecture,
        "implementation": "transformers" if model.using_transformers_backend() else "vllm",
        "weights": str(checkpoint.digest(config.load_config, model)),
        "dtype": dtype_name(model.dtype),
        "quantization": str(model.quantization or "none"),
        "quantization_config": str(model.quantization_config or "none"),
        "lora": config.lora_config is not None,
        "kv_dtype": str(config.cache_config.cache_dtype),
        "kv_layout": str(config.cache_config.kv_cache_layout),
        "block_size": next((group.block_size for group in groups if group.mode == "append"), 0),
        "attention": " ".join(sorted({layers[name].get_attn_backend().get_name() for name in names})),
        "tensor_parallel": parallel.tensor_parallel_size,
        "expert_parallel": bool(parallel.enable_expert_parallel),
        **data_parallel.fields(config),
        **runtime.fields([pages[0].device]),
        **gpu_kernels.fields(config, pages[0].device, communicator),
        **dict(configuration.flattened(model.hf_config.to_dict(), "config.")),
        **{f"class.{name}": target for name, target in model.model_class_overrides.items()},
        **environment.fingerprint_fields(_VARIABLES),
        **patches.fields(worker.get_model()),
    }
    if parallel.pipeline_parallel_size > 1:
        fields |= _pipeline_fields(config)
    if len(groups) > 1 or not groups[0].keeps_every_block:
        fields["cache_groups"] = ", ".join(map(str, groups))
    if any(group.mode == "snapshot" for group in groups):
        fields |= _recurrent_fields(config)
    if pages[-1].group.is_draft:
        fields |= _draft_fields(config)
    for section, options in _KERNELS.items():
        fields |= {name: str(getattr(getattr(config, section), name, None)) for name in options}
    # These kinds of RoPE take their frequencies from the longest prompt that the server allows.
    if any(value in ("dynamic", "longrope") for name, value in fields.items() if name.endswith("rope_type")):
        fields["max_model_len"] = model.max_model_len
    return Rank(fields, parts(pages, rank), tuple(each.group for each in pages), _leader(config, pages, rank))


def combined(ranks: Sequence[Rank]) -> dict[str, Value]:
    """The first rank's fields, and where another rank differs, its own."""
    first = ranks[0].fields
    others = ((n, name, value) for n, rank in enumerate(ranks) for name, value in rank.fields.items())
    return first | {f"rank{n}.{name}": value for n, name, value in others if first.get(name) != value}
