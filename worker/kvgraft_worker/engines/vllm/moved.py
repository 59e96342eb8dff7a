"""What vLLM keeps in different places, or under different names, in the releases that kvgraft supports."""

import importlib
from types import ModuleType
from typing import Any

from kvgraft_worker.engines.vllm import version


def cli_args() -> ModuleType:
    """Return the module that defines the flags of `vllm serve`."""
    package = "common" if version.series() >= (0, 33) else "launchers"
    return importlib.import_module(f"vllm.entrypoints.{package}.cli_args")


def refuses_cached_state(request: Any) -> bool:
    """Return whether vLLM would drop a connector's hit for this request, as for prompt log-probabilities."""
    if version.series() >= (0, 34):
        # `skip_reading_external_kv` also holds after a failed load, which is no wish of the request's.
        return request.prefix_cache_hit_limit is not None
    return bool(request.skip_reading_prefix_cache)
