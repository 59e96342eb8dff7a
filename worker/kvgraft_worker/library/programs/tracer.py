"""Runs a program in exact arithmetic, and notes what kind of result each of its steps has.

This file is itself the program that the sandbox runs, so it imports nothing of kvgraft.
"""

import ast
import copy
import math
import numbers
import operator
import sys
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from types import ModuleType
from typing import Any

_FLOAT_DIGITS = 15
"""A float keeps every decimal number of this many digits."""
_LARGE = 10 ** (_FLOAT_DIGITS - 4)
"""From here on, a float has too few digits left for an answer's four decimals."""
_NEARLY = 1e-9
# Past these, a calculation goes on in floats: an iteration would otherwise take too long.
_MOST_BITS = 4_096
_MOST_EXACT_OPERATIONS = 100_000
_MOST_STEPS = 1_000_000
"""A longer run is given up, since each traced step takes as long as dozens of plain ones."""

_OPERATORS: dict[type[ast.operator], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
}
_WATCHED_CALLS = {"min": "choose", "max": "choose", "round": "round", "float": "to_float", "type": "type_of"}
_TRACE = "_kvgraft_trace"
"""The name by which a rewritten program reaches its trace."""


class _Exact(float):
    """A float that also knows its exact value. Any code that takes a float takes it."""

    value: Fraction
    operations_left = _MOST_EXACT_OPERATIONS
    on_format: Callable[[Fraction, str], None]
    """Told each value that is formatted, with its text."""

    def __new__(cls, value: Any) -> Any:
        """A plain float for what is not exact, or too long. `statistics` calls this with its results."""
        if not isinstance(value, int | Fraction) or _bits(Fraction(value)) > _MOST_BITS:
            return float(value)
        number = super().__new__(cls, value)
        number.value = Fraction(value)
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return _Exact, (self.value,)

    def __hash__(self) -> int:
        return float.__hash__(self)

    def __format__(self, specification: str) -> str:
        text = float.__format__(self, specification)
        if specification:
            _Exact.on_format(self.value, text)
        return text

    def is_integer(self) -> bool:
        return self.value.denominator == 1


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _as_written(given: Any) -> Any:
    """Take 0.1 for a tenth, also in lists. A float that uses all its digits has been rounded already."""
    if isinstance(given, list):
        return [_as_written(item) for item in given]
    if isinstance(given, dict):
        return {name: _as_written(item) for name, item in given.items()}
    if isinstance(given, float) and math.isfinite(given) and float(f"{given:.{_FLOAT_DIGITS}g}") == given:
        return _Exact(Fraction(repr(given)))
    return given


def _calculate(operation: Callable[..., Any], *operands: Any) -> Any:
    """What Python gives, but without rounding if every operand is exact."""
    usual = operation(*(float(each) if isinstance(each, _Exact) else each for each in operands))
    has_floats = isinstance(usual, float) or any(isinstance(each, _Exact) for each in operands)
    if not has_floats or not all(isinstance(each, int | _Exact) for each in operands):
        return usual
    _Exact.operations_left -= 1
    if _Exact.operations_left < 0:
        return usual
    values = [each.value if isinstance(each, _Exact) else Fraction(each) for each in operands]
    if operation in (operator.pow, operator.ipow):
        base, exponent = values
        if exponent.denominator != 1 or abs(exponent) * _bits(base) > _MOST_BITS:
            return usual
    result = operation(*values)
    if isinstance(usual, tuple):
        return tuple(_Exact(item) for item in result)
    return _Exact(result) if isinstance(usual, float) else result


def _round(number: float | Fraction, *places: int | Fraction) -> Any:
    return round(number, *map(int, places))


def _define_arithmetic() -> None:
    """Give `_Exact` its operators, so that `sum`, `round`, `int` and comparisons are exact too."""

    def forward(operation: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: _calculate(operation, *operands)

    def reflected(operation: Callable[..., Any]) -> Callable[..., Any]:
        return lambda right, left: _calculate(operation, left, right)

    binary = {name: getattr(operator, name) for name in _OPERATORS.values()} | {"divmod": divmod}
    others = {name: getattr(operator, name) for name in ("abs", "neg", "eq", "ne", "lt", "le", "gt", "ge")}
    others |= {"int": int, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": _round}
    for name, operation in (binary | others).items():
        setattr(_Exact, f"__{name}__", forward(operation))
    for name, operation in binary.items():
        setattr(_Exact, f"__r{name}__", reflected(operation))


def _kind(number: Any) -> str:
    if number == 0:
        return "zero"
    sign = "negative" if number < 0 else "positive"
    if isinstance(number, float) and 0 < abs(number - round(number, 0)) < _NEARLY * abs(number):
        return "a float that just misses a whole number"
    return f"a {sign} fraction" if number % 1 else f"a {sign} whole number"


class _Trace:
    """What one run did. A rewritten program calls these methods."""

    def __init__(self) -> None:
        self.outcomes: dict[tuple[int, str], None] = {}
        """Each step's number with what it gave, in the order in which they first came."""
        self.steps_left = _MOST_STEPS
        self.has_large = False
        self.has_exact_floats = False
        self.has_inexact = False
        self.has_rounded_half = False

    literal = staticmethod(_as_written)

    def note(self, step: int, result: Any) -> Any:
        self.steps_left -= 1
        if self.steps_left < 0:
            # Not an Exception, which the program might catch.
            sys.exit(f"it takes more than {_MOST_STEPS:,} steps")
        if isinstance(result, bool):
            self.outcomes[step, f"is {str(result).lower()}"] = None
        elif isinstance(result, int | numbers.Real | Decimal):
            number = self.watch(result)
            self.outcomes[step, f"is {_kind(number)}"] = None
        elif type(result) is tuple and len(result) == 2:  # As from divmod.
            for place, item in zip(("first", "second"), result, strict=True):
                if isinstance(item, int | float):
                    self.outcomes[step, f"has {_kind(self.watch(item))} {place}"] = None
        return result

    def watch(self, number: Any) -> Any:
        """Note what could lose digits, and return the number's most exact value."""
        if isinstance(number, float) and math.isinf(number):  # As a search starts its minimum.
            return number
        if isinstance(number, _Exact):
            self.has_exact_floats = True
            number = number.value
        elif not isinstance(number, int | Fraction):
            self.has_inexact = True
        if abs(number) >= _LARGE:
            self.has_large = True
        return number

    def test(self, step: int, condition: Any) -> Any:
        return self.note(step, bool(condition))

    def enter(self, step: int) -> None:
        self.outcomes[step, "runs"] = None

    def operand(self, step: int, value: Any) -> Any:
        """An operand of `and` or `or`, which is a condition and may also be the result."""
        self.test(step, value)
        return value

    def choose(self, step: int, function: Callable[..., Any], *options: Any, **named: Any) -> Any:
        """Call `min` or `max`, which are conditions too. A tie shows neither way."""
        chosen = function(*options, **named)
        if len(options) > 1:
            places = [place for place, option in enumerate(options, 1) if option == chosen]
            if len(places) == 1:
                self.outcomes[step, f"takes its argument {places[0]}"] = None
        return self.note(step, chosen)

    def look_up(self, step: int, get: Callable[..., Any], key: Any, default: Any) -> Any:
        """Call a dictionary's `get`, which is a condition too."""
        owner = getattr(get, "__self__", None)
        if isinstance(owner, dict):
            self.outcomes[step, "finds its key" if key in owner else "takes its default"] = None
        return self.note(step, get(key, default))

    def round(self, step: int, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Call `round`, which takes a half to the even side, where people take it up."""
        result = function(*given, **named)
        if function is round:
            arguments = dict(zip(("number", "ndigits"), given, strict=False)) | named
            if isinstance(arguments["number"], int | float):
                before = Fraction(self.watch(arguments["number"]))
                self._note_half(step, before, Fraction(self.watch(result)), arguments.get("ndigits") or 0)
        return self.note(step, result)

    def formatted(self, value: Fraction, text: str) -> None:
        try:
            shown = Decimal(text.replace(",", ""))
        except InvalidOperation:
            return
        if Fraction(shown) != value:
            self.outcomes[0, "has a number that its format rounds"] = None
            self._note_half(0, value, Fraction(shown), -int(shown.as_tuple().exponent))

    def _note_half(self, step: int, before: Fraction, after: Fraction, places: int) -> None:
        if before * Fraction(10) ** places % 1 == Fraction(1, 2):
            self.has_rounded_half = True
            way = "up" if abs(after) > abs(before) else "down"
            self.outcomes[step, f"rounds a half {way}"] = None

    def to_float(self, step: int, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Call `float`, and keep what was exact."""
        result = function(*given, **named)
        if function is float and given:
            [number] = given
            if isinstance(number, _Exact):
                result = number
            elif isinstance(number, int | Fraction):
                result = _Exact(number)
            elif isinstance(number, str):
                result = _as_written(result)
        return self.note(step, result)

    def type_of(self, step: int, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Call `type`, which must take an exact float for a float."""
        result = function(*given, **named)
        return float if result is _Exact else result

    def operate(self, step: int, name: str, left: Any, right: Any) -> Any:
        operation = getattr(operator, name)
        if type(left) is int and type(right) is int and not name.endswith(("truediv", "pow")):
            result = operation(left, right)
        else:
            result = _calculate(operation, left, right)
        if name.endswith("floordiv") and isinstance(result, int | float):
            self.outcomes[step, "leaves a remainder" if left % right else "leaves no remainder"] = None
        return self.note(step, result)


def _has_effects(node: ast.expr) -> bool:
    """Whether a rewritten program must not work this out twice."""
    return any(isinstance(each, ast.Call | ast.NamedExpr | ast.Yield) for each in ast.walk(node))


class _Rewriter(ast.NodeTransformer):
    """Sends each operation, call and condition of a program through the trace."""

    def __init__(self) -> None:
        self.steps = ["the answer"]
        """What each step is called, by its number."""

    def _step(self, node: ast.expr | ast.stmt) -> ast.Constant:
        self.steps.append(f"`{ast.unparse(node):.60}`")
        return ast.Constant(len(self.steps) - 1)

    def _call(self, method: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(ast.Attribute(ast.Name(_TRACE, ast.Load()), method, ast.Load()), [*arguments], [])

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return self._call("literal", node) if isinstance(node.value, float) else node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        """A pattern must stay a literal."""
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        step = self._step(node)
        self.generic_visit(node)
        if name := _OPERATORS.get(type(node.op)):
            return self._call("operate", step, ast.Constant(name), node.left, node.right)
        return self._call("note", step, node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        name = _OPERATORS.get(type(node.op))
        if not name or any(isinstance(each, ast.Slice) for each in ast.walk(node.target)):
            return self.generic_visit(node)
        step = self._step(node)
        # The rewritten statement names its target twice, so any part that has effects is worked out before.
        statements: list[ast.stmt] = []
        for field in ("value", "slice"):
            part = getattr(node.target, field, None)
            if part and _has_effects(part):
                kept = f"{_TRACE}_{field}"
                statements.append(
                    ast.Assign([ast.Name(kept, ast.Store())], self.visit(part), lineno=node.lineno)
                )
                setattr(node.target, field, ast.Name(kept, ast.Load()))
        old = ast.parse(ast.unparse(node.target), mode="eval").body
        new = self._call("operate", step, ast.Constant(f"i{name}"), old, self.visit(node.value))
        return [*statements, ast.Assign([node.target], new, lineno=node.lineno)]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        step = self._step(node)
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("min" | "max"), [ast.List(options) | ast.Tuple(options)], []) if (
                sum(not isinstance(option, ast.Starred) for option in options) > 1
            ):
                return self._call("choose", step, node.func, *options)
            case ast.Call(ast.Name(name)) if name in _WATCHED_CALLS:
                watched = self._call(_WATCHED_CALLS[name], step, node.func, *node.args)
                watched.keywords = node.keywords
                return watched
            case ast.Call(ast.Attribute(attr="get"), [key, default], []) if not any(
                isinstance(argument, ast.Starred) for argument in node.args
            ):
                return self._call("look_up", step, node.func, key, default)
        return self._call("note", step, node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 and not any(map(_has_effects, node.comparators[:-1])):
            operands = [node.left, *node.comparators]
            links: list[ast.expr] = [
                ast.Compare(copy.deepcopy(left), [comparison], [right])
                for left, comparison, right in zip(operands, node.ops, node.comparators, strict=False)
            ]
            return self.visit_BoolOp(ast.BoolOp(ast.And(), links))
        step = self._step(node)
        self.generic_visit(node)
        return self._call("note", step, node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        steps = [self._step(value) for value in node.values[:-1]]
        self.generic_visit(node)
        for place, step in enumerate(steps):
            node.values[place] = self._call("operand", step, node.values[place])
        return node

    def _entered(self, node: ast.ExceptHandler | ast.match_case) -> ast.AST:
        self.steps.append(f"`{ast.unparse(node).strip().splitlines()[0]:.60}`")
        step = ast.Constant(len(self.steps) - 1)
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(self._call("enter", step)))
        return node

    visit_ExceptHandler = visit_match_case = _entered

    def _tested(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        step = self._step(node.test)
        self.generic_visit(node)
        node.test = self._call("test", step, node.test)
        return node

    visit_If = visit_IfExp = visit_While = _tested


def _run(program: str, arguments: list[Any]) -> dict[str, Any]:
    rewriter = _Rewriter()
    tree = ast.fix_missing_locations(rewriter.visit(ast.parse(program)))
    trace = _Trace()
    _Exact.on_format = trace.formatted
    _Exact.operations_left = _MOST_EXACT_OPERATIONS
    module = sys.modules["traced"] = ModuleType("traced")
    names = vars(module)
    names[_TRACE] = trace
    exec(compile(tree, "solution.py", "exec"), names)
    given = _as_written(arguments)
    for argument in given:
        for item in argument if isinstance(argument, list) else [argument]:
            if isinstance(item, int | float):
                trace.watch(item)
    result = trace.note(0, names["solve"](*given))
    # In a list or a text, an exact float is written as any other float is.
    is_written_as_float = trace.has_exact_floats and not isinstance(result, int | float)
    return {
        "result": result,
        "exact": str(result.value) if isinstance(result, _Exact) else None,
        "outcomes": [[step, f"{rewriter.steps[step]} {outcome}"] for step, outcome in trace.outcomes],
        "is_rounded": trace.has_large and (trace.has_inexact or is_written_as_float),
        "has_rounded_half": trace.has_rounded_half,
    }


def solve(runs: list[tuple[str, list[Any]]]) -> list[dict[str, Any] | str]:
    """Run each program afresh on its arguments. A run that fails gives its cause."""
    _define_arithmetic()
    reports: list[dict[str, Any] | str] = []
    for program, arguments in runs:
        try:
            reports.append(_run(program, arguments))
        except (MemoryError, ModuleNotFoundError):
            raise  # These may be this machine's fault.
        except SystemExit as error:
            reports.append(str(error))
        except Exception as error:
            reports.append(f"{type(error).__name__}: {error!s:.300}")
    return reports
