"""Telling clients when a namespace changes. One thread follows the log for all of a process's watchers.

It polls, since PostgreSQL's LISTEN does not pass a pooler. A watcher hears nothing while the catalog cannot
be read, and so stops relying on what it remembers.
"""

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

from cachetools import LRUCache

from kvgraft.base import limits
from kvgraft.errors import KvgraftError, RateLimited, Unreachable
from kvgraft.formats import log_format
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY, Caller
from kvgraft_registry.catalog import changes
from kvgraft_registry.catalog.database import Database

_log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
_BEAT_SECONDS = 2
# A stream stays on its connection. Ending it lets replicas that were added take their share.
_LIFE_SECONDS = 240, 300
_STUCK_SECONDS = 10
_SENDERS, _STARTERS = 32, 4
_SENDS_A_SECOND = 1000
_MOST_WATCHERS, _MOST_OF_ONE_NAMESPACE = 5000, 4000
_WITHDRAWALS = ("delete", *log_format.NOTICES)


class Stream(Protocol):
    def send(self, message: pb.WatchResponse) -> None:
        """Returns once it is on its way."""

    def end(self, error: KvgraftError | None) -> None: ...

    def cancel(self) -> object: ...

    def is_open(self) -> bool: ...


@dataclass(slots=True, eq=False)
class _Watcher:
    stream: Stream
    namespace: str
    caller: Caller
    authorise: Callable[[], Caller]
    log_size: int
    artifacts: int | None
    ends_at: float = field(default_factory=lambda: time.monotonic() + random.uniform(*_LIFE_SECONDS))
    is_new: bool = True
    is_busy: bool = False
    sent_at: float = 0


@dataclass(slots=True)
class _Latest:
    """The log's size when a namespace was last seen to have each."""

    change: int = 0
    addition: int = 0
    withdrawal: int = 0
    notice: int = 0


def _messages() -> LRUCache[tuple[str, int, int], pb.WatchResponse]:
    return LRUCache(16 * limits.MIB, lambda message: len(message.keys) + 1000)


class Feed:
    def __init__(self, database: Database, tokens_changed: Callable[[], None]) -> None:
        self._database, self._tokens_changed = database, tokens_changed
        self._lock = threading.Lock()
        self._watchers: set[_Watcher] = set()
        self._following = self._closed = False
        self._wake = threading.Event()
        self._senders = ThreadPoolExecutor(_SENDERS, "kvgraft-watch")
        # A first message can wait for the catalog, and must not hold up the others.
        self._starters = ThreadPoolExecutor(_STARTERS, "kvgraft-watch")
        self._latest: dict[str, _Latest] = {}
        self._reading = threading.Lock()
        self._added = _messages()

    def __len__(self) -> int:
        return len(self._watchers)

    def add(
        self, request: pb.WatchRequest, stream: Stream, caller: Caller, again: Callable[[], Caller]
    ) -> None:
        """`again` authorises the caller once more, or raises."""
        limits.require_at_most(1 << 62, max(request.log_size, request.artifacts), "a position in a watch")
        artifacts = request.artifacts if request.HasField("artifacts") else None
        with self._lock:
            count = len(self._watchers)
            same = count >= _MOST_OF_ONE_NAMESPACE and sum(
                w.namespace == request.namespace for w in self._watchers
            )
            if self._closed or count >= _MOST_WATCHERS or same >= _MOST_OF_ONE_NAMESPACE:
                raise RateLimited("this replica takes no more watchers")
            self._watchers.add(
                _Watcher(stream, request.namespace, caller, again, request.log_size, artifacts)
            )
            if not self._following:
                self._following = True
                threading.Thread(target=self._follow, name="kvgraft-feed", daemon=True).start()
        self.wake()

    def wake(self) -> None:
        """This process has changed something."""
        self._wake.set()

    def close(self) -> None:
        with self._lock:
            self._closed, watchers = True, list(self._watchers)
        for watcher in watchers:
            watcher.stream.cancel()

    def _follow(self) -> None:
        known: int | None = None
        while True:
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()
            with self._lock:
                self._watchers = watchers = {w for w in self._watchers if w.stream.is_open()}
                if not watchers:
                    self._following = False
                    return
                listed = list(watchers)
            try:
                known, clock = self._read(known)
            except Exception as error:
                known = None
                if not isinstance(error, KvgraftError):
                    _log.exception("cannot follow the log")
                for watcher in listed:
                    watcher.stream.cancel()
                continue
            self._start_sends(listed, known, clock)

    def _read(self, known: int | None) -> tuple[int, float]:
        with self._database.quick() as db:
            size, clock = changes.head(db)
            if size < (known or 0):
                raise Unreachable("the log has become shorter")
            if known is None:  # Anything may have happened while nobody followed the log.
                self._latest, self._added = {}, _messages()
                self._tokens_changed()
                return size, clock
            for namespace, event in changes.between(db, known, size) if size > known else ():
                latest = self._latest.setdefault(namespace, _Latest())
                latest.change = size
                latest.addition = size if event == "publish" else latest.addition
                latest.withdrawal = size if event in _WITHDRAWALS else latest.withdrawal
                latest.notice = size if event in log_format.NOTICES else latest.notice
                if namespace == EVERY:
                    self._tokens_changed()
        return size, clock

    def _start_sends(self, watchers: list[_Watcher], size: int, clock: float) -> None:
        now, quiet = time.monotonic(), _Latest()
        public, tokens = (self._latest.get(name, quiet) for name in (log_format.PUBLIC, EVERY))
        # With many watchers, additions are gathered up. What takes something away is not.
        gap = len(watchers) / _SENDS_A_SECOND
        for watcher in watchers:
            waited, heard = now - watcher.sent_at, watcher.log_size
            if watcher.is_busy:
                if waited > _STUCK_SECONDS:
                    watcher.stream.cancel()
                continue
            ours = self._latest.get(watcher.namespace, quiet)
            changed, notices = ours.change > heard, max(ours.notice, public.notice) > heard
            recheck = watcher.is_new or tokens.change > heard or 0 < watcher.caller.expires_at <= clock
            urgent = notices or recheck or ours.withdrawal > heard
            if urgent or waited >= _BEAT_SECONDS or (changed and waited >= gap):
                watcher.is_busy, watcher.sent_at = True, now
                message = pb.WatchResponse(log_size=size, changed=changed, notices=notices)
                pool = self._starters if watcher.is_new else self._senders
                pool.submit(self._send, watcher, message, ours.addition, recheck)

    def _send(self, watcher: _Watcher, message: pb.WatchResponse, version: int, recheck: bool) -> None:
        try:
            if recheck:
                watcher.caller = watcher.authorise()
            self._complete(watcher, message, version)
            watcher.stream.send(message)
            watcher.log_size, watcher.is_new = message.log_size, False
            if message.too_many or time.monotonic() > watcher.ends_at:
                watcher.stream.end(None)
        except KvgraftError as error:
            watcher.stream.end(error)
        except Exception:
            _log.exception("cannot tell a watcher of a change")
            watcher.stream.cancel()
        watcher.is_busy = False

    def _complete(self, watcher: _Watcher, message: pb.WatchResponse, version: int) -> None:
        """Adds what only the catalog knows. `version` is the log's size at the namespace's last addition."""
        namespace, after = watcher.namespace, watcher.artifacts
        if watcher.is_new:
            with self._database.read() as db:
                message.changed, message.notices = changes.since(db, namespace, watcher.log_size)
                if after is not None:
                    message.MergeFrom(changes.added(db, namespace, after))
            # A log that has become shorter was restored, and its artifacts' numbers are used again.
            message.too_many |= watcher.log_size > message.log_size
        elif after is not None and version > watcher.log_size:
            with self._reading:  # Most watchers of a namespace need the same keys.
                if (added := self._added.get(key := (namespace, after, version))) is None:
                    with self._database.quick() as db:  # A withdrawal may be in the same message.
                        added = self._added[key] = changes.added(db, namespace, after)
            message.MergeFrom(added)
        if after is not None:
            watcher.artifacts = message.artifacts = max(after, message.artifacts)
