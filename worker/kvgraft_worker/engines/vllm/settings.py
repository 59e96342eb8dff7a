"""The connector's options, and what it demands of vLLM's configuration."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from kvgraft.base import units
from kvgraft.errors import InvalidInput, UnsupportedModel
from kvgraft.formats.schedule import DEFAULT_STEP, check_step
from kvgraft_worker.base import environment
from kvgraft_worker.core.learning import counting

CONNECTOR = "KvgraftConnector"
_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "pt")


@dataclass(frozen=True, slots=True)
class ConnectorOptions:
    """What `kv_connector_extra_config` may hold. vLLM logs it, so a token comes from the environment."""

    preload: tuple[str, ...] = ()
    deadline: float = 5
    exact: bool = False
    step: int = DEFAULT_STEP
    registry: str | None = None
    namespace: str | None = None
    learn: bool = False
    learn_tokens: int = counting.LEAST_TOKENS
    learn_requests: int = counting.LEAST_REQUESTS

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
        for name in ("exact", "learn"):
            if type(value := getattr(options, name)) is not bool:
                raise InvalidInput(f"kvgraft's option {name} is true or false, not {value!r:.60}")
        counting.LearningPolicy(options.learn_tokens, options.learn_requests)
        if not all(
            isinstance(text, str)
            for text in (*options.preload, options.registry or "", options.namespace or "")
        ):
            raise InvalidInput(
                "kvgraft's preload is a list of references, and its registry and namespace are text"
            )
        return options


def _unsupported(config: Any) -> Iterator[str]:
    model = config.model_config
    parallel = config.parallel_config
    features = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "speculative decoding": config.speculative_config is not None,
        "weight updates while serving": getattr(config, "weight_transfer_config", None) is not None,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "pooling models": model.runner_type != "generate",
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


def given_options(transfer: Any) -> Mapping[str, Any]:
    """Return our connector's options in a `--kv-transfer-config`, which may be a `MultiConnector`'s."""
    entries = [vars(transfer), *transfer.kv_connector_extra_config.get("connectors", ())] if transfer else []
    ours = [entry for entry in entries if entry.get("kv_connector") == CONNECTOR]
    if len(ours) > 1:
        raise InvalidInput(f"the kv-transfer-config has {len(ours)} of {CONNECTOR}, and a server can run one")
    return ours[0].get("kv_connector_extra_config", {}) if ours else {}


def require_a_usable_place(transfer: Any) -> None:
    """Check the whole `--kv-transfer-config`. A connector in a `MultiConnector` is given only its part."""
    given_options(transfer)
    if transfer.kv_connector != CONNECTOR and transfer.kv_load_failure_policy != "recompute":
        raise InvalidInput(
            f'kvgraft needs "kv_load_failure_policy": "recompute" on the {transfer.kv_connector} itself, so '
            "that a registry that is slow or down costs a recompute and never fails a request"
        )


def unpinned(config: Any, step: int) -> list[str]:
    """The flags that would make vLLM cut every prompt as a deposit does."""
    scheduler = config.scheduler_config
    budgets = {scheduler.max_num_batched_tokens, getattr(scheduler, "max_num_scheduled_tokens", None) or step}
    wanted = {
        f"--max-num-batched-tokens {step}": budgets == {step},
        "--max-num-seqs 1": scheduler.max_num_seqs == 1,
        "--no-enable-prefix-caching": not config.cache_config.enable_prefix_caching,
        "--enable-chunked-prefill": scheduler.enable_chunked_prefill,
        "--long-prefill-token-threshold 0": not 0 < scheduler.long_prefill_token_threshold < step,
        "--data-parallel-size 1": config.parallel_config.data_parallel_size == 1,
    }
    return [flag for flag, pinned in wanted.items() if not pinned]


def inexact(config: Any, step: int) -> list[str]:
    """The flags that would make a server's logits those of a deposit's own run."""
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
    return flags + [flag for flag, given in kernels.items() if not given]
