"""When each artifact was last used, by clocks that may be wrong.

A time of last use only goes forward. A use also counts as no older than what the catalog had seen before
it, or than the clocks of the store and of the catalog's file system say. Any of them may be the wrong one,
so such a later time is kept apart, and counts only once it has come.
"""

from collections.abc import Collection

import sqlalchemy as sa

from kvgraft_registry.catalog.database import Transaction, file_system_time, now, upsert
from kvgraft_registry.catalog.schema import artifacts, reads, used_after
from kvgraft_registry.catalog.totals import DAY

TOLERANCE = 600
"""Clocks that are within this many seconds of each other agree."""

_EVENTS_SEARCHED = 1000
_DAYS_KEPT = 8


def _later_times(db: Transaction, order: sa.Column[int], times: sa.Column[float], time: float) -> set[float]:
    """Return each day's last time, among a table's recent events that seem to come after `time`."""
    newest = sa.select(sa.func.max(order)).correlate(None).scalar_subquery()
    query = sa.select(times).where(order > newest - _EVENTS_SEARCHED, times > time + TOLERANCE)
    by_day = {later // DAY: later for later in sorted(db.execute(query).scalars())}
    return set(list(by_day.values())[-_DAYS_KEPT:])


def record(db: Transaction, numbers: Collection[int], time: float, store_time: float) -> None:
    """Note a use of some artifacts, while the catalog's clock shows `time` and the store's `store_time`."""
    earlier = sa.update(artifacts).where(artifacts.c.id.in_(numbers), artifacts.c.used_at < time)
    db.execute(earlier.values(used_at=time))
    seen = _later_times(db, artifacts.c.id, artifacts.c.created_at, time)
    seen |= _later_times(db, reads.c.number, reads.c.time, time)
    for other in (store_time, file_system_time(db)):
        if other and other > time + TOLERANCE:
            seen.add(other // TOLERANCE * TOLERANCE)  # Rounded, or each use would add a row.
    db.execute(sa.delete(used_after).where(used_after.c.artifact.in_(numbers), used_after.c.time <= time))
    upsert(db, used_after, ({"artifact": number, "time": later} for number in numbers for later in seen))


def later_uses(db: Transaction, store_time: float) -> dict[int, float]:
    """Return the artifacts that were used by a slow clock, each with the earliest time of that use.

    A time has come once either clock has reached it, since the other may still be slow.
    """
    query = sa.select(used_after.c.artifact, sa.func.max(used_after.c.time))
    has_come = used_after.c.time <= max(now(db), store_time) + TOLERANCE
    return dict(db.execute(query.where(has_come).group_by(used_after.c.artifact)).all())
