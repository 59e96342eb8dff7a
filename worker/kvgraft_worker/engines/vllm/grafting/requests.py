"""What the connector reads of one of vLLM's requests."""

from typing import Any

from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.engines.vllm import moved


def bypass(request: Any) -> str | None:
    """Return why no artifact can have a request's state, if it has more than the tokens that keys cover."""
    uses = {
        "multimodal": request.mm_features,
        "prompt_embeds": request.prompt_embeds is not None,
        "skip_prefix_cache": moved.refuses_cached_state(request),
        "lora": request.lora_request,  # Last, since it alone does not rule out a conversation.
    }
    return next((name for name, used in uses.items() if used), None)


def caller(request: Any) -> HashedCaller:
    """Return who sent a request. A connector gets its `cache_salt` and `vllm_xargs`, and not its `user`."""
    salt = {"cache_salt": request.cache_salt} if request.cache_salt else {}
    return HashedCaller.of_request((request.sampling_params.extra_args or {}) | salt)
