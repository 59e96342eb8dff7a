"""The console's sessions that were signed out of, which every replica must refuse."""

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft_registry.catalog.database import Transaction, has_rows, now, upsert
from kvgraft_registry.catalog.schema import ended_sessions

# These are kept whatever their age, so that a clock which jumps ahead revives no session.
_ALWAYS_KEPT = 10_000


def add(db: Transaction, session: Digest, lifetime_seconds: float) -> None:
    """Record a sign-out, and forget some whose sessions have long run out."""
    time = now(db)
    newest = sa.select(ended_sessions.c.time).order_by(ended_sessions.c.time.desc())
    oldest_kept = db.execute(newest.offset(_ALWAYS_KEPT).limit(1)).scalar()
    if oldest_kept is not None:
        cutoff = min(oldest_kept, time - 2 * lifetime_seconds)
        db.execute(sa.delete(ended_sessions).where(ended_sessions.c.time < cutoff))
    upsert(db, ended_sessions, [{"digest": session, "time": time}])


def has(db: Transaction, session: Digest) -> bool:
    """Whether a session was signed out of."""
    return has_rows(db, sa.select(ended_sessions.c.time).where(ended_sessions.c.digest == session))
