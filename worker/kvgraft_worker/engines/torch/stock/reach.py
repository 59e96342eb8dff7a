"""The code that a forward pass can reach, found from the names that its functions mention."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from kvgraft_worker.engines.torch.stock import libraries, source

# The modules whose functions are followed. The rest of a stock library loads, saves, logs or is compiled.
_FOLLOWED = (
    "peft.tuners.", "torch.nn.functional", "torch.nn.modules.", "transformers.activations",
    "transformers.cache_utils", "transformers.integrations.", "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils", "transformers.modeling_flash_attention_utils",
    "transformers.modeling_layers", "transformers.modeling_rope_utils", "transformers.models.",
    "transformers.pytorch_utils",
)  # fmt: skip
_NOT_FOLLOWED = ("torch.nn.modules.module", "transformers.integrations.peft", "transformers.integrations.hub")
# What Python and torch call without naming it.
_CALLED = (
    "forward", "__call__", "_call_impl", "__init__", "__getattr__", "__getattribute__", "__iter__",
    "__getitem__", "__len__", "__torch_function__", "__torch_dispatch__",
)  # fmt: skip
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OF_TENSORS = [f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")]
_OF_TENSORS += ["__neg__", "__invert__", "__setitem__", "__lt__", "__le__", "__gt__", "__ge__", "__eq__"]


@dataclass(frozen=True, slots=True)
class Binding:
    """A name in a module or a class, and the value that it had."""

    module: str
    scope: str
    """Empty in a module. Otherwise the class's name and a dot."""
    name: str
    namespace: Mapping[str, Any]
    value: object

    @property
    def path(self) -> str:
        return f"{self.module}.{self.scope}{self.name}"


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that some code names, and the strings it might give `getattr`."""
    found: set[str] = set()
    for inner in source.nested_code(code):
        found.update(inner.co_names)
        found.update(text for text in inner.co_consts if isinstance(text, str) and text.isidentifier())
    return frozenset(found)


def _is_followed(function: FunctionType) -> bool:
    if function.__name__ == "__init__":  # What it did shows in the constants.
        return False
    if not libraries.is_stock_function(function):  # It is followed once it has been found to be a patch.
        return False
    module = function.__globals__.get("__name__", "")
    return bool(module.startswith(_FOLLOWED) and not module.startswith(_NOT_FOLLOWED))


class Reach:
    """The code that a model's forward pass could run, and the names that it mentions.

    It grows as classes and callables are added, until every name that they mention has been followed.

    An attribute's name is looked up in every class, since code does not say whose attribute it is.
    """

    def __init__(self) -> None:
        self.names: set[str] = {*_CALLED, *_OF_TENSORS}
        self.named_by_patches: set[str] = set()
        self.classes: dict[type, None] = {torch.Tensor: None}
        self.functions: dict[FunctionType, None] = {}
        self.bindings: dict[tuple[str, str, str], Binding] = {}
        self._waiting: list[FunctionType] = []

    @property
    def size(self) -> int:
        """How much has been reached. It only grows."""
        return len(self.names) + len(self.named_by_patches) + len(self.bindings)

    def add(self, values: Iterable[object]) -> None:
        """Follow these classes and callables, and all that they lead to."""
        for value in values:
            self._note(value)
        while True:
            size = len(self.bindings)
            while self._waiting:
                self._follow(self._waiting.pop())
            for owner in list(self.classes):
                for name in self.names.intersection(vars(owner)):
                    self._bind(_module_of(owner), f"{owner.__qualname__}.", name, vars(owner))
            if size == len(self.bindings) and not self._waiting:
                return

    def add_patches(self, code: Sequence[object]) -> None:
        """Follow some code as `add` does, and also the functions in it that are not stock."""
        for function in code:
            if isinstance(function, FunctionType) and not libraries.is_stock_function(function):
                self.named_by_patches |= names_in(function.__code__)
                self._waiting.append(function)
        self.add(code)

    def _methods(self, owner: type) -> list[CodeType]:
        members = (vars(base)[name] for base in owner.__mro__ for name in self.names.intersection(vars(base)))
        return [f.__code__ for member in members for f in libraries.functions_in(member) if _is_followed(f)]

    def stored_by(self, owner: type) -> set[str]:
        """The attributes that a class's own stock methods assign while the model runs."""
        return {name for code in self._methods(owner) for name in source.stored_names(code)}

    def named_by(self, owner: type) -> set[str]:
        """The names that a class's own stock methods mention."""
        return {name for code in self._methods(owner) for name in names_in(code)}

    def _note(self, value: object) -> None:
        if isinstance(value, type):
            bases = (base for base in value.__mro__ if base.__module__.startswith(_FOLLOWED))
            if issubclass(value, torch.nn.Module) or not libraries.is_stock_module(value.__module__):
                bases = (base for base in value.__mro__ if _has_source(base))
            self.classes.update(dict.fromkeys(bases))
        for function in libraries.functions_in(value):
            if function not in self.functions:
                self.functions[function] = None
                if _is_followed(function):
                    self._waiting.append(function)

    def _bind(self, module: str, scope: str, name: str, namespace: Mapping[str, Any]) -> None:
        place = module, scope, name
        if place not in self.bindings:
            self.bindings[place] = Binding(module, scope, name, namespace, namespace[name])
            self._note(namespace[name])

    def _follow(self, function: FunctionType) -> None:
        names = names_in(function.__code__)
        self.names |= names
        for module, namespace in _namespaces(function, names):
            for name in names.intersection(namespace):
                if libraries.is_stock_module(module) and not name.startswith("__"):
                    self._bind(module, "", name, namespace)


def _module_of(owner: type) -> str:
    """Where a class is written."""
    return "torch._tensor" if owner is torch.Tensor else owner.__module__


def _has_source(owner: type) -> bool:
    return libraries.package_of(libraries.file_of(owner.__module__)) != "python" and owner is not object


def _namespaces(function: FunctionType, names: frozenset[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A function's globals, and the modules that it can name from there, as in `torch.nn.functional`."""
    seen = {function.__globals__.get("__name__", "")}
    waiting = [(*seen, function.__globals__)]
    while waiting:
        module, namespace = waiting.pop()
        if module in sys.modules:
            yield module, namespace
        for value in (namespace[name] for name in names.intersection(namespace)):
            if isinstance(value, ModuleType) and value.__name__ not in seen:
                seen.add(value.__name__)
                if libraries.package_of(libraries.file_of(value.__name__)) not in (None, "python"):
                    waiting.append((value.__name__, vars(value)))
