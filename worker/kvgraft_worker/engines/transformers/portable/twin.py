"""A second set of a model's modules, on the same weights, for portable arithmetic to run.

The model itself may be the program's, in use on another thread, so nothing in it is changed. Its twin has
another attention, and its own copy of the tables that transformers computed at load with this machine's
arithmetic, such as the rotary frequencies.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from kvgraft_worker.engines.portable import cpu
from kvgraft_worker.engines.portable.kernels import Kernels
from kvgraft_worker.engines.portable.operators import PortableMode
from kvgraft_worker.engines.torch import internals
from kvgraft_worker.engines.torch.tensors import Named
from kvgraft_worker.engines.transformers import guards, weights
from kvgraft_worker.engines.transformers.portable import attention
from kvgraft_worker.engines.transformers.stamp import Stamp

# How far torch's own table may lie from ours. A table of sines multiplies its frequencies' errors.
_RELATIVE_ERROR = 1e-5
_ERROR_OF_SINES = 1e-3
_HOOK_TABLES = ("_hooks", "_hooks_with_kwargs", "_hooks_always_called")
_MAY_HOLD_MODULES = (Module, PreTrainedConfig, dict, list, tuple, set, MethodType, partial)


def _copied(model: Module, stand_in: Callable[[Tensor], Tensor]) -> Any:
    """Copy a model's modules and configs. Each tensor is replaced by a stand-in, and the rest is shared."""
    memo: dict[int, object] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name.endswith(_HOOK_TABLES) or not isinstance(value, _MAY_HOLD_MODULES):
                memo[id(value)] = value
        held = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
        memo |= {id(tensor): stand_in(tensor) for tensor in held if isinstance(tensor, Tensor)}
    return copy.deepcopy(model, memo)


class _TablesOnly(PortableMode):
    """Lets a model initialise its stand-ins for weights too. Those are on the meta device."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if any(isinstance(value, Tensor) and value.is_meta for value in (*args, *options.values())):
            return function(*args, **options)
        return super().__torch_function__(function, types, args, kwargs)


def _with_owners(module: Module, owner: Any = None) -> Iterator[tuple[Module, Any]]:
    """Yield each module, with the nearest model around it, which knows how to initialise it."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    yield module, owner
    for child in module.children():
        yield from _with_owners(child, owner)


def _is_near(ours: Tensor, loaded: Tensor) -> bool:
    limits = torch.finfo(loaded.dtype)
    return torch.allclose(
        ours,
        loaded.float().cpu(),
        rtol=max(limits.eps, _RELATIVE_ERROR),
        atol=_ERROR_OF_SINES if ours.ndim > 1 else limits.smallest_normal * limits.eps,
    )


def _compute_tables_again(twin: Module, kernels: Kernels) -> Named:
    """Give a twin its own tables. Return those that it keeps, since they do not follow from its config."""
    hollow = _copied(twin, lambda tensor: torch.empty_like(tensor, device="meta"))
    kept: list[tuple[str, Tensor]] = []
    for (module, _), (blank, owner) in zip(_with_owners(twin), _with_owners(hollow), strict=True):
        loaded = internals.unsaved_buffers_of(module)
        floats = {name: table for name, table in loaded.items() if table.is_floating_point()}
        for name, table in floats.items():
            internals.buffers_of(blank)[name] = torch.full(
                table.shape, torch.nan, dtype=torch.float32, device="cpu"
            )
        if floats:
            with torch.device("cpu"), cpu.default_flags(), _TablesOnly(kernels):
                owner._init_weights(blank)  # noqa: SLF001 (the public call would do every module, and patch torch)
        in_use = dict(weights.own_buffers(module))
        for name, table in loaded.items():
            ours = getattr(blank, name)
            if name in floats and (name not in in_use or _is_near(ours, table)):
                internals.buffers_of(module)[name] = ours.to(table.device)
            else:
                kept.append((f"{len(kept)} {name}", table))
    attributes = [table for table in Stamp(list(twin.modules())).tensors if not table.is_meta]
    return [*kept, *((f"attribute {number}", table) for number, table in enumerate(attributes))]


class Twin:
    """A model's twin. `kept_tables` are the tables that it shares with the model, for the fingerprint."""

    def __init__(self, model: Module, kernels: Kernels, attention_name: str) -> None:
        self.model = _copied(model, lambda tensor: tensor).eval()
        self.kept_tables = _compute_tables_again(self.model, kernels)
        for module, original in zip(self.model.modules(), model.modules(), strict=True):
            vars(module).update({attention.KERNELS: kernels, guards.ORIGINAL: original})
        held = (value for module in self.model.modules() for value in vars(module).values())
        for config in {id(value): value for value in held if isinstance(value, PreTrainedConfig)}.values():
            # The public calls refuse a model that does not use the attention interface, and log that.
            config._attn_implementation = attention_name  # noqa: SLF001
            config._experts_implementation = "eager"  # noqa: SLF001
