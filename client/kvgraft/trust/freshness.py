"""When the registry's log must be read before a graft. It does no I/O.

A *notice* is a log entry that takes something away, such as a revocation. A *watch* is a stream on which
the registry announces that its log has a new notice. The first of these rules that applies decides:

1. An embedded registry's log is always read. That needs no network.
2. The log is read while a notice that this home once heard may have been lost.
3. It is read if the last reading is older than the policy's `max_checkpoint_age`.
4. It is read if a watch has announced a notice.
5. Otherwise it is polled, every 30 seconds. With a live watch, and no `max_checkpoint_age`, it is not polled
   while the watch says that the log has not grown. Once it has grown, it is polled every 10 minutes.

If the reading fails, the client goes on with the notices that it has, except under rule 3, and under rule 4
while the watch is live.
"""

from dataclasses import dataclass
from enum import Enum, auto

POLL_SECONDS = 30
WATCHED_POLL_SECONDS = 600


class Announcement(Enum):
    """Whether a watch has announced a notice that this process has not read."""

    NONE = auto()
    NEW = auto()
    READING_FAILED = auto()
    """One was announced, and the registry has not answered since."""


class Reason(Enum):
    """Why the log must be read. There is one for each rule."""

    EMBEDDED = auto()
    MAY_LACK_NOTICES = auto()
    TOO_OLD = auto()
    ANNOUNCED = auto()
    POLL = auto()


@dataclass(frozen=True, slots=True)
class Freshness:
    """How current one process's knowledge of one namespace's log is.

    Ages are in seconds. What has never happened is infinitely old.
    """

    is_embedded: bool
    may_lack_notices: bool
    reading_age: float
    """Since the log was last read."""
    attempt_age: float
    """Since this process last tried to read it, with or without success."""
    max_age: float | None
    """The policy's `max_checkpoint_age`."""
    is_watching: bool
    """Whether a watch has heard from the registry in the last few seconds."""
    log_has_grown: bool
    """Whether the watch has reported entries, of any kind, that have not been read."""
    announcement: Announcement


def reason_to_read(freshness: Freshness) -> Reason | None:
    """Return why the log must be read now, or None if it need not be."""
    if freshness.is_embedded:
        return Reason.EMBEDDED
    if freshness.may_lack_notices:
        return Reason.MAY_LACK_NOTICES
    if is_too_old(freshness.reading_age, freshness.max_age):
        return Reason.TOO_OLD
    # A failed reading is not repeated for each graft, since each would wait for a registry that is down.
    if freshness.announcement is Announcement.NEW or blocks_grafts_until_read(freshness):
        return Reason.ANNOUNCED
    if freshness.attempt_age >= POLL_SECONDS and not _watch_replaces_poll(freshness):
        return Reason.POLL
    return None


def blocks_grafts_until_read(freshness: Freshness) -> bool:
    """Tell whether a failed reading stops the graft, since a registry that is up has announced a notice."""
    return freshness.is_watching and freshness.announcement is not Announcement.NONE


def is_too_old(reading_age: float, max_age: float | None) -> bool:
    """Tell whether the policy refuses to graft on a reading of this age."""
    return max_age is not None and reading_age >= max_age


def _watch_replaces_poll(freshness: Freshness) -> bool:
    if not freshness.is_watching:
        return False
    # A watch's word is unsigned, so it does not renew a reading whose age the policy bounds.
    if freshness.max_age is not None:
        return False
    # New entries are still read now and then, in case the watch kept quiet about a notice among them.
    return not freshness.log_has_grown or freshness.reading_age < WATCHED_POLL_SECONDS
