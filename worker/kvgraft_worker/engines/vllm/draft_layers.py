"""The cache of a speculative decoder's own layers, such as EAGLE's and MTP's.

It cannot be rebuilt without running the model, so it is stored. A draft layer's row depends on the tokens
that follow it, which its step's key does not cover. So each step holds the draft rows of the step before it,
the first holds zeros, and a graft ends one step before the last that matches.
"""

from typing import Any

from kvgraft.errors import UnsupportedModel

# Any other method must name its layers, so that one which is new to kvgraft is stored or refused.
_WITHOUT_A_CACHE = (
    "ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator", "custom_class",
    "single_forward", "double_forward",
)  # fmt: skip


def are_used(config: Any) -> bool:
    speculation = config.speculative_config
    return bool(speculation) and speculation.method not in _WITHOUT_A_CACHE


def load_config(config: Any) -> Any:
    return config.speculative_config.draft_load_config or config.load_config


def extra_slots(config: Any) -> int:
    """Return how many tokens of each pass's budget vLLM keeps back for the drafter."""
    speculation = config.speculative_config
    return speculation.max_num_new_slots_for_drafting if speculation else 0


def longest_prompt(config: Any, worker: Any) -> int | None:
    """Return the length past which vLLM's V1 runner skips the drafter, and so leaves its rows unwritten."""
    limit = getattr(worker.model_runner, "effective_drafter_max_model_len", None)
    if limit is None or not are_used(config):
        return None
    return int(limit - config.num_speculative_tokens - 1)


def names(config: Any, worker: Any) -> set[str]:
    """Return the names of the draft layers on this rank."""
    from vllm.distributed import get_pp_group

    if not (are_used(config) and get_pp_group().is_last_rank):
        return set()
    runner = worker.model_runner
    # vLLM's two model runners name them differently.
    for owner, listing in (("drafter", "_draft_attn_layer_names"), ("speculator", "draft_attn_layer_names")):
        if (found := getattr(getattr(runner, owner, None), listing, None)) is not None:
            return set(found)
    method = config.speculative_config.method
    raise UnsupportedModel(f"kvgraft cannot tell vLLM's draft layers for {method} from the model's")
