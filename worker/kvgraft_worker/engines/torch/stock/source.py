"""Whether a name in a stock module or class still has the value that its source file gives it."""

import ast
import dis
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType

import torch

from kvgraft_worker.engines.torch.stock import libraries

_CONSTANT = (ast.Constant, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load)
_UNKNOWN = object()


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


class _File:
    """A source file: its compiled functions and, by class, its literal tuples and what binds each name."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._statements: dict[tuple[str, str], list[ast.stmt]] | None = None
        self.functions: dict[str, list[CodeType]] = defaultdict(list)
        self.tuples: dict[str, set[str]] = defaultdict(set)
        if path.endswith(".py") and (compiled := SourceFileLoader("stock", path).get_code("stock")):
            for code in nested_code(compiled):
                self.functions[code.co_qualname].append(code)
                scope = "" if code is compiled else f"{code.co_qualname}."
                self.tuples[scope].update(repr(each) for each in code.co_consts if isinstance(each, tuple))

    def statements(self, scope: str, name: str) -> list[ast.stmt]:
        if self._statements is None:
            self._statements = defaultdict(list)
            if self._path.endswith(".py"):
                self._index(ast.parse(Path(self._path).read_bytes()).body, "", self._statements)
        return self._statements.get((scope, name), [])

    def _index(
        self, body: Sequence[ast.AST], scope: str, into: dict[tuple[str, str], list[ast.stmt]]
    ) -> None:
        for node in body:
            if not isinstance(node, ast.stmt | ast.ExceptHandler):
                continue
            for name in _bound_names(node):
                into[scope, name].append(node)  # type: ignore[arg-type]
            if isinstance(node, ast.ClassDef):
                self._index(node.body, f"{scope}{node.name}.", into)
            elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._index(list(ast.iter_child_nodes(node)), scope, into)

    def reassigns(self, name: str) -> bool:
        """Whether one of its own functions sets this global or class attribute."""
        codes = (code for same_name in self.functions.values() for code in same_name)
        return any(name in code.co_names and name in stored_names(code) for code in codes)


@cache
def stored_names(code: CodeType) -> frozenset[str]:
    """The attributes and globals that a function assigns."""
    instructions = dis.get_instructions(code)
    return frozenset(each.argval for each in instructions if each.opname in ("STORE_ATTR", "STORE_GLOBAL"))


_file = cache(_File)


def _bound_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    if isinstance(node, ast.AnnAssign) and node.value and isinstance(node.target, ast.Name):
        return [node.target.id]
    return []


def _constant(expression: ast.expr | None) -> object:
    """The value of an expression that has only literals and operators."""
    if expression is None or not all(isinstance(node, _CONSTANT) for node in ast.walk(expression)):
        return _UNKNOWN
    return eval(compile(ast.Expression(expression), "<constant>", "eval"), {"__builtins__": {}})


def _is_defined_as(file: _File, scope: str, name: str, value: object) -> bool:
    if libraries.bound_arguments(value):
        return False
    codes = file.functions.get(scope + name, ())
    functions = (function for function in libraries.functions_in(value) if function.__code__ in codes)
    return any(_has_its_defaults(file, scope, name, function) for function in functions)


def _has_its_defaults(file: _File, scope: str, name: str, function: FunctionType) -> bool:
    """Whether each number among a function's defaults is the one that its source gives."""
    defaults = function.__defaults__ or ()
    keywords = function.__kwdefaults__ or {}
    if not any(type(value) in (int, float) for value in (*defaults, *keywords.values())):
        return True
    # The compiler keeps literal defaults as one tuple, which spares parsing the file.
    if not keywords and repr(defaults) in file.tuples[scope]:
        return True
    for node in file.statements(scope, name):
        if isinstance(node, ast.FunctionDef):
            written = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
            values = [*defaults, *keywords.values()]
            pairs = zip(map(_constant, written), values, strict=False)
            if len(written) == len(values) and all(literal in (_UNKNOWN, value) for literal, value in pairs):
                return True
    return False


def _is_imported_by(node: ast.ImportFrom, module: str, name: str, value: object) -> bool:
    original = next(alias.name for alias in node.names if (alias.asname or alias.name) == name)
    source = resolve_name("." * node.level + (node.module or ""), sys.modules[module].__package__)
    if source not in sys.modules or isinstance(value, ModuleType):
        return libraries.is_made_of_stock(value)
    if libraries.package_of(libraries.file_of(source)) in (None, "python"):
        # Stock code asks for this, from a package that we do not read.
        return value is getattr(sys.modules[source], original, None)
    return is_stock(source, "", original, value)


def _has_its_own_name(value: object, names: set[str]) -> bool:
    """Tell whether a compiled operator has the name that it is bound to.

    It has no source to compare, but its name shows if it was put in another's place.
    """
    return not isinstance(value, BuiltinFunctionType | MethodDescriptorType) or value.__name__ in names


def _is_assigned_by(node: ast.Assign | ast.AnnAssign, file: _File, name: str, value: object) -> bool:
    constant = _constant(node.value)
    if constant is not _UNKNOWN:
        return (type(value) is type(constant) and value == constant) or file.reassigns(name)
    named = {getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node)}
    return libraries.is_made_of_stock(value) and _has_its_own_name(value, named)


def _is_bound_by(node: ast.stmt, module: str, scope: str, name: str, value: object) -> bool:
    if isinstance(node, ast.ClassDef):
        return isinstance(value, type) and (value.__module__, value.__qualname__) == (module, scope + name)
    if isinstance(node, ast.ImportFrom):
        return _is_imported_by(node, module, name, value)
    if isinstance(node, ast.Import):
        return isinstance(value, ModuleType) and value.__name__ in sys.modules
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return _is_assigned_by(node, _file(libraries.file_of(module)), name, value)
    # A decorator may have made the function into something that does not show it.
    decorated = bool(getattr(node, "decorator_list", None))
    return decorated and not libraries.functions_in(value) and libraries.is_made_of_stock(value)


def _is_plainly_stock(file: _File, module: str, qualified: str, value: object) -> bool:
    """Recognise, without parsing a file, a stock value that has the name that it is bound to."""
    name = qualified.rpartition(".")[2]
    if isinstance(value, ModuleType):
        return value.__name__.rpartition(".")[2] == name and libraries.is_stock_module(value.__name__)
    if isinstance(value, torch.dtype):
        return str(value) == f"{module}.{name}"
    if isinstance(value, type):
        is_its_own = value.__module__ == module or qualified not in file.functions
        return value.__name__ == name and is_its_own and libraries.is_stock_module(value.__module__)
    if qualified in file.functions:
        return False
    if isinstance(value, BuiltinFunctionType | MethodDescriptorType):
        return value.__name__ == name
    # Models have functions of the same names as each other's, so those are traced to their import.
    home = str(getattr(value, "__module__", ""))
    if "." in qualified or not libraries.is_stock_module(home) or home.startswith("transformers.models."):
        return False
    return _is_defined_as(_file(libraries.file_of(home)), "", name, value) and libraries.is_made_of_stock(
        value
    )


def is_stock(module: str, scope: str, name: str, value: object) -> bool:
    """Whether `value` is what a stock module's file binds to `name`. `scope` is "", or a class and a dot."""
    file = _file(libraries.file_of(module))
    if _is_defined_as(file, scope, name, value):
        return libraries.is_made_of_stock(value)
    if _is_plainly_stock(file, module, scope + name, value):
        return True
    statements = file.statements(scope, name)
    if statements:
        return any(_is_bound_by(node, module, scope, name, value) for node in statements)
    # Libraries add functions and flags from outside the file. A number on a model's class is a setting.
    if type(value) in (int, float) and scope:
        return False
    return libraries.is_made_of_stock(value) and _has_its_own_name(value, {name})
