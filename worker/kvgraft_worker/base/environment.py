"""Every environment variable that the worker reads or sets."""

import math
import os
import re
from collections.abc import Iterable

from kvgraft.base import units


def memory_cache_size() -> int | None:
    return units.size_in(os.environ, "KVGRAFT_MEMORY_CACHE_SIZE")


def device_cache_size() -> int | None:
    return units.size_in(os.environ, "KVGRAFT_DEVICE_CACHE_SIZE")


def graft_deadline() -> float | None:
    """The least time that an automatic graft may lose, in seconds."""
    given = os.environ.get("KVGRAFT_GRAFT_DEADLINE", "").strip()
    if given.lower() == "off":
        return math.inf
    return units.duration(given, "KVGRAFT_GRAFT_DEADLINE").total_seconds() if given else None


def chat_date() -> str:
    """The date that chat templates are given in place of today's."""
    return os.environ.get("KVGRAFT_CHAT_DATE", "").strip()


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def requires_gpu() -> bool:
    return _is_on("KVGRAFT_REQUIRE_GPU")


def deterministic() -> bool:
    """It changes the attention kernel, so by default a model runs as stock transformers runs it."""
    return _is_on("KVGRAFT_DETERMINISTIC")


def fingerprint_fields(names: Iterable[str]) -> dict[str, str]:
    """For an engine's own variables that change its bits."""
    return {f"env.{name}": os.environ[name] for name in names if os.environ.get(name)}


def names_matching(pattern: re.Pattern[str]) -> list[str]:
    return list(filter(pattern.fullmatch, os.environ))


def batch_invariant() -> bool:
    """vLLM's mode in which a token's result does not depend on what is computed beside it."""
    return os.environ.get("VLLM_BATCH_INVARIANT", "").strip() == "1"


def ask_for_repeatable_cublas() -> None:
    """cuBLAS reads this once, so it works only before the first matrix product of the process."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def quieten_vllm() -> None:
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def turn_off_onnx_telemetry() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
