"""The moment that a chat template is given when it asks for today's date."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time

from kvgraft.errors import InvalidInput
from kvgraft_worker.base import environment

ASKS_FOR_THE_DATE = "strftime_now"
"""The function that a template calls."""


@dataclass(frozen=True, slots=True)
class ChatTime:
    """A time with no zone. A prompt records midnight, unless it also states the time of day."""

    time: datetime
    is_pinned: bool = False
    """A user chose it, so the passing of days does not make it stale."""

    def __str__(self) -> str:
        return self.time.isoformat().removesuffix("T00:00:00")

    @property
    def midnight(self) -> datetime:
        """The start of this moment's day."""
        return datetime.combine(self.time.date(), time())

    @property
    def end_of_hour(self) -> datetime:
        """A time in its hour whose minute and second are not those of midnight."""
        return self.time.replace(minute=59, second=59)


def parse(given: object, name: str) -> datetime:
    """A date or a time, or its ISO 8601 text. `name` is where it came from."""
    text = given.isoformat() if isinstance(given, date) else given
    try:
        return datetime.fromisoformat(text if isinstance(text, str) else "").replace(tzinfo=None)
    except ValueError:
        raise InvalidInput(f"{name} must be a date such as 2026-03-31, not {given!r:.40}") from None


def now(pinned: object = None) -> ChatTime:
    """The `pinned` date, or else the environment's, or else the present in UTC."""
    if pinned is not None:
        return ChatTime(parse(pinned, "date"), is_pinned=True)
    if from_environment := environment.chat_date():
        return ChatTime(parse(from_environment, "KVGRAFT_CHAT_DATE"), is_pinned=True)
    return ChatTime(datetime.now(UTC).replace(microsecond=0, tzinfo=None))


def local_now() -> ChatTime:
    """The present in this machine's zone, which is what vLLM's own renderer gives a template."""
    return ChatTime(datetime.now().replace(microsecond=0))
