"""Collection, while others read and write: doom a chunk, delete its object, and then drop its row.

Each step can be cut short and run again. A commit or an offer locks the chunks that it relies on, and a
chunk is doomed only under that lock, after another look at its references.

All work is in batches, so that no lock is held for long, and a call can end after any of them.

Nothing is removed for its age unless both the catalog's clock and the store's say that it is old.
"""

import itertools
import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import Conflict, InvalidInput, StorageError
from kvgraft.formats.reference import check_name
from kvgraft.rpc import log_details
from kvgraft.rpc.calls import Right
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog import artifacts, learning, schema, wanted
from kvgraft_registry.catalog.database import Transaction, identity, now, until_done
from kvgraft_registry.catalog.removing import garbage, replies, retention
from kvgraft_registry.catalog.sessions import CHUNK_PREFIX, TICKET, own_prefix
from kvgraft_registry.catalog.usage import last_use, reads, stats
from kvgraft_registry.handlers import chunks, erasure
from kvgraft_registry.handlers.call import Call, bad_page_token
from kvgraft_registry.handlers.conversations import removing

_REMOVALS = 25
# A page token names the phase to go on with, and the place in it.
_TOKEN = re.compile(r"artifacts:[0-9]{1,18}|(chunks|orphans|erasures):[!-~]{0,200}")


def _store_time(call: Call, *, is_dry_run: bool) -> float:
    with call.store.proven() as store:
        try:
            return store.now()
        except StorageError:  # A folder on a read-only disk cannot tell.
            if is_dry_run:
                return time.time()
            raise


def _agreed_time(db: Transaction, store_time: float) -> float:
    """Return the latest time that both the catalog's clock and the store's have reached."""
    return min(now(db), store_time)


def _expired(
    db: Transaction,
    namespace: str,
    store_time: float,
    keep_last: int,
    unused_seconds: float,
    among: Collection[str] | None = None,
) -> list[Any]:
    """List the artifacts that retention lets go, at a time that both clocks have reached."""
    rows = retention.expired(db, namespace, keep_last, unused_seconds, among)
    if not (rows and unused_seconds):
        return rows
    later = last_use.later_uses(db, store_time)
    cutoff = _agreed_time(db, store_time) - unused_seconds - reads.RESOLUTION
    return [row for row in rows if max(row.used_at, later.get(row.id, 0)) < cutoff]


class _Collection:
    """One call of a collection. It has four phases: artifacts, chunks, orphans and unfinished erasures.

    Each phase adds what it removes to `reply`, and after each batch yields the place to go on from.
    """

    def __init__(self, call: Call, request: pb.CollectRequest) -> None:
        self._call = call
        self._database = call.database
        self._request = request
        self.reply = pb.CollectResponse()
        self._learned: dict[int, float] = {}
        """The learned artifacts that leave, each with the seconds for which its namespace keeps them."""
        self._store_time = _store_time(call, is_dry_run=request.dry_run)

    def batches(self) -> Iterator[str]:
        """Work from the request's page token on, and yield a new token after each batch."""
        phases: dict[str, Callable[[str], Iterator[object]]] = {
            "artifacts": self._artifacts,
            "chunks": self._chunks,
            "orphans": self._orphans,
            "erasures": self._erasures,
        }
        first, _, after = (self._request.page_token or "artifacts:0").partition(":")
        names = list(phases)
        for name in names[names.index(first) :]:
            for place in phases[name](after):
                yield f"{name}:{place}"
            after = ""

    def _leaving(self, db: Transaction) -> list[Any]:
        """Choose the artifacts to remove: learned ones that are unused, and those that retention lets go."""
        request = self._request
        caller = self._call.caller
        later = last_use.later_uses(db, self._store_time)
        rows = [
            row
            for row in learning.unused(db, _agreed_time(db, self._store_time))
            if caller.can(Right.ADMIN, row.namespace) and later.get(row.id, 0) < row.cutoff
        ]
        self._learned = {row.id: row.keep_seconds for row in rows}
        is_everywhere = request.namespace == EVERY
        namespaces = artifacts.names_in(db, schema.artifacts) if is_everywhere else [request.namespace]
        for namespace in namespaces:
            rows += _expired(db, namespace, self._store_time, request.keep_last, request.unused_seconds)
        return sorted({row.id: row for row in rows}.values(), key=lambda row: row.id)

    def _artifacts(self, after: str) -> Iterator[int]:
        self._call.reads.flush()
        with self._database.read() as db:
            changes = identity(db).changes
            leaving = self._leaving(db)
        leaving_ids = {row.id for row in leaving}
        remaining = [row for row in leaving if row.id > int(after)]
        for at in range(0, len(remaining), _REMOVALS):
            batch = remaining[at : at + _REMOVALS]
            with self._database.read() as db:
                described = retention.described(db, {row.id: self._rules(row) for row in batch})
                if self._request.dry_run:
                    self._count(garbage.would_go_with(db, [row.id for row in batch], leaving_ids))
            removed = batch if self._request.dry_run else until_done(partial(self._remove, batch, changes))
            if self._request.page_seconds:  # Or else the reply could outgrow a message.
                self.reply.removals.extend(described[row.id] for row in removed if row.id in described)
            self.reply.artifacts += len(removed)
            yield batch[-1].id

    def _rules(self, row: Any) -> list[str]:
        """Name the rules by which an artifact leaves."""
        if row.id in self._learned:
            return ["learned"]
        given = {"keep-last": self._request.keep_last, "unused-for": self._request.unused_seconds}
        return [rule for rule, value in given.items() if value]

    def _remove(self, batch: list[Any], changes: int) -> list[Any]:
        with self._call.change() as db:
            rows = retention.untouched(db, batch, changes)
            for row in rows:
                unused_seconds = self._learned.get(row.id, self._request.unused_seconds)
                why = log_details.of_disuse(unused_seconds) if unused_seconds else ""
                artifacts.remove(db, self._call.caller.label, row, why)
        return rows

    def _count(self, objects: Iterable[Any]) -> None:
        for row in objects:
            self.reply.chunks += 1
            self.reply.chunk_bytes += row.stored_size

    def _expire_records(self) -> bool:
        """Drop a batch of old sessions, replies, counts and the like. Return whether there are more."""
        with self._database.write() as db:
            agreed = _agreed_time(db, self._store_time)
            garbage.shorten_sessions(db, self._call.settings.lease_seconds)
            garbage.expire_sessions(db, agreed)
            replies.expire(db)
            wanted.expire(db)
            more_stats = stats.expire(db, agreed)
            more_reads = reads.expire(db, agreed - self._call.settings.reads_seconds)
            return more_stats or more_reads

    def _chunks(self, after: str | None) -> Iterator[str]:
        dry_run = self._request.dry_run
        if not after and not dry_run:
            removing.expire_all(self._call)
        while not after and not dry_run and until_done(self._expire_records):
            yield ""
        while after is not None:
            rows, after = garbage.candidates(self._database, self._call.caller, after, dry_run=dry_run)
            if rows and not dry_run:
                rows = until_done(partial(self._free, rows))
            self._count(rows)
            if after is not None:
                yield after

    def _free(self, candidates: list[Any]) -> list[Any]:
        """Delete the objects that are still unneeded and cannot be rescued, and return their rows."""
        with self._database.read() as db:
            quarantined = garbage.still_needed(db, [row.key for row in candidates])
        rescued = {row.key for row in quarantined if chunks.rescue(self._call, row)}
        doomed = garbage.doom(self._database, [row.key for row in candidates if row.key not in rescued])
        keys = [row.key for row in doomed]
        with self._call.store.proven() as store:
            store.delete(keys)
        with self._database.write() as db:
            garbage.drop_rows(db, keys)
        return doomed

    def _orphans(self, after: str) -> Iterator[str]:
        request = self._request
        if not request.sweep:
            return
        with self._database.read() as db:
            prefix = CHUNK_PREFIX if request.adopt_store else own_prefix(db)
        while last := self._sweep(prefix, after):
            after = last
            yield last
        if request.adopt_store and not request.dry_run:
            self._call.store.claim_marker()

    def _sweep(self, prefix: str, after: str) -> str | None:
        """Remove the orphans in a run of the store's objects. Return the key to go on from, if any."""
        cutoff = self._store_time - self._request.grace_seconds
        with self._call.store.proven() as store:
            listing = (found for found in store.list(prefix, after) if TICKET.fullmatch(found.key))
            listed = list(itertools.islice(listing, garbage.BATCH))
            # An object's row is written first, so one that is listed without a row never gets one.
            with self._database.read() as db:
                known = garbage.known_keys(db, [found.key for found in listed])
            orphans = [found for found in listed if found.key not in known and found.modified_at <= cutoff]
            if not self._request.dry_run:
                store.delete([found.key for found in orphans])
        self.reply.orphans += len(orphans)
        self.reply.orphan_bytes += sum(found.size for found in orphans)
        return listed[-1].key if listed else None

    def _being_erased(self) -> list[str]:
        """List the caller's namespaces that have objects to destroy. A dry run destroys none."""
        if self._request.dry_run:
            return []
        with self._database.read() as db:
            names = artifacts.names_in(db, schema.erasing)
            return [name for name in names if self._call.caller.can(Right.ADMIN, name)]

    def _erasures(self, after: str) -> Iterator[str]:
        """Finish the erasures that were cut short."""
        for namespace in self._being_erased():
            while until_done(partial(erasure.destroy_some, self._call, namespace)):
                yield ""


def expire(call: Call, request: pb.ExpireArtifactsRequest) -> pb.ExpireArtifactsResponse:
    """Remove a batch of the given artifacts that have not been used here either."""
    limits.require_at_most(limits.BATCH, len(request.digests), "artifacts in one call")
    seconds = request.unused_seconds
    if not 0 < seconds < math.inf:
        raise InvalidInput("a time of disuse must be above zero")
    digests = list(map(Digest, request.digests))
    store_time = _store_time(call, is_dry_run=False)
    call.reads.flush()
    with call.database.read() as db:
        changes = identity(db).changes
        rows = _expired(db, request.namespace, store_time, 0, seconds, digests)[:_REMOVALS]
    if rows:
        with call.change() as db:
            rows = retention.untouched(db, rows, changes)
            for row in rows:
                artifacts.remove(db, call.caller.label, row, log_details.of_disuse(seconds))
    return pb.ExpireArtifactsResponse(removed=[row.digest for row in rows])


def _check_collection(call: Call, request: pb.CollectRequest) -> None:
    if request.namespace != EVERY:
        check_name(request.namespace, "namespace")
    call.caller.require(Right.ADMIN, EVERY if request.sweep else request.namespace)
    if not (0 <= request.unused_seconds < math.inf and 0 <= request.grace_seconds < math.inf):
        raise InvalidInput("a time cannot be negative")
    if request.page_token and not _TOKEN.fullmatch(request.page_token):
        raise bad_page_token()
    if request.adopt_store and not request.sweep:
        raise InvalidInput("--adopt-store goes with --sweep")


def collect(call: Call, request: pb.CollectRequest) -> pb.CollectResponse:
    """Collect until all is done or, if the request asks for pages, until one page's time is up."""
    _check_collection(call, request)
    if not request.adopt_store:
        problem = call.store.update_marker()
        if problem and request.sweep:
            raise Conflict(
                f"{problem}, so a sweep could remove live chunks; if it is right, pass --adopt-store"
            )
    elif not request.dry_run:
        call.store.recognise()

    collection = _Collection(call, request)
    reply = collection.reply
    end = None
    for token in collection.batches():
        if end is None:  # From the first batch, since choosing what leaves is done again for each page.
            end = time.monotonic() + (request.page_seconds or math.inf)
        if time.monotonic() >= end:
            reply.next_page_token = token
            break
    if not request.dry_run:
        call.events.collected(reply)
    return reply
