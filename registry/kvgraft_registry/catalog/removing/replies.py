"""The replies to removals, so that one which is sent again gets its answer and not "not found"."""

import sqlalchemy as sa

from kvgraft_registry.catalog.database import Transaction, has_table, now
from kvgraft_registry.catalog.schema import replies

_KEPT_SECONDS = 86_400


def find(db: Transaction, name: str) -> bytes | None:
    query = sa.select(replies.c.reply).where(replies.c.id == name)
    return db.execute(query).scalar() if has_table(db, replies) else None


def keep(db: Transaction, name: str, reply: bytes) -> None:
    if has_table(db, replies):
        db.execute(sa.insert(replies).values(id=name, time=now(db), reply=reply))


def expire(db: Transaction) -> None:
    if has_table(db, replies):
        db.execute(sa.delete(replies).where(replies.c.time < now(db) - _KEPT_SECONDS))
