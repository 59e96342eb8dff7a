"""A run of days' totals, and how figures are written."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from typing import Self, get_args

from markupsafe import Markup

from kvgraft.base import units
from kvgraft.connection.misses import MissKind
from kvgraft_registry.catalog.totals import ARTIFACTS, DAY, NEEDED_BYTES, PROMPT_TOKENS, STORED_BYTES
from kvgraft_registry.web import plots
from kvgraft_registry.web.visit import Period

_MISSES = get_args(MissKind)


def spell_count(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= 0.9995 * size:
            return f"{count / size:.3g}{suffix}"
    return f"{count:,.0f}"


def spell_counted(count: float, noun: str) -> str:
    return f"{spell_count(count)} {noun}" + ("" if count == 1 else "s")


def spell_seconds(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:,.{0 if seconds >= 10 * size or not seconds else 1}f} {unit}"


def spell_time(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M")


def _spell_whole_seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s"


def _spell_hours(hours: float) -> str:
    return f"{spell_count(hours)} h"


@dataclass(slots=True)
class Totals:
    """The sums of some days' totals, under the names that pages use."""

    amounts: Counter[str] = field(default_factory=Counter)

    @property
    def hits(self) -> int:
        return self.amounts["hit"]

    @property
    def misses(self) -> dict[str, int]:
        return {reason: self.amounts[reason] for reason in _MISSES if self.amounts[reason]}

    @property
    def missed(self) -> int:
        return sum(self.misses.values())

    @property
    def prompt_tokens(self) -> int:
        return self.amounts[PROMPT_TOKENS["total"]]

    @property
    def from_registry(self) -> int:
        return self.amounts[PROMPT_TOKENS["from_registry"]]

    @property
    def from_memory(self) -> int:
        return self.amounts[PROMPT_TOKENS["from_memory"]]

    @property
    def not_computed(self) -> int:
        return self.from_registry + self.from_memory

    def share(self, tokens: int) -> str:
        return units.spell_share(tokens, self.prompt_tokens)

    @property
    def seconds(self) -> float:
        return self.amounts["microseconds"] / 1e6

    @property
    def stored(self) -> int:
        """The bytes that artifacts need."""
        return max(self.amounts[NEEDED_BYTES], 0)

    @property
    def unneeded(self) -> int:
        """The bytes that await a collection."""
        return max(self.amounts[STORED_BYTES] - self.stored, 0)

    @property
    def artifacts(self) -> int:
        return max(self.amounts[ARTIFACTS], 0)


@dataclass(frozen=True, slots=True)
class History:
    """The totals of each day of a period."""

    first_day: date
    days: list[Totals]
    so_far: list[Totals]
    """At the end of each day."""

    @classmethod
    def of(cls, rows: Iterable[tuple[int, str, float]], period: Period) -> Self:
        """Sum rows into a period's days. Rows from before it must be changes in what is stored."""
        before = Totals()
        days = [Totals() for _ in range(period.days + 1)]
        for day, name, amount in rows:
            place = min(day - period.first_day, period.days)
            totals = days[place] if place >= 0 else before
            totals.amounts[name] += round(amount)
        so_far = []
        for totals in days:
            before = Totals(before.amounts.copy())
            before.amounts.update(totals.amounts)
            so_far.append(before)
        return cls(datetime.fromtimestamp(period.first_day * DAY, UTC).date(), days, so_far)

    @property
    def whole(self) -> Totals:
        return self.so_far[-1]

    def rows(self) -> list[tuple[date, Totals, int]]:
        """The days on which anything happened, latest first, each with the bytes stored at its end."""
        return [
            (self.first_day + timedelta(number), day, self.so_far[number].stored)
            for number, day in reversed(list(enumerate(self.days)))
            if any(day.amounts.values())
        ]

    def tokens_plot(self) -> Markup:
        return plots.by_day(
            "Prompt tokens on each day: from the registry, from memory and computed",
            self.first_day,
            spell_count,
            tuple(day.from_registry for day in self.days),
            tuple(day.from_memory for day in self.days),
            tuple(day.prompt_tokens - day.not_computed for day in self.days),
        )

    def requests_plot(self) -> Markup:
        hits, missed = zip(*((day.hits, day.missed) for day in self.days), strict=True)
        return plots.by_day("Hits and misses on each day", self.first_day, spell_count, hits, missed)

    def savings_plot(self) -> Markup:
        seconds = [day.seconds for day in self.days]
        said = "Computing time saved on each day"
        if max(seconds) > 7200:
            return plots.by_day(said, self.first_day, _spell_hours, tuple(each / 3600 for each in seconds))
        return plots.by_day(said, self.first_day, _spell_whole_seconds, tuple(seconds))

    def storage_plot(self) -> Markup:
        said = "Bytes stored at the end of each day"
        stored = tuple(totals.stored for totals in self.so_far)
        unneeded = tuple(totals.unneeded for totals in self.so_far)
        return plots.by_day(said, self.first_day, units.spell_size, stored, unneeded, level=True)
