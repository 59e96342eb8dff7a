"""The cache of a speculative decoder's own layers, such as EAGLE's and MTP's.

It cannot be rebuilt without running the model, so it is stored. A draft layer's row depends on the tokens
that follow it, which its step's key does not cover. So each step holds the draft rows of the step before it,
the first holds zeros, and a graft ends one step before the last that matches.
"""

from typing import Any

from vllm.distributed import get_pp_group

from kvgraft.errors import UnsupportedModel


def names(config: Any, worker: Any) -> set[str]:
    """Return the names of the draft layers on this rank. N-gram and Medusa drafting have none."""
    speculation = config.speculative_config
    if not (speculation and speculation.uses_draft_kv_cache() and get_pp_group().is_last_rank):
        return set()
    runner = worker.model_runner
    # vLLM's two model runners name them differently.
    for owner, listing in (("drafter", "_draft_attn_layer_names"), ("speculator", "draft_attn_layer_names")):
        if (found := getattr(getattr(runner, owner, None), listing, None)) is not None:
            return set(found)
    raise UnsupportedModel(
        f"kvgraft cannot tell vLLM's draft layers for {speculation.method} from the model's"
    )
