"""The trace of one run: what kind of result each step had, and where a number was rounded."""

import datetime
import functools
import math
import numbers
import operator
import re
import string
import sys
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

from .arithmetic import FLOAT_DIGITS, OPERATORS, ExactFloat, as_written, calculate
from .callees import FUNCTION_PLACES, PROGRAM_MODULE, hides_no_rounding, module_of, unbind

_LARGE = 10 ** (FLOAT_DIGITS - 4)
"""From here on, a float has too few digits left for an answer's four decimals."""
_NEARLY = 1e-9
_MOST_STEPS = 1_000_000
"""A longer run is given up, since each traced step takes as long as dozens of plain ones."""

_SPECIFICATION = re.compile(r"(?s)(?:.?[<>=^])?[-+ ]?z?#?\d*[,_]?(?:\.(\d+))?([a-zA-Z%]?)")
_PERCENT_FIELD = re.compile(r"%(?:\(([^)]*)\))?[-+ #0]*(\*|\d*)(?:\.(\*|\d*))?[hlL]?(.)")
_DECIMAL = re.compile(r"-?\d+\.\d+")
_TIME_UNITS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}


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


class _Fields(string.Formatter):
    """Finds the values that `str.format` writes, each with its specification."""

    def __init__(self) -> None:
        self.found: list[tuple[Any, str]] = []

    def format_field(self, value: Any, format_spec: str) -> str:
        self.found.append((value, format_spec))
        return format(value, format_spec)


class StepRecorder:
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
            **dict.fromkeys(FUNCTION_PLACES, self.pass_function),
            round: self.round,
            float: self.to_float,
            type: self.type_of,
            format: self.call_format,
            divmod: self.divide,
            range: self.count_off,
            math.isqrt: self.take_root,
        }
        """By function, the method that calls it in the program's place. None if it needs none."""
        for name in OPERATORS.values():
            self._watchers[getattr(operator, f"__{name}__")] = self.call_operator

    literal = staticmethod(as_written)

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
        if isinstance(number, ExactFloat):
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
        unbound = unbind(function)
        if type(unbound).__hash__ is not None and unbound in self._watchers:
            watcher = self._watchers[unbound]
            return functools.partial(watcher, step, function) if watcher else function
        if not hides_no_rounding(unbound):
            self.lose_sight(step)
        elif module_of(unbound) in ("bisect", "heapq"):  # These take a `key`.
            return functools.partial(self.pass_function, step, function)
        elif isinstance(unbound, type | MethodDescriptorType | BuiltinFunctionType):
            self._watchers[unbound] = None  # So that a loop judges it only once.
        return function

    def _with_watched(self, step: int, named: dict[str, Any]) -> dict[str, Any]:
        return named | {name: self.callee(step, named[name]) for name in ("key", "func") if named.get(name)}

    def pass_function(self, step: int, function: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        """Call a function that calls another, as in `map(round, shares)`."""
        arguments = list(given)
        place = FUNCTION_PLACES.get(function)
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
                number = ExactFloat(Fraction(value)) if isinstance(value, Fraction | Decimal) else value
                self._note_format(step, number, f".{digits}{style}", f" in field {place}")

    def to_float(self, step: int, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Call `float`, and keep what was exact."""
        result = function(*given, **named)
        if given:
            [number] = given
            if isinstance(number, ExactFloat):
                result = number
            elif isinstance(number, int | Fraction):
                result = ExactFloat(number)
            elif isinstance(number, str | Decimal):
                result = as_written(result)
        return result

    def type_of(self, step: int, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Call `type`, which must take an exact float for a float."""
        result = function(*given, **named)
        return float if result is ExactFloat else result

    def call_operator(self, step: int, function: Callable[..., Any], left: Any, right: Any) -> Any:
        return self.operate(step, function.__name__.rstrip("_"), left, right)

    def operate(self, step: int, name: str, left: Any, right: Any) -> Any:
        operation = getattr(operator, f"__{name}__")
        if type(left) is int and type(right) is int and not name.endswith(("truediv", "pow")):
            result = operation(left, right)
        else:
            result = calculate(operation, left, right)
        self._note_operation(step, name, left, right, result)
        return self.note(step, result)

    def _note_operation(self, step: int, name: str, left: Any, right: Any, result: Any) -> None:
        """Note what an operator has dropped."""
        if name.endswith("floordiv") and isinstance(result, numbers.Number | datetime.timedelta):
            self._note_remainder(step, left % right)
        elif name.endswith("rshift") and isinstance(result, int):
            self._note_remainder(step, left - (result << right))
        elif name.endswith(("floordiv", "rshift")):
            if module_of(type(left)) != PROGRAM_MODULE:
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
