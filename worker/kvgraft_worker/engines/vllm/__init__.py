"""vLLM: a connector that grafts while it serves, and an engine that deposits and replays."""

from importlib.util import find_spec

from kvgraft.errors import KvgraftError


def require_installed() -> None:
    if not find_spec("vllm"):
        raise KvgraftError("this needs vLLM: in a clone of kvgraft, run pip install '.[vllm]'")
