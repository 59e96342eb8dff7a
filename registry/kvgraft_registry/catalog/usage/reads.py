"""Who pulled or grafted what. Reads change nothing, so they are kept outside the log, and expire."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa
from cachetools import LRUCache

from kvgraft.base.digest import Digest
from kvgraft.errors import KvgraftError
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import paging
from kvgraft_registry.catalog.database import (
    Database,
    Transaction,
    batches,
    has_table,
    insert_many,
    now,
    upsert,
)
from kvgraft_registry.catalog.schema import artifacts, daily_use, read_artifacts, reads
from kvgraft_registry.catalog.usage import last_use

_log = logging.getLogger(__name__)

RESOLUTION = 600
"""One caller's repeated reads within this many seconds make one row, so that most reads write nothing."""

_GATHER_SECONDS = 1
_MOST_REMEMBERED = 100_000
_EXPIRY_BATCH = 10_000

_Reader = tuple[str, str, str]
"""A namespace, an actor and a purpose."""


def _write(db: Transaction, reader: _Reader, digests: Sequence[Digest], store_time: float) -> None:
    namespace, actor, purpose = reader
    time = now(db)
    read = artifacts.c.namespace == namespace, artifacts.c.digest.in_(digests)
    recent = sa.select(reads.c.number).where(
        reads.c.namespace == namespace,
        reads.c.artifact == artifacts.c.digest,
        reads.c.actor == actor,
        reads.c.purpose == purpose,
        reads.c.time.between(time - RESOLUTION, time + RESOLUTION),
    )
    columns = {"actor": actor, "purpose": purpose, "time": time}
    new = sa.select(artifacts.c.namespace, artifacts.c.digest, *map(sa.literal, columns.values()))
    new = new.where(*read, recent.limit(1).scalar_subquery().is_(None))
    db.execute(sa.insert(reads).from_select(["namespace", "artifact", *columns], new))
    # A row that is locked is being used, or removed, by somebody else.
    free = sa.select(artifacts.c.id).where(*read).with_for_update(skip_locked=True, key_share=True)
    used = db.execute(free).scalars().all()
    last_use.record(db, used, time, store_time)
    if has_table(db, read_artifacts):
        upsert(db, read_artifacts, ({"artifact": number, "time": time} for number in used))
        earlier = read_artifacts.c.artifact.in_(used), read_artifacts.c.time < time
        db.execute(sa.update(read_artifacts).where(*earlier).values(time=time))
    if len(used) < len(digests):  # What has been removed since was still read.
        gone = {*digests} - {*stored(db, namespace, digests)}
        insert_many(
            db, sa.insert(reads).values(namespace=namespace, **columns), ({"artifact": d} for d in gone)
        )


def is_unread(db: Transaction) -> sa.ColumnElement[bool]:
    """The condition that nobody is known to have pulled or grafted an artifact."""
    # An earlier release marks nothing, and a removal takes the mark away.
    signs = [
        sa.exists().where(table.c.namespace == artifacts.c.namespace, table.c.artifact == artifacts.c.digest)
        for table in (daily_use, reads)
    ]
    if has_table(db, read_artifacts):
        signs.insert(0, sa.exists().where(read_artifacts.c.artifact == artifacts.c.id))
    return sa.and_(*(~sign for sign in signs))


def stored(db: Transaction, namespace: str, digests: Sequence[Digest]) -> Sequence[Digest]:
    query = sa.select(artifacts.c.digest).where(artifacts.c.namespace == namespace)
    return [
        d
        for batch in batches(digests)
        for d in db.execute(query.where(artifacts.c.digest.in_(batch))).scalars()
    ]


class Recorder:
    """Gathers reads, and writes them on a thread of its own. Without one, it writes each at once."""

    def __init__(self, database: Database, store_clock: Callable[[], float], *, in_background: bool) -> None:
        self._store_clock = store_clock
        self._database, self._in_background = database, in_background
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._last: LRUCache[tuple[_Reader, Digest], float] = LRUCache(_MOST_REMEMBERED)
        self._pending: dict[_Reader, set[Digest]] = defaultdict(set)
        self._count = 0

    def add(self, namespace: str, artifact: Digest, actor: str, purpose: str) -> None:
        reader, moment = (namespace, actor, purpose), time.monotonic()
        with self._lock:
            last = self._last.get((reader, artifact))
            if (last and last > moment - RESOLUTION) or self._count >= _MOST_REMEMBERED:
                return
            self._last[reader, artifact] = moment
            self._pending[reader].add(artifact)
            self._count += 1
            if self._in_background and self._count == 1:
                timer = threading.Timer(_GATHER_SECONDS, self.flush)
                timer.daemon = True
                timer.start()
        if not self._in_background:
            self.flush()

    def add_reported(self, namespace: str, grafted: Sequence[Digest], actor: str) -> None:
        """On a client's word, and so only for artifacts that are there."""
        with self._database.read() as db:
            grafted = stored(db, namespace, grafted)
        for digest in grafted:
            self.add(namespace, digest, actor, "graft")

    def flush(self) -> None:
        """A catalog that cannot be written must not stop reads. Each is then recorded when it is repeated."""
        with self._writing:
            with self._lock:
                pending, self._pending, self._count = self._pending, defaultdict(set), 0
            if not pending:
                return
            store_time = self._store_clock()
            try:
                for reader, digests in pending.items():
                    for batch in batches(digests):
                        with self._database.write() as db:
                            _write(db, reader, batch, store_time)
            except KvgraftError as error:
                _log.warning("some reads were not recorded: %s", error)
                with self._lock:
                    self._last.clear()


def expire(db: Transaction, before: float) -> bool:
    """Remove some of the reads from before a time. Return whether there may be more."""
    old = sa.select(reads.c.number).where(reads.c.time < before).limit(_EXPIRY_BATCH)
    return (
        db.execute(sa.delete(reads).where(reads.c.number.in_(old.correlate(None)))).rowcount == _EXPIRY_BATCH
    )


def page(db: Transaction, request: pb.ListReadsRequest, kept_seconds: float) -> tuple[Sequence[Any], str]:
    since = max(now(db) - kept_seconds, request.since)
    query = sa.select(reads).where(reads.c.namespace == request.namespace, reads.c.time >= since)
    if request.artifact:
        query = query.where(paging.starts_with(reads.c.artifact, request.artifact))
    if request.until > 0:
        query = query.where(reads.c.time < request.until)
    return paging.page(db, query, reads.c.number, request)
