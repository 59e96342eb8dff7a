"""The names of the connector's metrics, which are promised. This module needs no vLLM."""

from typing import get_args

from kvgraft.connection.misses import MissKind

# vLLM shows, and resets, only the metrics that have its prefix.
PREFIX = "vllm:kvgraft_"

BYPASSES = ("lora", "multimodal", "prompt_embeds", "skip_prefix_cache", "self_check", "slow_link")

PLAIN = {
    "hits": "Requests whose whole stored prefix was grafted.",
    "grafted_tokens": "Prompt tokens that were grafted and not computed.",
    "served_tokens": "Those of the grafted tokens that came from a conversation, and not from an artifact.",
    "stored_turns": "Turns of conversations that were stored, over all ranks.",
    "dropped_turns": "Prompts whose storing was given up, over all ranks.",
    "grafted_bytes": "Bytes of verified state written to the cache, over all ranks.",
    "fetched_bytes": "Uncompressed bytes read from the registry or the local cache, and not from memory.",
}
BY_REASON = {
    "misses": (
        "Requests for which nothing was grafted, or a failure cut the graft short.",
        [kind for kind in get_args(MissKind) if kind != "fresh"],
    ),
    "bypasses": ("Requests that were computed on purpose, whatever was stored.", BYPASSES),
    "checks": ("Comparisons of stored state with this server's own.", ("passed", "failed", "unfinished")),
}
