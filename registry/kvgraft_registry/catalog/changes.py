"""What a namespace holds and what has changed in it, for clients that answer lookups by themselves.

Artifacts are numbered under the catalog's lock, and get their steps in the same transaction. So a client that
has the keys up to one number needs only those of later ones.
"""

import re
import threading

import sqlalchemy as sa
from cachetools import TTLCache

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats import log_format
from kvgraft.formats.manifest import KEY_START_BYTES
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.conditions import IS_NO_TURN
from kvgraft_registry.catalog.database import Database, Query, Transaction, clock, has_rows
from kvgraft_registry.catalog.schema import IS_NOTICE, artifacts, log_entries, steps

_MOST_ADDED_ARTIFACTS = 10_000
_MOST_ADDED_STEPS = 250_000

# A listing has the keys of steps, and then those of openings. A page's token names one, and its last key.
_LISTED_COLUMNS = {"steps": steps.c.key, "openings": artifacts.c.opening}
_TOKEN = re.compile(r"(?P<listed>steps|openings):(?P<after>sha256:[0-9a-f]{64})?")
_PAGE_ROWS = 250_000

_KEPT_SECONDS = 30
_KEPT_BYTES = 64 * limits.MIB
_PAGE_OVERHEAD_BYTES = 1000


def head(db: Transaction) -> tuple[int, float]:
    """Return the log's size, and the time."""
    size, time = db.exec_driver_sql(f"SELECT log_size, {clock(db)} FROM catalog").one()
    return size, time


def between(db: Transaction, start: int, end: int) -> list[tuple[str, str]]:
    """Return each namespace and event in a run of the log, once. Turns concern no watcher."""
    query = sa.select(log_entries.c.namespace, log_entries.c.event).where(IS_NO_TURN).distinct()
    rows = db.execute(query.where(log_entries.c.number.between(start, end - 1)))
    return [(row.namespace, row.event) for row in rows]


def since(db: Transaction, namespace: str, start: int) -> tuple[bool, bool]:
    """Return whether the log from `start` on has a change to a namespace, and a notice for its readers."""
    later = sa.select(log_entries.c.number).where(
        log_entries.c.namespace == namespace, log_entries.c.number >= start, IS_NO_TURN
    )
    has_changed = has_rows(db, later.order_by(log_entries.c.number))
    notices = sa.select(log_entries.c.number).where(
        log_entries.c.number >= start, IS_NOTICE, log_entries.c.namespace.in_([namespace, log_format.PUBLIC])
    )
    return has_changed, has_rows(db, notices)


def _key_starts(db: Transaction, query: Query) -> bytes:
    """Return the first bytes of each key that a query selects, joined."""
    start = sa.func.substr(query.subquery().c[0], 1, KEY_START_BYTES, type_=sa.LargeBinary)
    if db.dialect.name == "sqlite":
        return b"".join(db.execute(sa.select(start)).scalars())
    joined = sa.func.string_agg(start, sa.literal(b"", sa.LargeBinary), type_=sa.LargeBinary)
    return db.execute(sa.select(joined)).scalar() or b""


def added(db: Transaction, namespace: str, after: int) -> pb.WatchResponse:
    """Return the keys of the artifacts after this number, or say that there are too many."""
    later = sa.select(artifacts.c.id, artifacts.c.opening).where(
        artifacts.c.namespace == namespace, artifacts.c.id > after
    )
    rows = db.execute(later.order_by(artifacts.c.id).limit(_MOST_ADDED_ARTIFACTS)).all()
    if not rows:
        return pb.WatchResponse(artifacts=after)
    their_steps = sa.select(steps.c.key).where(steps.c.artifact.in_([row.id for row in rows]))
    keys = _key_starts(db, their_steps.limit(_MOST_ADDED_STEPS))
    if len(rows) == _MOST_ADDED_ARTIFACTS or len(keys) == _MOST_ADDED_STEPS * KEY_START_BYTES:
        return pb.WatchResponse(too_many=True)
    openings = b"".join(row.opening.raw[:KEY_START_BYTES] for row in rows if row.opening)
    return pb.WatchResponse(keys=keys + openings, artifacts=rows[-1].id)


def _has_too_many(end_of_first_page: Digest) -> bool:
    """Whether a listing would pass the limit. Keys are spread evenly, so its first page tells."""
    share_of_all_keys = int(end_of_first_page.hex[:8], 16) / 2**32
    return share_of_all_keys * limits.LISTED_KEYS < _PAGE_ROWS


def _page(db: Transaction, namespace: str, listed: str, after: Digest | None) -> pb.ListKeysResponse:
    column = _LISTED_COLUMNS[listed]
    query = sa.select(column).where(column.table.c.namespace == namespace)
    query = query.where(column > after if after else column.is_not(None))
    last = db.execute(query.order_by(column).offset(_PAGE_ROWS - 1).limit(1)).scalar()
    if last and not after and _has_too_many(last):
        return pb.ListKeysResponse(too_many=True)
    if last:
        query = query.where(column <= last)
        next_token = f"{listed}:{last}"
    elif listed == "steps":
        next_token = "openings:"
    else:
        next_token = ""
    newest = sa.select(sa.func.max(artifacts.c.id)).where(artifacts.c.namespace == namespace)
    return pb.ListKeysResponse(
        keys=_key_starts(db, query), next_page_token=next_token, artifacts=db.execute(newest).scalar() or 0
    )


class KeyPages:
    """Lists a namespace's keys. It keeps each page a while, since a starting fleet asks for the same."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._kept: TTLCache[tuple[str, str], pb.ListKeysResponse] = TTLCache(
            _KEPT_BYTES, _KEPT_SECONDS, getsizeof=lambda page: len(page.keys) + _PAGE_OVERHEAD_BYTES
        )

    def get(self, namespace: str, token: str) -> pb.ListKeysResponse:
        place = _TOKEN.fullmatch(token or "steps:")
        if not place:
            raise InvalidInput("the page token is not one that this registry gave")
        with self._lock:
            page = self._kept.get((namespace, token))
        if page is None:
            after = Digest(place["after"]) if place["after"] else None
            with self._database.read() as db:
                page = _page(db, namespace, place["listed"], after)
            with self._lock:
                self._kept[namespace, token] = page
        return page
