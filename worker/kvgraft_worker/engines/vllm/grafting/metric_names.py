"""The names of the connector's metrics, which are promised. This module needs no vLLM."""

from typing import get_args

from kvgraft.connection.misses import MissKind

# vLLM shows, and resets, only the metrics that have its prefix.
PREFIX = "vllm:kvgraft_"

BYPASSES = ("lora", "cache_salt", "multimodal", "prompt_embeds", "skip_prefix_cache")

PLAIN = {
    "hits": "Requests whose whole stored prefix was grafted.",
    "grafted_tokens": "Prompt tokens that were grafted and not computed.",
    "grafted_bytes": "Bytes of verified state written to the cache, over all ranks.",
    "fetched_bytes": "Uncompressed bytes read from the registry or the local cache, and not from memory.",
}
BY_REASON = {
    "misses": (
        "Requests for which nothing was grafted, or a failure cut the graft short.",
        [kind for kind in get_args(MissKind) if kind != "fresh"],
    ),
    "bypasses": ("Requests whose state depends on more than their tokens, or that refuse a cache.", BYPASSES),
}
