"""Which vLLM kvgraft works with. It relies on vLLM's internals, which change with every release."""

from kvgraft.errors import UnsupportedModel

_SERIES = "0.32"


def require_supported() -> None:
    import vllm

    if not vllm.__version__.startswith(f"{_SERIES}."):
        raise UnsupportedModel(
            f"kvgraft works with vLLM {_SERIES}, and this is {vllm.__version__}: "
            "in a clone of kvgraft, run pip install '.[vllm]'"
        )
