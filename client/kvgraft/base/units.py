"""Sizes and durations as people type them."""

import re
from collections.abc import Mapping
from datetime import timedelta

from kvgraft.errors import InvalidInput

_QUANTITY = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,6})?)\s*([A-Za-z]*)\s*")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400, "y": 365 * 86_400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def size(text: str, what: str) -> int:
    found = _QUANTITY.fullmatch(text)
    count = found and found[2].lower() in _BYTES and float(found[1]) * _BYTES[found[2].lower()]
    if count is None or count is False or count >= 1 << 62:
        raise InvalidInput(f"{what} must be a size such as 500MB or 20GiB, not {text!r:.60}")
    return int(count)


def size_in(settings: Mapping[str, str], name: str) -> int | None:
    return size(settings[name], name) if settings.get(name) else None


def spell_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} {unit}" if unit == "B" or count >= 10 else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def spell_share(part: int, whole: int) -> str:
    """As a percentage, which is rounded neither to nothing nor to all."""
    if not whole:
        return "–"
    if 0 < part * 1000 < whole:
        return "<0.1%"
    if 0 < (whole - part) * 1000 < whole:
        return ">99.9%"
    return f"{part / whole:.1%}"


def duration(text: str, what: str) -> timedelta:
    # Case matters: 3M might be minutes or months.
    found = _QUANTITY.fullmatch(text)
    if not found or found[2] not in _SECONDS or float(found[1]) * _SECONDS[found[2]] > 1000 * _SECONDS["y"]:
        raise InvalidInput(f"{what} must be a time such as 90s, 15m, 12h, 30d, 2w or 1y, not {text!r:.60}")
    return timedelta(seconds=float(found[1]) * _SECONDS[found[2]])
