"""The replies to removals, so that one which is sent again gets its answer and not "not found"."""

import sqlalchemy as sa

from kvgraft_registry.catalog.database import Transaction, now
from kvgraft_registry.catalog.schema import replies

_KEPT_SECONDS = 86_400


def find(db: Transaction, name: str) -> bytes | None:
    return db.execute(sa.select(replies.c.reply).where(replies.c.id == name)).scalar()


def keep(db: Transaction, name: str, reply: bytes) -> None:
    db.execute(sa.insert(replies).values(id=name, time=now(db), reply=reply))


def expire(db: Transaction) -> None:
    db.execute(sa.delete(replies).where(replies.c.time < now(db) - _KEPT_SECONDS))
