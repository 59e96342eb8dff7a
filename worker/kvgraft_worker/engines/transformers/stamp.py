"""Noticing, without running a model, that its attributes or its code are not what they were.

Nothing here says whether a change matters. The canary, which is run again, decides that.
"""

import inspect
import operator
import sys
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import PreTrainedConfig, masking_utils, modeling_rope_utils
from transformers.integrations import sdpa_attention

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.formats.fingerprint import Value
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

_first_constants: WeakKeyDictionary[torch.nn.Module, dict[str, object]] = WeakKeyDictionary()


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

    def edits(self, model: torch.nn.Module) -> dict[str, Value]:
        """A field for the constants that have changed since any worker first saw this model.

        One such as a top k may matter only in prompts that are longer than the canary's.
        """
        first = _first_constants.setdefault(model, {})
        now = {
            f"{path}.{name}": value
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if type(value) in (int, float, bool, type(None))
            and name in _constant_names(cast(Hashable, type(module)))
            and (id(vars(module)), name) not in self._ignored
        }
        edits = sorted(
            (name, repr(value)) for name, value in now.items() if first.setdefault(name, value) != value
        )
        return {"edited": f"{edits[0][0]:.100} {Digest.of(canonical.encode(edits)).short}"} if edits else {}


@lru_cache(maxsize=4096)
def _constant_names(kind: Any) -> set[str]:
    """The public attributes that a class's own code names, but for those that matter only in training."""
    methods = (
        inspect.unwrap(f) for base in kind.__mro__ for f in vars(base).values() if inspect.isfunction(f)
    )
    names = {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
    return {
        name
        for name in names
        if not name.startswith(("_", "training", "gradient"))
        and "dropout" not in f"{kind.__name__.lower()}.{name}"
    }


def _identical(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))
