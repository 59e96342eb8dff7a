"""Keeping a caller's model a function of its fingerprint while we run it, and as it was afterwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import Cache

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.engines.torch import checksums, internals

_WATCHED = "kvgraft_watches"
ORIGINAL = "kvgraft_original"
"""The attribute under which a module of a portable twin holds the module that it was copied from."""


@contextmanager
def evaluating(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Take modules out of training mode for a while, since dropout would make every run differ."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@lru_cache(maxsize=4096)
def _is_stock(forward: Any) -> bool:
    """Tell whether a `forward` is stock by where its code lives, since a wrapper can take its name."""
    package = getattr(forward, "__globals__", {}).get("__name__", "").partition(".")[0]
    inner = getattr(forward, "__wrapped__", None)
    return package in ("torch", "transformers", "kernels", "peft") and (inner is None or _is_stock(inner))


def are_stock(modules: Sequence[torch.nn.Module]) -> bool:
    """Tell whether every `forward` is stock. A caller's own may keep the cache that it is given."""
    wrapped = any("forward" in vars(module) for module in modules)
    return not wrapped and all(_is_stock(kind.forward) for kind in {type(module) for module in modules})


def _marks(values: object) -> tuple[list[tuple[int, int]], dict[int, bytes]]:
    """Note which tensors some values hold, and what is in them. An edit of `.data` leaves no other trace."""
    leaves = tree_leaves(values)
    layers = [layer for leaf in leaves if isinstance(leaf, Cache) for layer in leaf.layers]
    leaves += tree_leaves([vars(layer) for layer in layers])
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    versions = [(id(tensor), internals.version_of(tensor)) for tensor in tensors]
    return versions, checksums.of_each(dict(enumerate(tensors)))


def _watched(hook: Callable[..., Any]) -> Callable[..., Any]:
    def watch(module: torch.nn.Module, *values: Any) -> Any:
        if ORIGINAL in vars(module):
            # A hook only looks, so it gets the module that it knows, and torch's own functions.
            with internals.torchs_own_functions():
                return watch(vars(module)[ORIGINAL], *values)
        before = _marks(values)
        result = hook(module, *values)
        unchanged = result is None or _marks(result) in (before, _marks(values[-1]))
        if not unchanged or _marks(values) != before:
            raise UnsupportedModel(
                f"a forward hook on a {type(module).__name__} changes what the model computes, which no "
                "fingerprint can cover: remove the hook"
            )
        return result

    vars(watch)[_WATCHED] = hook
    return watch


def _hook_tables(modules: Sequence[torch.nn.Module]) -> list[Any]:
    in_use = (table for module in modules for table in internals.forward_hooks_of(module) if table)
    return [*internals.global_forward_hooks(), *in_use]


def hooks(modules: Sequence[torch.nn.Module]) -> Iterator[tuple[str, object]]:
    """Each forward hook as its owner gave it, and words for its place."""
    tables = list(internals.global_forward_hooks())
    tables += [table for module in modules for table in internals.forward_hooks_of(module)]
    for place, table in enumerate(tables):
        for hook in table.values():
            while _WATCHED in getattr(hook, "__dict__", ()):
                hook = vars(hook)[_WATCHED]
            yield f"the forward hook at {place}", hook


def hook_keys(modules: Sequence[torch.nn.Module]) -> set[int]:
    return {key for table in _hook_tables(modules) for key in table}


@contextmanager
def watching_hooks(modules: Sequence[torch.nn.Module]) -> Iterator[bool]:
    """Refuse, while the block runs, any hook that alters a tensor. Yield whether there is a hook."""
    hooks = [(table, key, hook) for table in _hook_tables(modules) for key, hook in table.items()]
    for table, key, hook in hooks:
        table[key] = _watched(hook)
    try:
        yield bool(hooks)
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook
