"""Noticing, without running a model, that its attributes or its code are not what they were.

Nothing here says whether a change matters. The canary, which is run again, decides that.
"""

import operator
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import PreTrainedConfig, masking_utils, modeling_rope_utils
from transformers.integrations import sdpa_attention

from kvgraft_worker.engines.transformers.weights import identity

Table: TypeAlias = dict[Any, Any] | list[Any] | set[Any]
Place: TypeAlias = tuple[int, object]
"""A table's id, and a key in it or None for all of it."""

REMEMBERED_POSITIONS = "rope_deltas"
"""Models that read images keep this from call to call. They ignore it when they are given positions."""

# torch's own tables of tensors and hooks are checked elsewhere.
_SKIPPED = {*vars(torch.nn.Module()), REMEMBERED_POSITIONS} - {"_modules", "training"}
_SCALARS = (float, int, bool, str)
_DEEPEST = 4
_SHARED_CODE = (torch, torch.nn.functional, torch.Tensor, masking_utils, modeling_rope_utils, sdpa_attention)


def _items(table: Table) -> dict[Any, Any]:
    return dict(table if isinstance(table, dict) else enumerate(table))


def _same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _SCALARS and old == new)


def _modes() -> list[object]:
    modes = (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    return [torch.get_default_dtype(), *map(type, modes)]


class Stamp:
    def __init__(
        self, modules: Sequence[torch.nn.Module], helpers: Iterable[object], ignored: Collection[Place] = ()
    ) -> None:
        """The code of the `helpers`, such as a cache and its layers, is watched too."""
        self._ignored = {*ignored, *((id(vars(module)), REMEMBERED_POSITIONS) for module in modules)}
        self._attributes = {id(vars(module)) for module in modules}
        self._tables: dict[int, tuple[Table, dict[Any, Any]]] = {}
        self._tensors: dict[Place, tuple[torch.Tensor, object]] = {}
        for module in modules:
            self._watch(vars(module), 0)
        self._views = [t.values() if isinstance(t, dict) else t for t, _ in self._tables.values()]
        self._values = list(chain.from_iterable(self._views))
        classes = dict.fromkeys(
            base for owner in {*map(type, (*modules, *helpers))} for base in owner.__mro__
        )
        files = {sys.modules.get(owner.__module__) for owner in classes} - {None}
        self._code = [vars(owner).values() for owner in (*classes, *files, *_SHARED_CODE)]
        self._code.append(masking_utils.AttentionMaskInterface._global_mapping.values())
        self._functions = self._current_functions()

    def _watch(self, table: Table, depth: int) -> None:
        if id(table) in self._tables or (id(table), None) in self._ignored or depth > _DEEPEST:
            return
        self._tables[id(table)] = table, (items := _items(table))
        for key, value in items.items():
            if (depth or key not in _SKIPPED) and (id(table), key) not in self._ignored:
                if isinstance(value, torch.Tensor):
                    self._tensors[id(table), key] = value, identity(value)
                elif isinstance(value, PreTrainedConfig):
                    self._watch(vars(value), depth + 1)
                elif isinstance(value, dict | list | set):
                    self._watch(value, depth + 1)

    def _current_functions(self) -> list[object]:
        return [*filter(callable, list(chain.from_iterable(self._code))), *_modes()]

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Those that are plain attributes, and neither parameters nor buffers."""
        return [tensor for tensor, _ in self._tensors.values()]

    def differences(self) -> Iterator[Place]:
        yield from (place for place, (tensor, was) in self._tensors.items() if identity(tensor) != was)
        if _identical(self._values, list(chain.from_iterable(self._views))):
            return
        for number, (table, old) in self._tables.items():
            new = _items(table)
            for key in old.keys() | new.keys():
                if (number, key) not in self._ignored and not _same(old.get(key, self), new.get(key, self)):
                    yield number, key if number in self._attributes else None

    def changed(self) -> bool:
        return any(self.differences()) or not _identical(self._functions, self._current_functions())

    def constants(self, named: Iterable[tuple[str, torch.nn.Module]]) -> Mapping[str, object]:
        """The modules' public numbers, such as a scale or a router's top k."""
        return {
            f"{path}.{name}": value
            for path, module in named
            for name, value in vars(module).items()
            if type(value) in (int, float, bool, type(None))
            and not name.startswith(("_", "training", "gradient"))
            and "dropout" not in f"{type(module).__name__.lower()}.{name}"
            and (id(vars(module)), name) not in self._ignored
        }


def _identical(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))
