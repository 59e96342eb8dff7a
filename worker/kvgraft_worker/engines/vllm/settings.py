"""The connector's options, and what it demands of vLLM's configuration."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from kvgraft.base import units
from kvgraft.errors import InvalidInput, UnsupportedModel
from kvgraft.formats.schedule import DEFAULT_STEP, check_step

_LOCAL = ("sliding_window", "attention_chunk_size")
_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "pt")


@dataclass(frozen=True, slots=True)
class Options:
    """What `kv_connector_extra_config` may hold. vLLM logs it, so a token comes from the environment."""

    preload: tuple[str, ...] = ()
    deadline: float = 5
    exact: bool = False
    step: int = DEFAULT_STEP
    registry: str | None = None
    namespace: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        if unknown := sorted(given.keys() - {*known}):
            raise InvalidInput(f"kvgraft has no option {unknown[0]!r:.60}: it has {', '.join(known)}")
        values = dict(given)
        if isinstance(values.get("deadline"), str):
            values["deadline"] = units.duration(values["deadline"], "kvgraft's deadline").total_seconds()
        preload = values.get("preload") or []
        values["preload"] = tuple(preload) if isinstance(preload, list | tuple) else (preload,)
        options = cls(**values)
        check_step(options.step)
        if type(options.deadline) not in (int, float) or not 0 < options.deadline < math.inf:
            raise InvalidInput(
                f"kvgraft's deadline is a number of seconds above zero, not {options.deadline!r:.60}"
            )
        if type(options.exact) is not bool:
            raise InvalidInput(f"kvgraft's option exact is true or false, not {options.exact!r:.60}")
        if not all(
            isinstance(text, str)
            for text in (*options.preload, options.registry or "", options.namespace or "")
        ):
            raise InvalidInput(
                "kvgraft's preload is a list of references, and its registry and namespace are text"
            )
        return options


def _unsupported(config: Any) -> Iterator[str]:
    model, parallel = config.model_config, config.parallel_config
    features = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "speculative decoding": config.speculative_config is not None,
        "weight updates while serving": getattr(config, "weight_transfer_config", None) is not None,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "pooling models": model.runner_type != "generate",
        "models with recurrent layers": model.is_hybrid or model.is_attention_free,
        "encoder-decoder models": model.is_encoder_decoder,
        f"--load-format {config.load_config.load_format}": config.load_config.load_format not in _FROM_FILES,
        "a quantization_config_file": isinstance(model.hf_overrides, dict)
        and "quantization_config_file" in model.hf_overrides,
        "weights in object storage": bool(model.model_weights),
    }
    return (name for name, used in features.items() if used)


def require_supported_config(config: Any) -> None:
    if unsupported := ", ".join(_unsupported(config)):
        raise UnsupportedModel(f"kvgraft does not support {unsupported} in vLLM")


def require_whole_blocks(step: int, block_size: int) -> None:
    if step % block_size:
        raise InvalidInput(f"kvgraft's step of {step} is no multiple of vLLM's block size, {block_size}")


def require_supported(config: Any, cache: Any, step: int) -> None:
    """`cache` is vLLM's `KVCacheConfig`."""
    require_supported_config(config)
    specs = [group.kv_cache_spec for group in cache.kv_cache_groups]
    kinds = [type(spec).__name__ for spec in specs]
    if kinds != ["FullAttentionSpec"] or specs[0].non_causal:
        kind = " and ".join(sorted({*kinds} - {"FullAttentionSpec"})) or "not causal, or in several groups"
        raise UnsupportedModel(f"kvgraft does not support this model in vLLM: its cache is {kind}")
    # Among full layers, vLLM gives these the same kind of cache.
    layers = config.compilation_config.static_forward_context.values()
    if any(getattr(found, name, None) for found in (*specs, *layers) for name in _LOCAL):
        raise UnsupportedModel("kvgraft does not support sliding-window or chunked attention in vLLM")
    require_whole_blocks(step, specs[0].block_size)


def require_recompute(config: Any) -> None:
    if config.kv_transfer_config.kv_load_failure_policy != "recompute":
        raise InvalidInput(
            'kvgraft needs "kv_load_failure_policy": "recompute" in --kv-transfer-config, so that a registry '
            "that is slow or down costs a recompute and never fails a request"
        )


def unpinned(config: Any, step: int) -> list[str]:
    """The flags that would make this server cut every prompt as a deposit does."""
    scheduler = config.scheduler_config
    budgets = {scheduler.max_num_batched_tokens, getattr(scheduler, "max_num_scheduled_tokens", None) or step}
    wanted = {
        f"--max-num-batched-tokens {step}": budgets == {step},
        "--max-num-seqs 1": scheduler.max_num_seqs == 1,
        "--enforce-eager": config.model_config.enforce_eager,
        "--no-enable-prefix-caching": not config.cache_config.enable_prefix_caching,
        "--enable-chunked-prefill": scheduler.enable_chunked_prefill,
        "--long-prefill-token-threshold 0": not 0 < scheduler.long_prefill_token_threshold < step,
        # A deposit runs vLLM's default kernels for eager mode.
        "--compilation-config '{}'": not config.model_config.enforce_eager
        or not any(op == "none" or op.startswith("-") for op in config.compilation_config.custom_ops),
        "--data-parallel-size 1": config.parallel_config.data_parallel_size == 1,
    }
    return [flag for flag, pinned in wanted.items() if not pinned]
