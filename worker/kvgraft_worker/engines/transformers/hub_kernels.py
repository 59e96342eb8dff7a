"""Kernels from the Hugging Face hub: code that transformers downloads, and then runs.

A model that kvgraft loads runs none. A caller's model may, and its fingerprint then names them.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from transformers.integrations import hub_kernels

from kvgraft.errors import UnsupportedModel
from kvgraft.formats.fingerprint import Value

# transformers can widen these checkpoints as it loads them, and otherwise needs a kernel from the hub.
_CAN_BE_WIDENED = ("mxfp4", "fp8")
_BUILT_IN_EXPERTS = (None, "eager", "batched_mm", "grouped_mm")

# The names by which transformers calls the function that fetches: a module's, and the name in it.
_FETCHERS = (("kernels", "get_kernel"), (hub_kernels.__name__, "get_kernel_hub"))

_refusing: ContextVar[bool] = ContextVar("kvgraft_refuses_hub_kernels", default=False)


def _unless_refused(fetch: Callable[..., object]) -> Callable[..., object]:
    @wraps(fetch)
    def guarded(*arguments: object, **options: object) -> object:
        if _refusing.get():
            kernel = str(arguments[0] if arguments else options.get("repo_id"))
            raise UnsupportedModel(
                f"this model would download and run the kernel {kernel:.100}, and kvgraft runs no "
                "fetched code: choose another --attention or checkpoint, or load it yourself for "
                "Worker.from_transformers"
            )
        return fetch(*arguments, **options)

    return guarded


@cache
def _guard_fetchers() -> None:
    """Wrap the functions that fetch kernels, once for a process. Outside `refused` they are unchanged."""
    for module, name in _FETCHERS:
        if fetch := getattr(sys.modules.get(module), name, None):
            setattr(sys.modules[module], name, _unless_refused(fetch))


@contextmanager
def refused() -> Iterator[None]:
    """Let this thread fetch no kernel. Quantisers and attention ignore `use_kernels=False`."""
    _guard_fetchers()
    token = _refusing.set(True)
    try:
        yield
    finally:
        _refusing.reset(token)


def widen_if_quantised(config: Any) -> None:
    """Ask for plain weights where the packed ones could be multiplied only by a kernel from the hub."""
    settings = getattr(config, "quantization_config", None)
    if isinstance(settings, dict) and settings.get("quant_method") in _CAN_BE_WIDENED:
        settings["dequantize"] = True


def fields(model: Any, foreign_modules: Collection[str]) -> dict[str, Value]:
    """Return the fingerprint's fields for the hub's kernels that a model may use.

    `foreign_modules` are where the model's code comes from, if it is not stock.
    """
    loaded: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    # These reach their kernels through transformers' own functions, so any that is loaded may be theirs.
    uses_any = any(
        "/" in str(getattr(config, "_attn_implementation", ""))
        or "flash" in str(getattr(config, "_attn_implementation", ""))
        or getattr(config, "_experts_implementation", None) not in _BUILT_IN_EXPERTS
        or getattr(config, "quantization_config", None) is not None
        for config in configs
    )
    packages = {name.partition(".")[0] for name in foreign_modules}
    used = [kernel for kernel in loaded if uses_any or kernel.module.__name__.partition(".")[0] in packages]
    return {f"kernel.{kernel.metadata.name}": str(kernel.metadata.id) for kernel in used}
