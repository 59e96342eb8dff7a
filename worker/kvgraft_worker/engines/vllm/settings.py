"""What the connector and the depositor demand of vLLM's configuration."""

from collections.abc import Iterator
from typing import Any

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.base import environment
from kvgraft_worker.engines.vllm import checkpoint, draft_layers, flashinfer_reduce


def _unsupported(config: Any) -> Iterator[str]:
    model = config.model_config
    parallel = config.parallel_config
    speculation = config.speculative_config
    features = {
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "extract_hidden_states": bool(speculation and speculation.method == "extract_hidden_states"),
        "weight updates while serving": getattr(config, "weight_transfer_config", None) is not None,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "pooling models": model.runner_type != "generate",
        "encoder-decoder models": model.is_encoder_decoder,
        "a quantization_config_file": isinstance(model.hf_overrides, dict)
        and "quantization_config_file" in model.hf_overrides,
    }
    yield from (name for name, used in features.items() if used)
    yield from checkpoint.unhashable(config.load_config, model)
    if draft_layers.are_used(config):
        troubles = checkpoint.unhashable(draft_layers.load_config(config), speculation.draft_model_config)
        yield from (f"a draft model with {trouble}" for trouble in troubles)


def require_supported_config(config: Any) -> None:
    if unsupported := ", ".join(_unsupported(config)):
        raise UnsupportedModel(f"kvgraft does not support {unsupported} in vLLM")


def require_storable(config: Any, worker: Any) -> None:
    """Refuse a server whose blocks may not be the state of their own tokens after the earlier ones."""
    # vLLM turns it off for a model whose tokens also see later ones.
    if not config.scheduler_config.enable_chunked_prefill:
        raise UnsupportedModel("kvgraft's conversations need vLLM's chunked prefill")
    longest = draft_layers.longest_prompt(config, worker)
    if (
        longest is not None
        and (room := longest + config.num_speculative_tokens + 1) < config.model_config.max_model_len
    ):
        raise UnsupportedModel(
            f"vLLM leaves the draft's cache unwritten past {room:,} tokens: "
            f"for kvgraft's conversations, start it with --max-model-len {room}"
        )


def unpinned(config: Any, step: int, replicas: int = 1) -> list[str]:
    """The flags that would make vLLM cut every prompt as a deposit does."""
    scheduler = config.scheduler_config
    batched = step + draft_layers.extra_slots(config)
    scheduled = getattr(scheduler, "max_num_scheduled_tokens", None) or step
    wanted = {
        f"--max-num-batched-tokens {batched}": scheduler.max_num_batched_tokens == batched
        and step <= scheduled <= batched,
        "--max-num-seqs 1": scheduler.max_num_seqs == 1,
        "--no-enable-prefix-caching": not config.cache_config.enable_prefix_caching,
        "--enable-chunked-prefill": scheduler.enable_chunked_prefill,
        "--long-prefill-token-threshold 0": not 0 < scheduler.long_prefill_token_threshold < step,
        f"--data-parallel-size {replicas}": config.parallel_config.data_parallel_size == replicas,
    }
    return [flag for flag, pinned in wanted.items() if not pinned]


def inexact(config: Any, step: int) -> list[str]:
    """The flags and environment variables that would make a server's logits those of a deposit's own run."""
    eager = config.model_config.enforce_eager
    device = config.device_config.device_type
    custom_ops = config.compilation_config.custom_ops
    kernels = {
        "--enforce-eager": eager,
        # A deposit runs vLLM's default kernels for eager mode.
        "--compilation-config '{}'": not (eager and any(op == "none" or op[0] == "-" for op in custom_ops)),
        # It chooses kernels by timing them, so two starts can choose differently.
        "--no-enable-flashinfer-autotune": device != "cuda"
        or not config.kernel_config.enable_flashinfer_autotune,
    }
    flags = unpinned(config, step)
    if device == "cuda" and environment.batch_invariant():
        # Cuts and batches then change nothing. But the prefix cache also holds what decoding wrote.
        flags = [flag for flag in flags if flag in ("--no-enable-prefix-caching", "--data-parallel-size 1")]
    flags += [flag for flag, given in kernels.items() if not given]
    return flags + [f"{name}={flashinfer_reduce.OFF}" for name in flashinfer_reduce.switches_on(config)]
