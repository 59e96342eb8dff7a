"""One request for a page: who asks, and with which parameters."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from kvgraft.base import limits
from kvgraft.errors import InvalidInput
from kvgraft_registry.base.access import Caller
from kvgraft_registry.base.settings import RegistrySettings
from kvgraft_registry.catalog.database import Transaction, now
from kvgraft_registry.catalog.totals import DAY, day_of
from kvgraft_registry.web.local_user import LocalClient

PERIODS = (7, 30, 90, 365)
_LATEST = 1 << 62


@dataclass(frozen=True, slots=True)
class Period:
    """The days that `stats --since` counts for an age: those from so many days ago until today."""

    days: int
    first_day: int


@dataclass(frozen=True, slots=True)
class Visit:
    """What a page may read, and what the visitor has asked of it."""

    db: Transaction
    settings: RegistrySettings
    caller: Caller
    namespace: str
    """The caller may read it. Empty on a page that is not a namespace's."""
    given: Mapping[str, str]
    """The parameters of the path and the query."""
    client: LocalClient | None
    """That of the user who runs `kvgraft web`. A shared console knows no visitor's."""

    def text(self, name: str) -> str:
        text = unicodedata.normalize("NFC", self.given.get(name, "").strip())
        limits.require_at_most(3 * limits.NAME_LENGTH, len(text), f"characters in `{name}`")
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
            raise InvalidInput(f"`{name}` has a character that no name has")
        return text

    @property
    def before(self) -> int:
        if not re.fullmatch("[0-9]{0,18}", given := self.text("before")):
            raise InvalidInput("`before` is not a place that this console gave")
        return int(given or _LATEST)

    @property
    def period(self) -> Period:
        if (days := self.text("days") or "30") not in map(str, PERIODS):
            raise InvalidInput("`days` is 7, 30, 90 or 365")
        return Period(int(days), day_of(now(self.db) - int(days) * DAY))
