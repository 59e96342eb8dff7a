"""Sizes, durations and on/off switches, as people type them and read them."""

import re
from collections.abc import Mapping
from datetime import timedelta

from kvgraft.errors import InvalidInput

_QUANTITY = re.compile(r"\s*(?P<number>[0-9]{1,15}(?:\.[0-9]{1,6})?)\s*(?P<unit>[A-Za-z]*)\s*")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400, "y": 365 * 86_400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SIZE_LIMIT = 1 << 62
_LONGEST_SECONDS = 1000 * _SECONDS["y"]

# These are also the words that typer takes for a variable that stands for a flag.
_ON = ("on", "true", "t", "yes", "y", "1")
_OFF = ("off", "false", "f", "no", "n", "0")


def switch_in(settings: Mapping[str, str], name: str, *, default: bool) -> bool:
    """Read an on/off setting, in any case. One that is missing or empty has its default."""
    given = settings.get(name, "").strip()
    if not given:
        return default
    if given.lower() not in _ON + _OFF:
        raise InvalidInput(f"{name} must be on or off (or true/false, yes/no, 1/0), not {given!r:.40}")
    return given.lower() in _ON


def size(text: str, what: str) -> int:
    """Parse a size such as 500MB or 20GiB into bytes. An error calls it `what`."""
    found = _QUANTITY.fullmatch(text)
    if found and found["unit"].lower() in _BYTES:
        count = float(found["number"]) * _BYTES[found["unit"].lower()]
        if count < _SIZE_LIMIT:
            return int(count)
    raise InvalidInput(f"{what} must be a size such as 500MB or 20GiB, not {text!r:.60}")


def size_in(settings: Mapping[str, str], name: str) -> int | None:
    """Read a setting that is a size, or return None if it is missing or empty."""
    return size(settings[name], name) if settings.get(name) else None


def spell_size(count: float) -> str:
    """Write a number of bytes in decimal units, such as 1.5 MB."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} {unit}" if unit == "B" or count >= 10 else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def spell_share(part: int, whole: int) -> str:
    """Write a share as a percentage, which is never rounded to nothing or to all."""
    if not whole:
        return "–"
    if 0 < part * 1000 < whole:
        return "<0.1%"
    if 0 < (whole - part) * 1000 < whole:
        return ">99.9%"
    return f"{part / whole:.1%}"


def duration(text: str, what: str) -> timedelta:
    """Parse a time such as 90s or 30d. An error calls it `what`."""
    found = _QUANTITY.fullmatch(text)
    # Case matters: 3M might be minutes or months.
    if found and found["unit"] in _SECONDS:
        seconds = float(found["number"]) * _SECONDS[found["unit"]]
        if seconds <= _LONGEST_SECONDS:
            return timedelta(seconds=seconds)
    raise InvalidInput(f"{what} must be a time such as 90s, 15m, 12h, 30d, 2w or 1y, not {text!r:.60}")
