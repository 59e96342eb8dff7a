"""Who pulled or grafted what. Reads change nothing, so they are kept outside the log, and expire."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts, paging
from kvgraft_registry.catalog.database import Transaction, now
from kvgraft_registry.catalog.schema import reads

RESOLUTION = 600
"""One caller's repeated reads within this many seconds make one row, so that most reads write nothing."""


def is_due(db: Transaction, artifact: Any, read: dict[str, str], time: float) -> bool:
    same = [reads.c[name] == value for name, value in read.items()]
    recent = sa.select(reads.c.number).where(*same, reads.c.time > time - RESOLUTION).limit(1)
    return not db.execute(recent).first() or artifact.used_at < time - RESOLUTION


def insert(db: Transaction, artifact: Any, read: dict[str, str], time: float) -> None:
    db.execute(sa.insert(reads), {**read, "time": time})
    artifacts.mark_used(db, artifact.id, time)


def expire(db: Transaction, kept_seconds: float) -> None:
    db.execute(sa.delete(reads).where(reads.c.time < now(db) - kept_seconds))


def page(db: Transaction, request: pb.ListReadsRequest, kept_seconds: float) -> tuple[Sequence[Any], str]:
    since = max(now(db) - kept_seconds, request.since)
    query = sa.select(reads).where(reads.c.namespace == request.namespace, reads.c.time >= since)
    if request.artifact:
        query = query.where(paging.starts_with(reads.c.artifact, request.artifact))
    if request.until > 0:
        query = query.where(reads.c.time < request.until)
    return paging.page(db, query, reads.c.number, request)
