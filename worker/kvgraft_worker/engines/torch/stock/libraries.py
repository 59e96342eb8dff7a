"""Whose code a function is, and whether a library's file is as it was released."""

import base64
import csv
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, partial, partialmethod
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, MethodType

import torch

COMPARED = ("torch", "transformers", "peft")
"""The packages that compute, and whose code is compared with their source."""
# The others only wrap what those compute.
_STOCK = (*COMPARED, "accelerate", "kernels", "huggingface_hub", "kvgraft_worker")
_INSTALLED = ("site-packages", "dist-packages")


@cache
def _folders() -> dict[str, Path]:
    specs = {name: find_spec(name) for name in _STOCK}
    return {name: Path(spec.origin).parent for name, spec in specs.items() if spec and spec.origin}


@cache
def package_of(file: str) -> str | None:
    """The stock package that a source file belongs to: `python` for the standard library, or None."""
    path = Path(file)
    for name, folder in _folders().items():
        if path.is_relative_to(folder):
            return name
    if file.startswith("<frozen"):
        return "python"
    if path.is_relative_to(sysconfig.get_path("stdlib")) and not is_installed(file):
        return "python"
    return None


def is_installed(file: str) -> bool:
    return any(part in _INSTALLED for part in Path(file).parts)


def file_of(module_name: str) -> str:
    return getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or ""


def is_stock_module(name: str) -> bool:
    top = name.partition(".")[0]
    return top in sys.builtin_module_names or package_of(file_of(top)) is not None


def is_stock_function(function: FunctionType) -> bool:
    """Tell whether a function is stock by where its code lives, since a wrapper can take its name."""
    if function.__code__.co_qualname.startswith("__create_fn__."):  # `dataclass` wrote it, for any class.
        return True
    compiled = hasattr(function, "get_compiler_config") and not hasattr(function, "_torchdynamo_disable")
    return package_of(function.__code__.co_filename) is not None and not compiled


def closure_of(function: FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    return found


def _inner(value: object) -> list[object]:
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, partialmethod):
        return [value.func]
    if isinstance(value, type) or not callable(value):
        return []
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    if isinstance(value, partial):
        return [value.func, wrapped]
    if wrapped is not None:
        return [wrapped]
    if isinstance(value, FunctionType):
        return [held for held in closure_of(value).values() if isinstance(held, FunctionType)]
    if isinstance(value, torch.nn.Module):  # `kernels` puts a module in the place of a function.
        return [type(value).forward]
    return []


def layers_of(value: object) -> Iterator[object]:
    """A callable, and then all that it wraps."""
    seen = set()
    waiting = [value]
    while waiting:
        layer = waiting.pop()
        if layer is not None and id(layer) not in seen:
            seen.add(id(layer))
            yield layer
            waiting += _inner(layer)


def functions_in(value: object) -> list[FunctionType]:
    return [layer for layer in layers_of(value) if isinstance(layer, FunctionType)]


def bound_arguments(value: object) -> list[object]:
    """What a callable passes to the function that it wraps, on top of what it is given."""
    partials = (layer for layer in layers_of(value) if isinstance(layer, partial | partialmethod))
    return [argument for each in partials for argument in (*each.args, *each.keywords.values())]


def is_made_of_stock(value: object) -> bool:
    """Whether no code but stock code runs when it is called."""
    for layer in layers_of(value):
        if isinstance(layer, FunctionType):
            if not is_stock_function(layer):
                return False
        elif (
            not is_stock_module((layer if isinstance(layer, type) else type(layer)).__module__)
            or type(layer).__module__ == "unittest.mock"
        ):
            return False
    return True


@cache
def file_digest(file: str) -> str:
    """Return a file's digest as a wheel's RECORD spells it. It is read once, as the file itself was."""
    digest = hashlib.sha256(Path(file).read_bytes()).digest()
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")


@cache
def _released_digests(package: str) -> dict[str, str]:
    beside = [str(_folders()[package].parent)]
    records = (found.read_text("RECORD") or "" for found in metadata.distributions(name=package, path=beside))
    return {row[0]: row[1] for record in records for row in csv.reader(record.splitlines()) if row}


def edited_file(file: str) -> str | None:
    """A stock file's name within its package, if its content is not what the installer recorded."""
    package = package_of(file)
    if package not in COMPARED or not file.endswith(".py"):
        return None
    name = Path(file).relative_to(_folders()[package].parent).as_posix()
    return None if _released_digests(package).get(name) == file_digest(file) else name
