"""What a namespace holds and what has changed in it, for clients that answer lookups by themselves.

Artifacts are numbered under the catalog's lock, and get their steps in the same transaction. So a client that
has the keys up to one number needs only those of later ones.
"""

import re
import threading
from typing import Any

import sqlalchemy as sa
from cachetools import TTLCache

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats import log_format
from kvgraft.formats.manifest import KEY_START_BYTES
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.database import Database, Transaction
from kvgraft_registry.catalog.database.statements import clock
from kvgraft_registry.catalog.schema import IS_NOTICE, artifacts, log_entries, steps

_PAGE_ROWS = 250_000
_MOST_ADDED_ARTIFACTS, _MOST_ADDED_STEPS = 10_000, 250_000
_TOKEN = re.compile(r"(steps|openings):(sha256:[0-9a-f]{64})?")
_LISTED = {"steps": steps.c.key, "openings": artifacts.c.opening}
_KEPT_SECONDS, _KEPT_BYTES = 30, 64 * limits.MIB


def head(db: Transaction) -> tuple[int, float]:
    """The log's size, and the time."""
    size, time = db.exec_driver_sql(f"SELECT log_size, {clock(db)} FROM catalog").one()
    return size, time


def between(db: Transaction, start: int, end: int) -> list[Any]:
    """Each namespace and event of a run of the log, once."""
    query = sa.select(log_entries.c.namespace, log_entries.c.event).distinct()
    return list(db.execute(query.where(log_entries.c.number.between(start, end - 1))))


def since(db: Transaction, namespace: str, start: int) -> tuple[bool, bool]:
    """Whether the log has any entry for a namespace from `start` on, and any notice for its readers."""
    later = log_entries.c.number >= start
    last = sa.select(sa.func.max(log_entries.c.number)).where(log_entries.c.namespace == namespace)
    concerns = log_entries.c.namespace.in_([namespace, log_format.PUBLIC])
    notice = sa.select(log_entries.c.number).where(later, IS_NOTICE, concerns).limit(1)
    return db.execute(sa.select(sa.func.coalesce(last.scalar_subquery(), -1))).scalar_one() >= start, bool(
        db.execute(notice).first()
    )


def _starts(db: Transaction, query: Any) -> bytes:
    """The starts of the keys that a query selects, joined."""
    start = sa.func.substr(query.subquery().c[0], 1, KEY_START_BYTES, type_=sa.LargeBinary)
    if db.dialect.name == "sqlite":
        return b"".join(db.execute(sa.select(start)).scalars())
    joined = sa.func.string_agg(start, sa.literal(b"", sa.LargeBinary), type_=sa.LargeBinary)
    return db.execute(sa.select(joined)).scalar() or b""


def added(db: Transaction, namespace: str, after: int) -> pb.WatchResponse:
    """The keys of the artifacts after this number."""
    later = artifacts.c.namespace == namespace, artifacts.c.id > after
    query = sa.select(artifacts.c.id, artifacts.c.opening).where(*later).order_by(artifacts.c.id)
    rows = db.execute(query.limit(_MOST_ADDED_ARTIFACTS)).all()
    if not rows:
        return pb.WatchResponse(artifacts=after)
    theirs = steps.c.artifact.in_([row.id for row in rows])
    keys = _starts(db, sa.select(steps.c.key).where(theirs).limit(_MOST_ADDED_STEPS))
    if len(rows) == _MOST_ADDED_ARTIFACTS or len(keys) == _MOST_ADDED_STEPS * KEY_START_BYTES:
        return pb.WatchResponse(too_many=True)
    openings = b"".join(row.opening.raw[:KEY_START_BYTES] for row in rows if row.opening)
    return pb.WatchResponse(keys=keys + openings, artifacts=rows[-1].id)


def _page(db: Transaction, namespace: str, listed: str, after: Digest | None) -> pb.ListKeysResponse:
    column = _LISTED[listed]
    query = sa.select(column).where(
        column.table.c.namespace == namespace, column > after if after else column.is_not(None)
    )
    last = db.execute(query.order_by(column).offset(_PAGE_ROWS - 1).limit(1)).scalar()
    # Keys are spread evenly, so the first page tells how many there are.
    if last and not after and int(last.hex[:8], 16) * limits.LISTED_KEYS < _PAGE_ROWS << 32:
        return pb.ListKeysResponse(too_many=True)
    newest = sa.select(sa.func.max(artifacts.c.id)).where(artifacts.c.namespace == namespace)
    return pb.ListKeysResponse(
        keys=_starts(db, query.where(column <= last) if last else query),
        next_page_token=f"{listed}:{last}" if last else "openings:" if listed == "steps" else "",
        artifacts=db.execute(newest).scalar() or 0,
    )


class KeyPages:
    """A page is kept for a while, since a fleet that starts at once asks for the same ones."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._kept: TTLCache[tuple[str, str], pb.ListKeysResponse]
        self._kept = TTLCache(_KEPT_BYTES, _KEPT_SECONDS, getsizeof=lambda page: len(page.keys) + 1000)

    def get(self, namespace: str, token: str) -> pb.ListKeysResponse:
        found = _TOKEN.fullmatch(token or "steps:")
        if not found:
            raise InvalidInput("the page token is not one that this registry gave")
        with self._lock:
            page = self._kept.get((namespace, token))
        if page is None:
            with self._database.read() as db:
                page = _page(db, namespace, found[1], Digest(found[2]) if found[2] else None)
            with self._lock:
                self._kept[namespace, token] = page
        return page
