"""Units of time, length, mass and volume, as questions name them."""

import re
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True, slots=True)
class Unit:
    """A unit of measurement. Its `size` counts in the base unit of its scale."""

    dimension: str
    scale: str
    """Units convert only within one. A day of work is not 24 hours, and a gallon has two sizes."""
    size: Fraction


@dataclass(frozen=True, slots=True)
class Mention:
    """A place in a text that names a unit."""

    unit: Unit
    start: int
    end: int
    is_rate: bool
    """Whether it says per what and not how many, as "hourly" and "mph" do."""


_SIZES = {
    ("time", "clock"): {"seconds?|secs?": "1", "minutes?|mins?": "60", "hours?|hrs?|hourly|mph|kph": "3600"},
    ("time", "week"): {"days?|daily": "1", "weeks?|weekly": "7"},
    ("time", "year"): {"months?|monthly": "1", "years?|yearly|annual(?:ly)?": "12", "decades?": "120"},
    ("length", "length"): {
        "millimet(?:er|re)s?|mm": "0.001",
        "centimet(?:er|re)s?|cm": "0.01",
        "met(?:er|re)s?|(?<=\\d\\s)m|(?<=\\d)m": "1",
        "kilomet(?:er|re)s?|km|kph": "1000",
        "inch(?:es)?": "0.0254",
        "foot|feet|ft": "0.3048",
        "yards?": "0.9144",
        "miles?|mph": "1609.344",
    },
    ("mass", "mass"): {
        "milligrams?|mg": "0.001",
        "grams?|(?<=\\d\\s)g|(?<=\\d)g": "1",
        "kilograms?|kilos?|kg": "1000",
        "ounces?|oz": "28.349523125",
        "pounds?|lbs?": "453.59237",
    },
    ("volume", "metric"): {"millilit(?:er|re)s?|m[lL]": "0.001", "lit(?:er|re)s?": "1"},
    ("volume", "gallon"): {"pints?": "1", "quarts?": "2", "gallons?": "8"},
}
DIMENSIONS = {dimension for dimension, _ in _SIZES}
_NAMES = {
    Unit(*scale, Fraction(size)): re.compile(rf"(?<![^\W\d])(?:{names})\b")
    for scale, sizes in _SIZES.items()
    for names, size in sizes.items()
}


def mentions(text: str) -> list[Mention]:
    """List the units that a text names, in their order. "mph" names two."""
    found = (
        Mention(unit, *word.span(), word[0].endswith(("ly", "ph", "annual")))
        for unit, names in _NAMES.items()
        for word in names.finditer(text)
    )
    return sorted(found, key=lambda each: each.start)
