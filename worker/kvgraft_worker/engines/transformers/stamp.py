"""Noticing, without running a model, that its attributes are not what they were.

Nothing here says whether a change matters. The comparison with stock and the canary decide that.
"""

import operator
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedConfig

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


def _items(table: Table) -> dict[Any, Any]:
    return dict(table if isinstance(table, dict) else enumerate(table))


def _same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _SCALARS and old == new)


class Stamp:
    """The attributes of some modules, and of the tables and configs that those hold, at one moment."""

    def __init__(self, modules: Sequence[torch.nn.Module], ignored: Collection[Place] = ()) -> None:
        self._ignored = {*ignored, *((id(vars(module)), REMEMBERED_POSITIONS) for module in modules)}
        self._attributes = {id(vars(module)) for module in modules}
        self._tables: dict[int, tuple[Table, dict[Any, Any]]] = {}
        self._tensors: dict[Place, tuple[torch.Tensor, object]] = {}
        for module in modules:
            self._watch(vars(module), 0)
        self._views = [t.values() if isinstance(t, dict) else t for t, _ in self._tables.values()]
        self._values = list(chain.from_iterable(self._views))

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

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The tensors that are plain attributes, and neither parameters nor buffers."""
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
        return any(self.differences())


def _identical(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))
