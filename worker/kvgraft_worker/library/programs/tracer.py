"""Runs a program in exact arithmetic, and notes what kind of result each of its steps has.

This file is itself the program that the sandbox runs, so it imports nothing of kvgraft.
"""

import ast
import copy
import datetime
import functools
import itertools
import math
import numbers
import operator
import re
import string
import sys
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType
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
    ast.RShift: "rshift",
    ast.BitAnd: "and",
}
_TRACE = "_kvgraft_trace"
"""The name by which a rewritten program reaches its trace."""
_MODULE = "traced"
"""The module of a program's own functions and classes."""

_NEVER_ROUND = {
    "builtins": """abs all any ascii bin bool bytearray bytes callable chr classmethod complex dict enumerate
        frozenset getattr hasattr hex isinstance issubclass iter len list next object oct ord pow print
        property repr reversed set setattr slice staticmethod str sum super tuple zip""",
    "math": """acos asin atan atan2 cbrt comb copysign cos cosh degrees dist exp fabs factorial fmod fsum gcd
        hypot isclose isfinite isinf isnan lcm log log10 log2 modf perm pow prod radians sin sinh sqrt tan
        tanh""",
    "operator": """abs attrgetter concat contains eq ge getitem gt itemgetter le lshift lt ne neg not_
        or_ xor""",
    "functools": "cache cached_property lru_cache total_ordering wraps",
    "fractions": "Fraction",
    "decimal": "Decimal getcontext localcontext",
    "statistics": """fmean geometric_mean harmonic_mean mean median mode multimode pstdev pvariance stdev
        variance""",
    "sys": "setrecursionlimit set_int_max_str_digits",
}
"""By module, the functions that drop nothing but a float's last digits. A class's methods are not meant."""
_PLAIN_MODULES = {
    *("bisect", "calendar", "collections", "copy", "dataclasses", "datetime", "enum", "heapq"),
    *("itertools", "json", "re", "textwrap", "typing", "unicodedata"),
}
"""Nothing in these rounds, but for parts of a time, which `note` sees."""
_PLAIN_TYPES = (str, bytes, bytearray, list, tuple, dict, set, frozenset, range)
_PLAIN_METHODS = {
    *("__init__", "__getitem__", "__contains__", "__len__"),
    *("as_integer_ratio", "bit_count", "bit_length", "from_bytes", "is_integer", "to_bytes"),
}
"""Of any type."""
_FUNCTION_PLACES: dict[Any, int | None] = {
    **dict.fromkeys([map, filter, functools.reduce, functools.partial, functools.cmp_to_key], 0),
    **dict.fromkeys([itertools.starmap, itertools.takewhile, itertools.dropwhile, itertools.filterfalse], 0),
    **dict.fromkeys([itertools.accumulate, itertools.groupby], 1),
    **dict.fromkeys([sorted, list.sort], None),
}
"""The functions that call another, with its place among their arguments. It may also be `key` or `func`."""
_SPECIFICATION = re.compile(r"(?s)(?:.?[<>=^])?[-+ ]?z?#?\d*[,_]?(?:\.(\d+))?([a-zA-Z%]?)")
_PERCENT_FIELD = re.compile(r"%(?:\(([^)]*)\))?[-+ #0]*(\*|\d*)(?:\.(\*|\d*))?[hlL]?(.)")
_DECIMAL = re.compile(r"-?\d+\.\d+")
_TIME_UNITS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}


class _Exact(float):
    """A float that also knows its exact value. Any code that takes a float takes it."""

    value: Fraction
    operations_left = _MOST_EXACT_OPERATIONS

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
    """Give what Python gives, but without rounding if every operand is exact."""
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

    binary = {name: getattr(operator, f"__{name}__") for name in _OPERATORS.values()} | {"divmod": divmod}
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


def _unit_of(time: datetime.timedelta | datetime.datetime | datetime.time) -> str:
    """Name the largest unit of which a time has a whole number. `.days` and `strftime` drop smaller ones."""
    if not isinstance(time, datetime.timedelta):
        time = datetime.timedelta(0, time.second, time.microsecond, minutes=time.minute, hours=time.hour)
    whole = (unit for unit, seconds in _TIME_UNITS.items() if not time % datetime.timedelta(seconds=seconds))
    return next(whole, "microseconds")


def _is_finite(value: Any) -> bool:
    if isinstance(value, float | Decimal):
        return math.isfinite(value)
    return isinstance(value, int | Fraction)


def _decimal_places(number: Fraction, precision: int, style: str) -> int:
    """Return the place at which a format rounds a number."""
    if style in ("f", "%"):
        return precision + 2 if style == "%" else precision
    magnitude = Context(prec=50).divide(number.numerator, number.denominator).adjusted()
    return precision - magnitude if style == "e" else max(precision, 1) - 1 - magnitude


def _module_of(thing: Any) -> str:
    """Name the package that defines something. A module's part in C counts as that module."""
    return str(getattr(thing, "__module__", "")).partition(".")[0].lstrip("_")


def _unbound(function: Any) -> Any:
    """Return a method as its class has it, and any other function as it is."""
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, ModuleType | type):
        return function
    if hasattr(function, "__func__"):
        return function.__func__
    return getattr(type(owner), function.__name__, function)


def _hides_no_rounding(function: Any) -> bool:
    """Tell whether a function is the program's own, and so is traced, or is known not to round."""
    while hasattr(function, "__wrapped__"):  # As by `functools.cache`.
        function = function.__wrapped__
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if isinstance(owner, type):  # It is a method.
        if owner in _PLAIN_TYPES and not name.startswith("__"):
            return True
        return name in _PLAIN_METHODS or _module_of(owner) in {_MODULE, *_PLAIN_MODULES}
    if isinstance(function, functools.partial):  # Its function was watched when it was made.
        return True
    if isinstance(function, operator.itemgetter | operator.attrgetter):
        return True
    if isinstance(function, type) and issubclass(function, BaseException):
        return True
    module = _module_of(function)
    if module == "functools" and "<locals>" in getattr(function, "__qualname__", ""):  # A decorator.
        return True
    return module == _MODULE or module in _PLAIN_MODULES or name in _NEVER_ROUND.get(module, "").split()


class _Fields(string.Formatter):
    """Finds the values that `str.format` writes, each with its specification."""

    def __init__(self) -> None:
        self.found: list[tuple[Any, str]] = []

    def format_field(self, value: Any, format_spec: str) -> str:
        self.found.append((value, format_spec))
        return format(value, format_spec)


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
        self.unfollowed: list[int] = []
        """The steps that may have rounded a number out of the trace's sight."""
        self._watchers: dict[Any, Callable[..., Any] | None] = {
            **dict.fromkeys([min, max], self.choose),
            **dict.fromkeys([int, math.floor, math.ceil, math.trunc], self.to_whole),
            **dict.fromkeys([Decimal.quantize, Decimal.to_integral_value], self.quantize),
            **dict.fromkeys([str.format, str.format_map], self.fill_fields),
            **dict.fromkeys(_FUNCTION_PLACES, self.pass_function),
            round: self.round,
            float: self.to_float,
            type: self.type_of,
            format: self.call_format,
            divmod: self.divide,
            range: self.count_off,
            math.isqrt: self.take_root,
        }
        """By function, the method that calls it in the program's place. None if it needs none."""
        for name in _OPERATORS.values():
            self._watchers[getattr(operator, f"__{name}__")] = self.call_operator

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
        elif isinstance(result, datetime.timedelta | datetime.datetime | datetime.time):
            self.outcomes[step, f"is in whole {_unit_of(result)}"] = None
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

    def lose_sight(self, step: int) -> None:
        if step not in self.unfollowed:
            self.unfollowed.append(step)

    def callee(self, step: int, function: Any) -> Any:
        """What to call in a function's place. One that is not known here is taken to round."""
        unbound = _unbound(function)
        if type(unbound).__hash__ is not None and unbound in self._watchers:
            watcher = self._watchers[unbound]
            return functools.partial(watcher, step, function) if watcher else function
        if not _hides_no_rounding(unbound):
            self.lose_sight(step)
        elif _module_of(unbound) in ("bisect", "heapq"):  # These take a `key`.
            return functools.partial(self.pass_function, step, function)
        elif isinstance(unbound, type | MethodDescriptorType | BuiltinFunctionType):
            self._watchers[unbound] = None  # So that a loop judges it only once.
        return function

    def _with_watched(self, step: int, named: dict[str, Any]) -> dict[str, Any]:
        return named | {name: self.callee(step, named[name]) for name in ("key", "func") if named.get(name)}

    def pass_function(self, step: int, function: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        """Call a function that calls another, as in `map(round, shares)`."""
        arguments = list(given)
        place = _FUNCTION_PLACES.get(function)
        if place is not None and place < len(arguments) and arguments[place] is not None:
            arguments[place] = self.callee(step, arguments[place])
        return function(*arguments, **self._with_watched(step, named))

    def choose(self, step: int, function: Callable[..., Any], *options: Any, **named: Any) -> Any:
        """Call `min` or `max`, which are conditions too. A tie shows neither way."""
        chosen = function(*options, **self._with_watched(step, named))
        if len(options) > 1:
            places = [place for place, option in enumerate(options, 1) if option == chosen]
            if len(places) == 1:
                self.outcomes[step, f"takes its argument {places[0]}"] = None
        return chosen

    def look_up(self, step: int, get: Callable[..., Any], key: Any, default: Any) -> Any:
        """Call a dictionary's `get`, which is a condition too."""
        owner = getattr(get, "__self__", None)
        if isinstance(owner, dict):
            self.outcomes[step, "finds its key" if key in owner else "takes its default"] = None
        return self.note(step, self.callee(step, get)(key, default))

    def _exactly(self, number: Any) -> Fraction:
        return Fraction(self.watch(number))

    def _note_remainder(self, step: int, remainder: Any) -> None:
        self.outcomes[step, "leaves a remainder" if remainder else "leaves no remainder"] = None

    def _note_rounding(self, step: int, before: Fraction, after: Fraction, places: int, at: str = "") -> None:
        """Note a rounding, and a half too: Python takes that to the even side, where people take it up."""
        if before == after:
            return
        if before * Fraction(10) ** places % 1 == Fraction(1, 2):
            self.has_rounded_half = True
            way = "up" if abs(after) > abs(before) else "down"
            self.outcomes[step, f"rounds a half {way}{at}"] = None
        self.outcomes[step, f"rounds digits away{at}"] = None

    def round(self, step: int, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        result = function(*given, **named)
        arguments = dict(zip(("number", "ndigits"), given, strict=False)) | named
        if _is_finite(number := arguments["number"]):
            places = arguments.get("ndigits") or 0
            self._note_rounding(step, self._exactly(number), self._exactly(result), places)
        return result

    def quantize(self, step: int, method: Any, *given: Any, **named: Any) -> Any:
        """Call a method that rounds a `Decimal`."""
        result = method(*given, **named)
        number = method.__self__ if hasattr(method, "__self__") else given[0]
        self._note_rounding(step, Fraction(number), Fraction(result), -result.as_tuple().exponent)
        return result

    def to_whole(self, step: int, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Call `int`, `floor`, `ceil` or `trunc`."""
        result = function(*given, **named)
        if given and _is_finite(given[0]):
            self._note_remainder(step, given[0] != result)
        return result

    def take_root(self, step: int, function: Callable[[int], int], number: int) -> int:
        """Call `isqrt`."""
        root = function(number)
        self._note_remainder(step, number - root * root)
        return root

    def divide(self, step: int, function: Callable[..., Any], left: Any, right: Any) -> Any:
        """Call `divmod`."""
        result = function(left, right)
        self._note_remainder(step, result[1])
        return result

    def count_off(self, step: int, function: type[range], *given: int) -> range:
        """Call `range`, which divides if it has a stride."""
        result = function(*given)
        if abs(result.step) > 1:
            self._note_remainder(step, (result.stop - result.start) % result.step)
        return result

    def cut(self, step: int, whole: Any, *bounds: Any) -> Any:
        """Take a slice, which rounds if it is the start of a number's text."""
        part = whole[slice(*bounds)]
        if isinstance(whole, str) and _DECIMAL.fullmatch(whole) and whole.startswith(part):
            self._note_remainder(step, whole.removeprefix(part).strip("0."))
        return part

    def _note_format(self, step: int, value: Any, specification: str, at: str = "") -> None:
        parts = _SPECIFICATION.fullmatch(specification)
        if isinstance(value, str) and parts and parts[1]:
            self.cut(step, value, int(parts[1]))
        if not specification or not isinstance(value, numbers.Number):
            return
        if not parts or not _is_finite(value):
            self.lose_sight(step)
            return
        precision = parts[1]
        style = parts[2].lower()
        if style in ("b", "c", "d", "o", "x") or not (precision or style):
            return
        # Without its padding and separators, the text is a number.
        bare = (f".{precision}" if precision else "") + style
        before = self._exactly(value)
        after = Fraction(format(value, bare).removesuffix("%"))
        if style == "%":
            after /= 100
        self._note_rounding(step, before, after, _decimal_places(before, int(precision or 6), style), at)

    def format(self, step: int, value: Any, specification: str = "") -> str:
        """Write a field of an f-string."""
        text = format(value, specification)
        self._note_format(step, value, specification)
        return text

    def call_format(self, step: int, _function: Callable[..., Any], *given: Any) -> str:
        return self.format(step, *given)

    def fill_fields(self, step: int, method: Any, /, *given: Any, **named: Any) -> Any:
        """Call a string's `format` or `format_map`."""
        text = method(*given, **named)
        template, *values = (method.__self__, *given) if hasattr(method, "__self__") else given
        fields = _Fields()
        fields.vformat(template, values, values[0] if method.__name__ == "format_map" else named)
        for place, (value, specification) in enumerate(fields.found, 1):
            self._note_format(step, value, specification, f" in field {place}")
        return text

    def _note_percent_fields(self, step: int, template: str, given: Any) -> None:
        values = iter(given if isinstance(given, tuple) else [given])
        fields = [field for field in _PERCENT_FIELD.finditer(template) if field[4] != "%"]
        for place, field in enumerate(fields, 1):
            name, width, precision, style = field.groups()
            value = next(values) if name is None else given[name]
            if "*" in (width, precision) or (style in "sra" and precision is not None):
                self.lose_sight(step)
                return
            if style in "diu":
                self._note_remainder(step, value % 1)
            elif style in "eEfFgG":
                digits = 6 if precision is None else int(precision or 0)
                # The operator makes a float of any number.
                number = _Exact(Fraction(value)) if isinstance(value, Fraction | Decimal) else value
                self._note_format(step, number, f".{digits}{style}", f" in field {place}")

    def to_float(self, step: int, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Call `float`, and keep what was exact."""
        result = function(*given, **named)
        if given:
            [number] = given
            if isinstance(number, _Exact):
                result = number
            elif isinstance(number, int | Fraction):
                result = _Exact(number)
            elif isinstance(number, str | Decimal):
                result = _as_written(result)
        return result

    def type_of(self, step: int, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Call `type`, which must take an exact float for a float."""
        result = function(*given, **named)
        return float if result is _Exact else result

    def call_operator(self, step: int, function: Callable[..., Any], left: Any, right: Any) -> Any:
        return self.operate(step, function.__name__.rstrip("_"), left, right)

    def operate(self, step: int, name: str, left: Any, right: Any) -> Any:
        operation = getattr(operator, f"__{name}__")
        if type(left) is int and type(right) is int and not name.endswith(("truediv", "pow")):
            result = operation(left, right)
        else:
            result = _calculate(operation, left, right)
        self._note_operation(step, name, left, right, result)
        return self.note(step, result)

    def _note_operation(self, step: int, name: str, left: Any, right: Any, result: Any) -> None:
        """Note what an operator has dropped."""
        if name.endswith("floordiv") and isinstance(result, numbers.Number | datetime.timedelta):
            self._note_remainder(step, left % right)
        elif name.endswith("rshift") and isinstance(result, int):
            self._note_remainder(step, left - (result << right))
        elif name.endswith(("floordiv", "rshift")):
            if _module_of(type(left)) != _MODULE:
                self.lose_sight(step)
        elif name.endswith("and") and isinstance(result, int) and min(left, right) < 0:  # As in `n & -8`.
            self._note_remainder(step, max(left, right) - result)
        elif name.endswith("mod") and isinstance(left, str):
            self._note_percent_fields(step, left, right)
        elif name.endswith("mod") and isinstance(left, bytes | bytearray):
            self.lose_sight(step)
        elif isinstance(result, Decimal) and not name.endswith("mod"):
            self._note_decimal(step, getattr(operator, name), left, right, result)

    def _note_decimal(
        self, step: int, operation: Callable[..., Any], left: Any, right: Any, result: Decimal
    ) -> None:
        """Note whether an operation on decimals was rounded to its context's precision."""
        if all(map(_is_finite, (left, right, result))):
            exact = Fraction(operation(Fraction(left), Fraction(right)))
            self._note_rounding(step, exact, Fraction(result), -int(result.as_tuple().exponent))


def _has_effects(node: ast.expr) -> bool:
    """Tell whether a rewritten program must not work an expression out twice."""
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
        """Leave a pattern as it is, since it must stay a literal."""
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
                sum(1 for option in options if not isinstance(option, ast.Starred)) > 1
            ):
                node.args = options
            case ast.Call(ast.Attribute(attr="get"), [key, default], []) if not any(
                isinstance(argument, ast.Starred) for argument in node.args
            ):
                return self._call("look_up", step, node.func, key, default)
        # The program still makes the call, since `super()` needs its frame.
        node.func = self._call("callee", step, node.func)
        return self._call("note", step, node)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        step = self._step(node)
        self.generic_visit(node)
        if not node.format_spec:
            return node
        value = node.value
        if node.conversion != -1:
            value = ast.JoinedStr([ast.FormattedValue(value, node.conversion, None)])
        return ast.FormattedValue(self._call("format", step, value, node.format_spec), -1, None)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if not (isinstance(node.slice, ast.Slice) and isinstance(node.ctx, ast.Load)):
            return self.generic_visit(node)
        step = self._step(node)
        self.generic_visit(node)
        bounds = [node.slice.lower, node.slice.upper, node.slice.step]
        return self._call("cut", step, node.value, *(bound or ast.Constant(None) for bound in bounds))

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

    visit_ExceptHandler = _entered
    visit_match_case = _entered

    def _tested(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        step = self._step(node.test)
        self.generic_visit(node)
        node.test = self._call("test", step, node.test)
        return node

    visit_If = _tested
    visit_IfExp = _tested
    visit_While = _tested


def _run(program: str, arguments: list[Any]) -> dict[str, Any]:
    rewriter = _Rewriter()
    tree = ast.fix_missing_locations(rewriter.visit(ast.parse(program)))
    trace = _Trace()
    _Exact.operations_left = _MOST_EXACT_OPERATIONS
    module = ModuleType(_MODULE)
    sys.modules[_MODULE] = module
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
        "unfollowed": [rewriter.steps[step] for step in trace.unfollowed],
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
