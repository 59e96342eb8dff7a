"""How one model differs from stock, as a field of its fingerprint."""

import copy
import operator
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers.utils.generic import GeneralInterface

from kvgraft.formats.fingerprint import Value
from kvgraft_worker.engines.torch import checksums, internals
from kvgraft_worker.engines.torch.stock import libraries, observers, source
from kvgraft_worker.engines.torch.stock.description import Description, names_by_id
from kvgraft_worker.engines.torch.stock.reach import Binding, Reach
from kvgraft_worker.engines.torch.tensors import Named
from kvgraft_worker.engines.transformers import attention, guards
from kvgraft_worker.engines.transformers.stamp import REMEMBERED_POSITIONS, Place

# torch's own tables are checked elsewhere. The others matter only in training, or say where a model is from.
_NOT_CONSTANTS = {
    *vars(torch.nn.Module()), REMEMBERED_POSITIONS, "gradient_checkpointing", "generation_config",
    "name_or_path", "padding_idx", "_hf_peft_config_loaded", "peft_config", "_gradient_checkpointing_func",
}  # fmt: skip
_SCALARS = (int, float, bool, str, type(None))
_MISSING = object()
# Where accelerate keeps a module's hook, and the method that the hook surrounds.
_HOOK = "_hf_hook"
_WRAPPED_FORWARD = "_old_forward"

Root = tuple[str, object]
"""A path, and a value there that is not stock."""


@dataclass(frozen=True, slots=True)
class _Attribute:
    """Stands for whatever an object holds under a name at the time, since a patch may assign it again."""

    owner: object
    name: str

    def read(self) -> object:
        return vars(self.owner).get(self.name)


def _unwrapped(module: Any) -> Any:
    """The layer that an adapter was put around."""
    while type(module).__module__.startswith("peft."):
        inner = internals.children_of(module).get("base_layer")
        if inner is None:
            inner = getattr(module, "original_module", None)
        if inner is None:
            break
        module = inner
    return module


def _build_stock(model: Any) -> Any:
    """What the model's class makes of its config, without weights. None if that takes more arguments."""
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            built = type(model)(copy.deepcopy(model.config))
            # BigBird replaces its own attention, for good, at its first short prompt.
            if hasattr(model.base_model, "set_attention_type"):
                built.base_model.set_attention_type(model.base_model.attention_type)
    except Exception:
        return None
    return built


def _is_own_method(module: torch.nn.Module, name: str, value: object) -> bool:
    """Whether an attribute is the class's own method, as accelerate wraps it or as a patch restored it."""
    method = getattr(type(module), "forward" if name == _WRAPPED_FORWARD else name, None)
    layers = list(libraries.layers_of(value))
    bound = any(isinstance(m, MethodType) and m.__func__ is method and m.__self__ is module for m in layers)
    adds_arguments = any(argument is not module for argument in libraries.bound_arguments(value))
    return bound and not adds_arguments and libraries.is_made_of_stock(value)


def _is_stock_hook(hook: object) -> bool:
    """Whether one of accelerate's hooks, and each that it holds, runs only accelerate's code."""
    patched = any(hasattr(type(hook), name) and callable(value) for name, value in vars(hook).items())
    held = getattr(hook, "hooks", ())
    return libraries.is_made_of_stock(hook) and not patched and all(map(_is_stock_hook, held))


def _is_stock_code(module: torch.nn.Module, name: str, value: object) -> bool:
    return _is_stock_hook(value) if name == _HOOK else _is_own_method(module, name, value)


def _foreign_modes() -> list[object]:
    modes = (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    return [mode for mode in modes if not libraries.is_stock_module(type(mode).__module__)]


class Comparison:
    """One model's differences from stock, and all that was looked at to find them.

    `roots` are the values that differ. They are described in whole, down to their closures and globals.
    """

    def __init__(
        self,
        model: Any,
        modules: Sequence[torch.nn.Module],
        cache: Sequence[object],
        rewritten: Collection[Place],
    ) -> None:
        """Compare a model with what its class builds from its config.

        `modules` also has the adapters around `model`. `cache` is a cache and its layers.

        Each forward pass changes the attributes that are `rewritten`.
        """
        self._modules = modules
        self._rewritten = rewritten
        self._model = model
        self._known = names_by_id(model)
        self._stock = _build_stock(model)
        self._stock_known = names_by_id(self._stock) if self._stock else {}
        self._working: set[str] = set()
        self._reach = Reach()
        self._compared: set[int] = set()
        configs = (module.config for module in model.modules() if hasattr(module, "config"))
        self._configs = list({id(config): config for config in configs}.values())
        self._implementations = {
            getattr(config, name, None)
            for config in self._configs
            for name in ("_attn_implementation", "_experts_implementation")
        }
        self._layer_types = {name for c in self._configs for name in getattr(c, "layer_types", None) or ()}
        self._classes = list(
            dict.fromkeys(map(type, chain(modules, cache, model.parameters(), _foreign_modes())))
        )
        self._reach.add(self._classes)
        self._reach.names.update(("update", "_compiled_call_impl", _HOOK, _WRAPPED_FORWARD))
        # Code that is not stock mentions more names, which may be those of more differences.
        size = None
        while size != self._reach.size:
            size = self._reach.size
            self._reach.add(function for _, function in self._registered())
            self._roots = [*self._foreign_code(), *self._other_constants("", model, self._stock)]
            self._roots += [*self._patched_adapters(), *self._read_by_patches(), *self._acting_hooks()]
            self._description = self._describe()
            self._reach.add_patches(self._description.code)
        self._checksums = checksums.of_each(self._description.tensors)
        self._watch()

    def _watch(self) -> None:
        bindings = list(self._reach.bindings.values())
        self._namespaces = [binding.namespace for binding in bindings if not binding.scope]
        self._globals = [binding.name for binding in bindings if not binding.scope]
        self._members = [vars(owner).values() for owner in self._reach.classes]
        self._registries = [b for b in bindings if isinstance(b.value, GeneralInterface | dict)]
        self._watched = self._look()

    def _look(self) -> list[object]:
        functions = self._reach.functions
        return [
            *map(dict.get, self._namespaces, self._globals),  # type: ignore[arg-type]
            *chain.from_iterable(self._members),
            *map(operator.attrgetter("__code__"), functions),
            *map(operator.attrgetter("__defaults__"), functions),
            *(function for _, function in self._registered(self._registries)),
            *(hook for _, hook in self._acting_hooks()),
            *_foreign_modes(),
            torch.get_default_dtype(),
        ]

    def _registered(self, bindings: Collection[Binding] | None = None) -> Iterator[Root]:
        """The attention, mask and expert functions that the model's config chooses by name."""
        for binding in list(self._reach.bindings.values()) if bindings is None else bindings:
            if isinstance(binding.value, GeneralInterface):
                for name in self._implementations:
                    function = attention.without_our_route(binding.value.get(name))
                    if function is not None:
                        yield f"{binding.name}.{name}", function
            elif isinstance(binding.value, dict):
                for name in self._layer_types.intersection(binding.value):
                    if libraries.functions_in(binding.value[name]):
                        yield f"{binding.name}.{name}", binding.value[name]

    def _foreign_code(self) -> Iterator[Root]:
        files = {function.__code__.co_filename for function in self._reach.functions}
        for binding in self._reach.bindings.values():
            file = libraries.file_of(binding.module)
            if libraries.package_of(file) in libraries.COMPARED:
                files.add(file)
                if not source.is_stock(binding.module, binding.scope, binding.name, binding.value):
                    yield binding.path, binding.value
        for file in files:
            if name := libraries.edited_file(file):
                yield name, libraries.file_digest(file)
        for path, function in self._registered():
            if not isinstance(function, FunctionType) or not libraries.is_made_of_stock(function):
                yield path, function
        for owner in self._classes:
            if not libraries.is_stock_module(owner.__module__):
                yield f"the class {owner.__qualname__}", owner
        for number, mode in enumerate(_foreign_modes()):
            yield f"torch's mode {number}", mode

    def _acting_hooks(self) -> Iterator[Root]:
        for place, hook in guards.hooks(self._modules):
            if not libraries.is_made_of_stock(hook) and not observers.only_looks(hook, self._reach.names):
                yield place, hook

    def _patched_adapters(self) -> Iterator[Root]:
        """Patches to the modules that have no stock twin. The fingerprint's `adapters` covers the rest."""
        for number, module in enumerate(self._modules):
            if id(module) in self._compared:
                continue
            for name in self._reach.names.intersection(vars(module)) - _NOT_CONSTANTS:
                value = vars(module)[name]
                is_code = name in (_HOOK, _WRAPPED_FORWARD) or callable(getattr(type(module), name, None))
                if (is_code or name in self._reach.named_by_patches) and not _is_stock_code(
                    module, name, value
                ):
                    yield f"module {number}.{name}", _Attribute(module, name)

    def _read_by_patches(self) -> Iterator[Root]:
        """Yield the config's values that patches name.

        A patch may read those of a config's values that the fingerprint leaves out.
        """
        for number, config in enumerate(self._configs):
            for name in self._reach.named_by_patches.intersection(getattr(config, "__dict__", ())):
                if name != "_name_or_path":
                    yield f"the patches' config {number}.{name}", _Attribute(config, name)

    def _other_constants(self, path: str, module: Any, stock: Any) -> Iterator[Root]:
        """What a module and those inside it hold that the `stock` one does not. That may be None."""
        module = _unwrapped(module)
        self._compared.add(id(module))
        if type(module) is not type(stock):
            yield f"{path}class", type(module)
            if not isinstance(module, type(stock)):
                stock = None
        names = (vars(module).keys() | (vars(stock).keys() if stock is not None else ())) & self._reach.names
        for name in names - _NOT_CONSTANTS:
            value = vars(module).get(name, _MISSING)
            stock_value = _MISSING if stock is None else vars(stock).get(name, _MISSING)
            if not self._is_stock_constant(path, module, name, value, stock_value):
                yield path + name, _Attribute(module, name)
        children = internals.children_of(module)
        stock_children = {} if stock is None else internals.children_of(stock)
        is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential | torch.nn.ModuleDict)
        for name in children.keys() | stock_children.keys():
            child = children.get(name)
            if child is None and stock_children.get(name) is not None:
                yield path + name, None
            elif child is not None and (is_list or name in stock_children or name in self._reach.names):
                yield from self._other_constants(f"{path}{name}.", child, stock_children.get(name))

    def _is_stock_constant(
        self, path: str, module: torch.nn.Module, name: str, value: object, stock_value: object
    ) -> bool:
        if type(value) is type(stock_value) and type(value) in _SCALARS and value == stock_value:
            return True
        if value is not _MISSING and _is_stock_code(module, name, value):
            return True
        if value is self._model.config and stock_value is getattr(self._stock, "config", None):
            return True
        if name not in self._reach.named_by_patches and self._is_no_setting(module, name, value):
            return True
        described = Description(self._known)
        described.add(path + name, value)
        stock = Description(self._stock_known)
        stock.add(path + name, stock_value)
        self._reach.add(described.code)
        return described.facts == stock.facts and not described.tensors and not described.has_foreign_code

    def _is_no_setting(self, module: torch.nn.Module, name: str, value: object) -> bool:
        """Whether stock code either writes this attribute itself, or does not read it in a forward pass."""
        if (id(vars(module)), name) in self._rewritten or (id(value), None) in self._rewritten:
            return True
        if "dropout" in f"{type(module).__name__.lower()}.{name}":
            return True
        if name == "vocab_size":
            # `resize_token_embeddings` adds one copy, and leaves those that are not read.
            is_the_configs = value == getattr(self._model.config.get_text_config(), name, None)
            return is_the_configs or name not in self._reach.named_by(type(module))
        return name in self._reach.stored_by(type(module))

    def _describe(self) -> Description:
        description = Description(self._known, self._working)
        for path, value in sorted(self._roots, key=operator.itemgetter(0)):
            description.add(path, value.read() if isinstance(value, _Attribute) else value)
        return description

    def _differing(self, now: Description) -> set[str]:
        before = self._description
        facts = {path for path, _ in before.facts.items() ^ now.facts.items()}
        # A patch may move or copy its tensor in each pass. One that stays is checksummed elsewhere.
        replaced = {
            path: tensor for path, tensor in now.tensors.items() if before.tensors.get(path) is not tensor
        }
        sums = checksums.of_each(replaced)
        return facts | {path for path in replaced if sums.get(path) != self._checksums.get(path)}

    @property
    def is_stock(self) -> bool:
        return not self._roots

    def ignore_working_state(self) -> None:
        """Leave out what a forward pass has just changed, such as a wrapper's count of its calls."""
        self._working |= self._differing(self._describe())
        self._description = self._describe()
        self._checksums = checksums.of_each(self._description.tensors)
        self._watched = self._look()

    @property
    def tensors(self) -> Named:
        """The tensors that the model computes with, and that are neither its parameters nor its buffers."""
        return list(self._description.tensors.items())

    @property
    def foreign_modules(self) -> set[str]:
        """The Python modules that the code which is not stock comes from."""
        return {str(getattr(code, "__module__", "")) for code in self._description.code}

    def changed(self) -> bool:
        now = self._look()
        if len(now) != len(self._watched) or not all(map(operator.is_, now, self._watched)):
            return True
        return bool(self._roots and self._differing(self._describe()))

    def fields(self) -> dict[str, Value]:
        """Return the model's first difference and a digest of them all, or nothing for a stock model."""
        return self._description.fields()
