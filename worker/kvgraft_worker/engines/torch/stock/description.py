"""Values and code that are not stock, as facts that are equal in every process where they are the same."""

import enum
import sys
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from functools import cache, partial, partialmethod
from itertools import chain
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import UnsupportedModel
from kvgraft.formats.fingerprint import Value
from kvgraft_worker.base import environment
from kvgraft_worker.engines.torch import configuration
from kvgraft_worker.engines.torch.stock import libraries, reach, source
from kvgraft_worker.engines.torch.tensors import digest_of

MOST_FACTS = 100_000
_DEEPEST = 60
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, torch.dtype, np.generic)
_HOLD_SETTINGS = (dict, list, tuple, set, frozenset, SimpleNamespace, ContextVar, torch.Tensor)
# What Python keeps in a class for itself.
_OF_PYTHON = (
    "__dict__", "__doc__", "__module__", "__weakref__", "__annotations__", "__firstlineno__",
    "__dataclass_fields__", "__slotnames__", "_abc_impl",
)  # fmt: skip


def _spelled(constant: object) -> str:
    if isinstance(constant, CodeType):
        return ""  # `_code_digest` visits it too.
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


@cache
def _code_digest(code: CodeType) -> str:
    """Return a digest of what some code does, and not of where it was written."""
    parts = [(c.co_code, c.co_names, [*map(_spelled, c.co_consts)]) for c in source.nested_code(code)]
    return Digest.of(repr(parts).encode()).hex


def _installed_version(package: str) -> str:
    return f"{package} {getattr(sys.modules.get(package), '__dict__', {}).get('__version__', '')}"


def names_by_id(model: torch.nn.Module) -> dict[int, str]:
    """A model's own parts, which code may refer to. They are compared, or hashed, by themselves."""
    known = {id(module): f"the module {path}" for path, module in model.named_modules()}
    tensors = chain(model.named_parameters(), model.named_buffers())
    return known | {id(tensor): f"the weight {path}" for path, tensor in tensors}


class Description:
    """What some values hold, however deeply, as a fact for each path to a part of them.

    Tensors are only collected, since they are large. So is the code that was met.
    """

    def __init__(self, known: Mapping[int, str], skipped: Collection[str] = ()) -> None:
        """Start an empty description.

        `known` names objects, by their ids, that are covered elsewhere. `skipped` paths are left out.
        """
        self.facts: dict[str, str] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.code: list[object] = []
        self.has_foreign_code = False
        self._known = known
        self._skipped = skipped
        # Each value is held, so that its id cannot pass to another.
        self._seen: dict[int, tuple[str, object]] = {}

    def add(self, path: str, value: object, depth: int = 0) -> None:
        if path in self._skipped:
            return
        if len(self.facts) > MOST_FACTS or depth > _DEEPEST:
            raise UnsupportedModel(
                f"code that is not stock holds too much state to fingerprint, at {path:.150}: "
                "let it refer only to the values that it needs"
            )
        if isinstance(value, _PLAIN):
            self.facts[path] = repr(value)
        elif id(value) in self._known:
            self.facts[path] = self._known[id(value)]
        elif id(value) in self._seen and not isinstance(value, tuple):
            self.facts[path] = f"as {self._seen[id(value)][0]}"
        else:
            self._seen[id(value)] = path, value
            self.facts[path], parts = self._take_apart(path, value)
            for name, part in parts:
                self.add(f"{path}.{name}", part, depth + 1)

    def fields(self) -> dict[str, Value]:
        """A fingerprint's `edited`, if anything was added: the first path, and a digest of everything."""
        facts = sorted(self.facts.items())
        if not facts:
            return {}
        digest = Digest.of(canonical.encode([ascii(facts), digest_of(list(self.tensors.items()))]))
        return {"edited": f"{facts[0][0]:.100} {digest.hex[:32]}"}

    def _take_apart(self, path: str, value: Any) -> tuple[str, Iterable[tuple[object, object]]]:
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
            return f"a tensor of {value.dtype} {list(value.shape)}", ()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {Digest.of(value.tobytes())}", ()
        if isinstance(value, torch.device):
            return value.type, ()
        if isinstance(value, PreTrainedConfig):
            return repr(sorted(configuration.flattened(value.to_dict(), ""))), ()
        if isinstance(value, PreTrainedTokenizerBase):  # Its other state changes with each use.
            return f"a tokenizer of {len(value)}", [("special", value.all_special_ids)]
        if isinstance(value, ContextVar):
            return "a context variable", [("value", _current(value))]
        if isinstance(value, ModuleType):
            return f"the module {value.__name__}", ()
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, MethodType):
            return "a method", [("function", value.__func__), ("self", value.__self__)]
        if isinstance(value, partial | partialmethod):
            return "a partial call", enumerate([value.func, value.args, value.keywords])
        if isinstance(value, property | staticmethod | classmethod):
            return type(value).__name__, enumerate(libraries.functions_in(value)[:1])
        if isinstance(value, BuiltinFunctionType):
            return f"the operator {value.__qualname__}", ()
        if type(value) in (list, tuple, torch.Size):
            return f"{len(value)} items", enumerate(list(value))
        if type(value) in (set, frozenset):
            return f"a set of {len(value)}", enumerate(sorted(value, key=repr))
        if type(value) is dict:
            return f"a table of {len(value)}", self._items(value)
        return "an object", [("class", type(value)), ("state", _state(value))]

    def _items(self, table: dict[Any, Any]) -> Iterable[tuple[object, object]]:
        for number, (key, value) in enumerate(list(table.items())):
            if isinstance(key, _PLAIN):
                yield repr(key), value
            else:
                yield number, (key, value)

    def _function(self, function: FunctionType) -> tuple[str, Iterable[tuple[object, object]]]:
        self.code.append(function)
        code = function.__code__
        held = libraries.closure_of(function)
        if libraries.is_stock_function(function):
            # What a decorator holds besides the function is the library's own business.
            wrapped = getattr(function, "__wrapped__", None)
            name = f"{function.__globals__.get('__name__')}.{code.co_qualname}"
            if wrapped is not None:
                return name, [("wrapped", wrapped)]
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            numbers = [value for value in defaults if type(value) in (int, float)]
            return name, [*held.items(), ("defaults", numbers)]
        self.has_foreign_code = True
        held |= {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
        names = reach.names_in(code)
        read = {name: function.__globals__[name] for name in sorted(names.intersection(function.__globals__))}
        read |= {f"attribute {name}": value for name, value in vars(function).items() if name in names}
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        for name, value in [*held.items(), *read.items()]:
            if isinstance(value, ModuleType):
                read |= _globals_of(name, value, names, package)
        if names & {"environ", "getenv"}:
            read |= environment.fingerprint_fields(sorted(names))
        if not libraries.is_installed(code.co_filename):
            return _code_digest(code), (held | read).items()
        return f"{_code_digest(code)} of {_installed_version(package)}", (
            held | _settings(read, package)
        ).items()

    def _class(self, owner: type) -> tuple[str, Iterable[tuple[object, object]]]:
        self.code.append(owner)
        name = f"{owner.__module__}.{owner.__qualname__}"
        if libraries.is_stock_module(owner.__module__):
            return name, ()
        self.has_foreign_code = True
        members = {key: value for key, value in vars(owner).items() if key not in _OF_PYTHON}
        if not libraries.is_installed(libraries.file_of(owner.__module__)):
            return owner.__qualname__, [("bases", owner.__bases__), *members.items()]
        package = owner.__module__.partition(".")[0]
        settings = _settings(members, package)
        return f"{name} of {_installed_version(package)}", [("bases", owner.__bases__), *settings.items()]


def _settings(values: Mapping[str, object], package: str) -> dict[str, object]:
    """What can set how an installed package computes. Its loggers, compilers and handles are left out."""
    found: dict[str, object] = {}
    for name, value in values.items():
        if isinstance(value, (*_PLAIN, *_HOLD_SETTINGS)):
            found[name] = value
        elif functions := libraries.functions_in(value):
            if any(each.__globals__.get("__name__", "").partition(".")[0] == package for each in functions):
                found[name] = functions
        elif (value if isinstance(value, type) else type(value)).__module__.partition(".")[0] == package:
            attributes = getattr(value, "__dict__", {}).items()
            found[name] = {
                key: each for key, each in attributes if isinstance(each, _PLAIN) and key[:2] != "__"
            }
    return found


def _globals_of(path: str, module: ModuleType, names: frozenset[str], package: str) -> dict[str, object]:
    """What a function of `package` can read from a module, as in `settings.LIMIT`."""
    is_its_own = module.__name__.partition(".")[0] == package
    is_installed = libraries.is_installed(libraries.file_of(module.__name__))
    if libraries.is_stock_module(module.__name__):
        return {}
    found: dict[str, object] = {}
    for name in sorted(names.intersection(vars(module))):
        value = vars(module)[name]
        if is_its_own or not is_installed or isinstance(value, _PLAIN):
            found[f"{path}.{name}"] = value
        if isinstance(value, ModuleType) and value.__name__.startswith(f"{module.__name__}."):
            found |= _globals_of(f"{path}.{name}", value, names, package)
    return found


def _current(variable: ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return None


def _state(value: Any) -> object:
    """What pickle would save of an object. A lock or a file has nothing that a model computes with."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced
    _, arguments, *rest = reduced
    state, items, pairs = [*rest, None, None, None][:3]
    return arguments, state, list(items or ()), list(pairs or ())
