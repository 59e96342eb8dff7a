"""Callers' conversations on real `vllm serve` processes that store served state."""

import secrets
from collections import Counter

import pytest

from tests.support import engines
from tests.support.servers import wait_until

STEP = 128


def config(model, **more):
    """vLLM's default batching and prefix caching. `connector` has more of the connector's options."""
    connector = engines.transfer_config(
        **{"conversations": True, "self_check": True, "step": STEP, "deadline": 60}
        | more.pop("connector", {})
    )
    return {
        "model": model,
        "dtype": "float32",
        "enforce-eager": True,
        "kv-cache-memory-bytes": 1 << 26,
        "max-model-len": 1024,
        "enable-prompt-tokens-details": True,
        "kv-transfer-config": connector,
    } | {flag.replace("_", "-"): value for flag, value in more.items()}


class Chats(engines.VllmServer):
    """A server whose prefix cache a test can empty."""

    def __init__(self, folder, config, *flags, **environment):
        own = {"VLLM_SERVER_DEV_MODE": "1", "TORCHDYNAMO_DISABLE": "1"}
        super().__init__(folder, config, *flags, **own | environment)

    def reply(self, prompt, caller=None, **options):
        """Return the greedy reply, the scores of its first token, and the count of cached tokens."""
        named = {"vllm_xargs": {"user": caller}} if caller else {}
        asked = {"max_tokens": 8, "ignore_eos": True, "logprobs": 5, "return_token_ids": True}
        whole = self.complete(prompt, **asked | named | options)
        [choice] = whole["choices"]
        cached = (whole["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return choice["token_ids"], sorted(choice["logprobs"]["top_logprobs"][0].values()), cached

    def cold_reply(self, prompt, **options):
        """Prompt log-probabilities make a request pass both vLLM's cache and kvgraft by."""
        return self.reply(prompt, prompt_logprobs=0, cache_salt=secrets.token_hex(), **options)

    def cached(self, prompt, caller=None, *, within=1e-3, **options):
        """Ask with vLLM's own cache empty, compare with a cold reply, and return the cached tokens."""
        wait_until(lambda: self.post("/reset_prefix_cache").get("success", True))
        tokens, scores, cached = self.reply(prompt, caller, **options)
        options.pop("cache_salt", None)
        cold_tokens, cold_scores, _ = self.cold_reply(prompt, **options)
        assert scores == pytest.approx(cold_scores, abs=within)
        assert within > 1e-3 or tokens == cold_tokens
        return cached

    def wait_for(self, name, count=1):
        """A metric moves only at a pass, which each try causes."""
        wait_until(lambda: self.complete([5]) and Counter(self.counts())[name] >= count, 60)


def wait_for_stored(registry, caller, tokens, count=1):
    """Wait until `count` of a caller's conversations, one for each rank, have so many tokens."""
    wait_until(
        lambda: sum(each.tokens == tokens for each in registry.conversations.list(caller)) >= count, 60
    )
