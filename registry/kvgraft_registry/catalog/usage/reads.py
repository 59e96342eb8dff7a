"""Who pulled or grafted what. Reads change nothing, so they are kept outside the log, and expire."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa
from cachetools import LRUCache

from kvgraft.base import background
from kvgraft.base.digest import Digest
from kvgraft.errors import KvgraftError
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import paging
from kvgraft_registry.catalog.database import Database, Transaction, batches, insert_many, now, upsert
from kvgraft_registry.catalog.schema import artifacts, daily_use, read_artifacts, reads
from kvgraft_registry.catalog.usage import last_use

_log = logging.getLogger(__name__)

RESOLUTION = 600
"""One caller's repeated reads within this many seconds make one row, so that most reads write nothing."""

_GATHER_SECONDS = 1
_MOST_REMEMBERED = 100_000
_EXPIRY_BATCH = 10_000

IS_UNREAD = sa.and_(
    ~sa.exists().where(read_artifacts.c.artifact == artifacts.c.id),
    # A removal takes that mark away. These rows go by digest, so they outlive it.
    ~sa.exists().where(
        daily_use.c.namespace == artifacts.c.namespace, daily_use.c.artifact == artifacts.c.digest
    ),
    ~sa.exists().where(reads.c.namespace == artifacts.c.namespace, reads.c.artifact == artifacts.c.digest),
)
"""Nobody is known to have pulled or grafted an artifact."""


@dataclass(frozen=True, slots=True)
class ReadRow:
    """One pull or graft, which stands for its repeats within `RESOLUTION` too."""

    number: int
    namespace: str
    artifact: Digest
    actor: str
    purpose: str
    time: float


class _Reader(NamedTuple):
    """Who reads in which namespace, and what for."""

    namespace: str
    actor: str
    purpose: str


def stored(db: Transaction, namespace: str, digests: Sequence[Digest]) -> list[Digest]:
    """Return those of some artifacts that a namespace has."""
    query = sa.select(artifacts.c.digest).where(artifacts.c.namespace == namespace)
    found: list[Digest] = []
    for batch in batches(digests):
        found += db.execute(query.where(artifacts.c.digest.in_(batch))).scalars()
    return found


def _write(db: Transaction, reader: _Reader, digests: Sequence[Digest], store_time: float) -> None:
    """Record one reader's reads, and the artifacts' times of last use."""
    time = now(db)
    was_read = (artifacts.c.namespace == reader.namespace) & artifacts.c.digest.in_(digests)
    values = {"actor": reader.actor, "purpose": reader.purpose, "time": time}
    recent = sa.select(reads.c.number).where(
        reads.c.namespace == reader.namespace,
        reads.c.artifact == artifacts.c.digest,
        reads.c.actor == reader.actor,
        reads.c.purpose == reader.purpose,
        reads.c.time.between(time - RESOLUTION, time + RESOLUTION),
    )
    new = sa.select(artifacts.c.namespace, artifacts.c.digest, *map(sa.literal, values.values()))
    new = new.where(was_read, recent.limit(1).scalar_subquery().is_(None))
    db.execute(sa.insert(reads).from_select(["namespace", "artifact", *values], new))

    # A row that is locked is being used, or removed, by somebody else.
    unlocked = sa.select(artifacts.c.id).where(was_read).with_for_update(skip_locked=True, key_share=True)
    numbers = db.execute(unlocked).scalars().all()
    last_use.record(db, numbers, time, store_time)
    _mark_as_read(db, numbers, time)

    if len(numbers) < len(digests):  # What has been removed since was still read.
        gone = set(digests) - set(stored(db, reader.namespace, digests))
        insert = sa.insert(reads).values(namespace=reader.namespace, **values)
        insert_many(db, insert, ({"artifact": digest} for digest in gone))


def _mark_as_read(db: Transaction, numbers: Sequence[int], time: float) -> None:
    upsert(db, read_artifacts, ({"artifact": number, "time": time} for number in numbers))
    earlier = sa.update(read_artifacts).where(
        read_artifacts.c.artifact.in_(numbers), read_artifacts.c.time < time
    )
    db.execute(earlier.values(time=time))


class Recorder:
    """Records reads. `in_background` it gathers them for a second, and otherwise it writes each at once.

    It remembers when it last took each read, so that a repeat costs nothing.
    """

    def __init__(self, database: Database, store_clock: Callable[[], float], *, in_background: bool) -> None:
        self._database = database
        self._store_clock = store_clock
        self._flusher = background.Periodic("reads", self.flush) if in_background else None
        self._flushing = threading.Lock()
        """Held for a whole flush, so that whoever flushes next finds those reads written."""
        self._lock = threading.Lock()
        """Guards the rest."""
        self._taken_at: LRUCache[tuple[_Reader, Digest], float] = LRUCache(_MOST_REMEMBERED)
        self._pending: dict[_Reader, set[Digest]] = defaultdict(set)
        self._pending_count = 0

    def add(self, namespace: str, artifact: Digest, actor: str, purpose: str) -> None:
        reader = _Reader(namespace, actor, purpose)
        moment = time.monotonic()
        with self._lock:
            taken_at = self._taken_at.get((reader, artifact))
            if taken_at is not None and taken_at > moment - RESOLUTION:
                return
            if self._pending_count >= _MOST_REMEMBERED:
                return
            self._taken_at[reader, artifact] = moment
            self._pending[reader].add(artifact)
            self._pending_count += 1
        if self._flusher:
            self._flusher.start(first_pause=_GATHER_SECONDS)
        else:
            self.flush()

    def add_reported(self, namespace: str, grafted: Sequence[Digest], actor: str) -> None:
        """Record grafts on a client's word, and so only of artifacts that are there."""
        with self._database.read() as db:
            grafted = stored(db, namespace, grafted)
        for digest in grafted:
            self.add(namespace, digest, actor, "graft")

    def flush(self) -> None:
        """Write the reads that have been gathered."""
        with self._flushing:
            with self._lock:
                pending = self._pending
                self._pending = defaultdict(set)
                self._pending_count = 0
            if not pending:
                return
            store_time = self._store_clock()
            try:
                for reader, digests in pending.items():
                    for batch in batches(digests):
                        with self._database.write() as db:
                            _write(db, reader, batch, store_time)
            except KvgraftError as error:
                # A catalog that cannot be written must not stop reads. Each is recorded when it is repeated.
                _log.warning("some reads were not recorded: %s", error)
                with self._lock:
                    self._taken_at.clear()


def expire(db: Transaction, before: float) -> bool:
    """Remove some of the reads from before a time. Returns whether there may be more."""
    old = sa.select(reads.c.number).where(reads.c.time < before).limit(_EXPIRY_BATCH)
    removed = db.execute(sa.delete(reads).where(reads.c.number.in_(old.correlate(None)))).rowcount
    return removed == _EXPIRY_BATCH


def page(db: Transaction, request: pb.ListReadsRequest, kept_seconds: float) -> tuple[list[ReadRow], str]:
    since = max(now(db) - kept_seconds, request.since)
    query = sa.select(reads).where(reads.c.namespace == request.namespace, reads.c.time >= since)
    if request.artifact:
        query = query.where(paging.starts_with(reads.c.artifact, request.artifact))
    if request.until > 0:
        query = query.where(reads.c.time < request.until)
    return paging.page(db, ReadRow, query, reads.c.number, request)
