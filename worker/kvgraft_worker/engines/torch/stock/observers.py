"""Whether a hook's source shows that it only looks.

Watching a hook is not enough. One that acts at a single position never runs when that position is grafted.
"""

import ast
import linecache
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType, FunctionType, MethodType

from kvgraft_worker.engines.torch.stock import libraries

Function = ast.FunctionDef | ast.Lambda

# A hook that returns the result of one of these returns None.
_RETURN_NOTHING = {"append", "extend", "add", "update", "put", "set", "__setitem__", "print", "debug", "info"}
_CHANGE_A_TABLE = {"update", "pop", "clear", "setdefault", "insert", "remove", "__setitem__"}
_HARMLESS_IN_PLACE = {"requires_grad_"}


@dataclass(frozen=True, slots=True)
class _Effects:
    """What a function does beside reading its arguments."""

    alters: bool
    """Whether it may return something new, or write into what it is given."""
    assigns: frozenset[str] = frozenset()
    """The attributes that it sets."""
    hands_to: frozenset[str] = frozenset()
    """The names of the functions and methods to which it passes what it is given."""


def _definition(code: CodeType) -> Function | None:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, Function)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None


def _names(node: ast.AST | None) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} if node else set()


def _root(node: ast.AST) -> str | None:
    """The variable that `a.b[0].c()` starts from."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _derived(function: Function, given: set[str]) -> set[str]:
    """The variables that may hold a part or a view of what the function is given."""
    derived = set(given)
    size = None
    while size != len(derived):
        size = len(derived)
        for node in ast.walk(function):
            origin = getattr(node, "iter", None) or getattr(node, "value", None)
            targets = [*getattr(node, "targets", ()), *filter(None, [getattr(node, "target", None)])]
            if targets and _names(origin) & derived:
                stored = (
                    each for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)
                )
                derived.update(each.id for each in stored if isinstance(each.ctx, ast.Store))
    return derived


def _returned(function: Function) -> Iterator[ast.expr]:
    if isinstance(function, ast.Lambda):
        yield function.body
    else:
        yield from (node.value for node in ast.walk(function) if isinstance(node, ast.Return) and node.value)


def _returns_nothing_new(value: ast.expr, untouched: Collection[str]) -> bool:
    if isinstance(value, ast.IfExp):
        return all(_returns_nothing_new(branch, untouched) for branch in (value.body, value.orelse))
    if isinstance(value, ast.Call):
        is_a_tensors = _root(value) in untouched
        return _called(value) in _RETURN_NOTHING and not is_a_tensors
    if isinstance(value, ast.Name):
        return value.id in untouched
    return isinstance(value, ast.Constant) and value.value is None


def _writes_into(node: ast.AST, derived: Collection[str]) -> bool:
    if isinstance(node, ast.AugAssign):
        return _root(node.target) in derived
    if isinstance(node, ast.Subscript):
        return not isinstance(node.ctx, ast.Load) and _root(node) in derived
    if isinstance(node, ast.Call):
        name = _called(node)
        in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS_IN_PLACE
        has_output = any(keyword.arg in ("out", "inplace") for keyword in node.keywords)
        changes_a_table = name in _CHANGE_A_TABLE and _root(node) in derived
        return in_place or has_output or changes_a_table or name in ("setattr", "delattr")
    return False


@cache
def _effects(code: CodeType, own_arguments: int) -> _Effects:
    """Work out from a hook's source what it may change.

    Its first `own_arguments` are its own, as `self` is. torch gives it the others.
    """
    function = _definition(code)
    if function is None:
        return _Effects(alters=True)
    parameters = function.args
    positional = [*parameters.posonlyargs, *parameters.args][own_arguments:]
    given = {each.arg for each in (*positional, parameters.vararg) if each}
    nodes = list(ast.walk(function))
    reassigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    derived = _derived(function, given)
    returns_new = not all(_returns_nothing_new(value, given - reassigned) for value in _returned(function))
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    return _Effects(
        alters=returns_new or any(_writes_into(node, derived) for node in nodes),
        assigns=frozenset(node.attr for node in attributes if not isinstance(node.ctx, ast.Load)),
        hands_to=frozenset(_called(call) for call in calls if _names(call) & derived),
    )


def only_looks(hook: object, read_by_the_model: Collection[str]) -> bool:
    """Tell whether a hook's source shows that it cannot change what a model computes."""
    return _only_looks(hook, read_by_the_model, set())


def _only_looks(hook: object, read_by_the_model: Collection[str], seen: set[FunctionType]) -> bool:
    own_arguments = 0
    owner: object = None
    if isinstance(hook, partial):
        own_arguments += len(hook.args)
        hook = hook.func
    if not isinstance(hook, FunctionType | MethodType):
        hook = hook.__call__  # type: ignore[operator]
    if isinstance(hook, MethodType):
        own_arguments += 1
        owner = hook.__self__
        hook = hook.__func__
    if not isinstance(hook, FunctionType):
        return False
    if hook in seen:
        return True
    seen.add(hook)
    effects = _effects(hook.__code__, own_arguments)
    if effects.alters or any(name in read_by_the_model for name in effects.assigns):
        return False
    in_scope = hook.__globals__ | libraries.closure_of(hook)
    helpers = (getattr(owner, name, None) or in_scope.get(name) for name in effects.hands_to)
    foreign = (helper for helper in helpers if callable(helper) and not libraries.is_made_of_stock(helper))
    return all(_only_looks(helper, read_by_the_model, seen) for helper in foreign)
