"""What a program's text shows about the values that it may be given."""

import ast
import warnings
from dataclasses import dataclass
from functools import lru_cache

_REAL_FUNCTIONS = {
    "abs",
    "min",
    "max",
    "sqrt",
    "hypot",
    "exp",
    "log",
    "sin",
    "cos",
    "tan",
    "radians",
    "degrees",
}
_COUNTING = (
    *(ast.FloorDiv, ast.Mod, ast.LShift, ast.RShift, ast.BitAnd, ast.BitOr, ast.BitXor),
    *(ast.For, ast.While, ast.comprehension, ast.Subscript, ast.JoinedStr),
)


@dataclass(frozen=True, slots=True)
class Traits:
    """How a program's `solve` uses its arguments, as far as its text shows."""

    reads_all: bool = False
    """False if it ignores an argument, and so could be right only for the question that it came with."""
    reads_any: bool = False
    ignored: frozenset[int] = frozenset()
    """The places of the arguments that it ignores."""
    constants: frozenset[object] = frozenset()
    is_formula: bool = False
    """Whether it is plain arithmetic, which stays right when its numbers are not whole."""


@lru_cache(1024)
def traits(program: str) -> Traits:
    """Read a program's traits from its text, without running it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(program)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Traits()
    solves = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "solve"]
    if not solves:
        return Traits()
    nodes = list(ast.walk(tree))
    given = solves[-1].args
    names = {found.arg for found in ast.walk(given) if isinstance(found, ast.arg)}
    read = {n.id for n in ast.walk(solves[-1]) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    calls = [(ast.unparse(n.func).rpartition(".")[2], len(n.args)) for n in nodes if isinstance(n, ast.Call)]
    are_real = all(name in _REAL_FUNCTIONS or (name, count) == ("round", 2) for name, count in calls)
    return Traits(
        reads_all=names <= read,
        reads_any=bool(names & read),
        ignored=frozenset(
            at for at, each in enumerate([*given.posonlyargs, *given.args]) if each.arg not in read
        ),
        constants=frozenset(node.value for node in nodes if isinstance(node, ast.Constant)),
        is_formula=are_real and not any(isinstance(node, _COUNTING) for node in nodes),
    )
