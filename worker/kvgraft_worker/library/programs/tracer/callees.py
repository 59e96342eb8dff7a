"""Tells which functions a program can call without rounding a number out of the trace's sight."""

import functools
import itertools
import operator
from types import ModuleType
from typing import Any

PROGRAM_MODULE = "traced"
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
"""Nothing in these rounds, but for parts of a time, which `StepRecorder.note` sees."""
_PLAIN_TYPES = (str, bytes, bytearray, list, tuple, dict, set, frozenset, range)
_PLAIN_METHODS = {
    *("__init__", "__getitem__", "__contains__", "__len__"),
    *("as_integer_ratio", "bit_count", "bit_length", "from_bytes", "is_integer", "to_bytes"),
}
"""Of any type."""
FUNCTION_PLACES: dict[Any, int | None] = {
    **dict.fromkeys([map, filter, functools.reduce, functools.partial, functools.cmp_to_key], 0),
    **dict.fromkeys([itertools.starmap, itertools.takewhile, itertools.dropwhile, itertools.filterfalse], 0),
    **dict.fromkeys([itertools.accumulate, itertools.groupby], 1),
    **dict.fromkeys([sorted, list.sort], None),
}
"""The functions that call another, with its place among their arguments. It may also be `key` or `func`."""


def module_of(thing: Any) -> str:
    """Name the package that defines something. A module's part in C counts as that module."""
    return str(getattr(thing, "__module__", "")).partition(".")[0].lstrip("_")


def unbind(function: Any) -> Any:
    """Return a method as its class has it, and any other function as it is."""
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, ModuleType | type):
        return function
    if hasattr(function, "__func__"):
        return function.__func__
    return getattr(type(owner), function.__name__, function)


def hides_no_rounding(function: Any) -> bool:
    """Tell whether a function is the program's own, and so is traced, or is known not to round."""
    while hasattr(function, "__wrapped__"):  # As by `functools.cache`.
        function = function.__wrapped__
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if isinstance(owner, type):  # It is a method.
        if owner in _PLAIN_TYPES and not name.startswith("__"):
            return True
        return name in _PLAIN_METHODS or module_of(owner) in {PROGRAM_MODULE, *_PLAIN_MODULES}
    if isinstance(function, functools.partial):  # Its function was watched when it was made.
        return True
    if isinstance(function, operator.itemgetter | operator.attrgetter):
        return True
    if isinstance(function, type) and issubclass(function, BaseException):
        return True
    module = module_of(function)
    if module == "functools" and "<locals>" in getattr(function, "__qualname__", ""):  # A decorator.
        return True
    return (
        module == PROGRAM_MODULE or module in _PLAIN_MODULES or name in _NEVER_ROUND.get(module, "").split()
    )
