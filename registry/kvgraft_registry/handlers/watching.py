"""Telling clients when a namespace changes. One thread follows the log for all of a process's watchers.

It polls, since PostgreSQL's LISTEN does not pass a pooler. A watcher hears nothing while the catalog cannot
be read, and so stops relying on what it remembers.
"""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from cachetools import LRUCache

from kvgraft.base import background, limits
from kvgraft.errors import KvgraftError, RateLimited, Unreachable
from kvgraft.formats import log_format
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY, Caller
from kvgraft_registry.catalog import changes
from kvgraft_registry.catalog.database import Database
from kvgraft_registry.handlers.call import LARGEST_NUMBER

_log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 2
# A stream stays on its connection. Ending it lets replicas that were added take their share.
_SHORTEST_LIFE_SECONDS = 240
_LONGEST_LIFE_SECONDS = 300
_STUCK_SECONDS = 10
_SENDER_THREADS = 32
_STARTER_THREADS = 4
_SENDS_A_SECOND = 1000
_MOST_WATCHERS = 5000
_MOST_OF_ONE_NAMESPACE = 4000
_CACHED_BYTES = 16 * limits.MIB
_MESSAGE_OVERHEAD_BYTES = 1000
_WITHDRAWALS = ("delete", *log_format.NOTICES)


class WatchStream(Protocol):
    """The open call on which one watcher gets its messages."""

    def send(self, message: pb.WatchResponse) -> None:
        """Send a message, and return once it is on its way."""

    def end(self, error: KvgraftError | None) -> None: ...

    def cancel(self) -> object: ...

    def is_open(self) -> bool: ...


def _end_of_life() -> float:
    return time.monotonic() + random.uniform(_SHORTEST_LIFE_SECONDS, _LONGEST_LIFE_SECONDS)


@dataclass(slots=True, eq=False)
class _Watcher:
    """One client's watch, and how much it has been told."""

    stream: WatchStream
    namespace: str
    caller: Caller
    authorise: Callable[[], Caller]
    """Checks the caller's token and right again, or raises."""
    log_size: int
    """It has heard of the log's entries up to here."""
    last_artifact: int | None
    """It has the step keys of the artifacts up to this number. None if it wants no keys."""
    ends_at: float = field(default_factory=_end_of_life)
    is_new: bool = True
    is_sending: bool = False
    sent_at: float = 0


@dataclass(slots=True)
class _Latest:
    """For each kind of event in a namespace, the log's size when the feed last saw one."""

    change: int = 0
    addition: int = 0
    withdrawal: int = 0
    notice: int = 0


def _message_size(message: pb.WatchResponse) -> int:
    return len(message.keys) + _MESSAGE_OVERHEAD_BYTES


class Feed:
    """Polls the log while anybody watches, and sends each watcher what it has not heard.

    `_latest` has each namespace's latest events, as of a log of `_followed_to` entries. `_added` keeps the
    step keys of new artifacts, since most watchers of a namespace need the same ones.
    """

    def __init__(self, database: Database, tokens_changed: Callable[[], None]) -> None:
        self._database = database
        self._tokens_changed = tokens_changed
        self._lock = threading.Lock()
        self._watchers: set[_Watcher] = set()
        self._is_closed = False
        self._poller = background.Periodic("feed", self._poll)
        self._senders = background.Pool(_SENDER_THREADS, "watch")
        # A first message can wait for the catalog, and must not hold up the others.
        self._starters = background.Pool(_STARTER_THREADS, "watch")
        self._added_lock = threading.Lock()
        self._followed_to: int | None = None
        self._forget_log()

    def __len__(self) -> int:
        return len(self._watchers)

    def add(
        self, request: pb.WatchRequest, stream: WatchStream, caller: Caller, authorise: Callable[[], Caller]
    ) -> None:
        """Begin a watch. `authorise` checks the caller once more, or raises."""
        position = max(request.log_size, request.artifacts)
        limits.require_at_most(LARGEST_NUMBER, position, "a position in a watch")
        last_artifact = request.artifacts if request.HasField("artifacts") else None
        watcher = _Watcher(stream, request.namespace, caller, authorise, request.log_size, last_artifact)
        with self._lock:
            if self._is_closed or not self._has_room_for(request.namespace):
                raise RateLimited("this replica takes no more watchers")
            self._watchers.add(watcher)
        self._poller.start()
        self.wake()

    def wake(self) -> None:
        """Poll at once, since this process has changed something."""
        self._poller.wake()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            watchers = list(self._watchers)
        for watcher in watchers:
            watcher.stream.cancel()
        self._poller.close()
        self._senders.close()
        self._starters.close()

    def _has_room_for(self, namespace: str) -> bool:
        if len(self._watchers) >= _MOST_WATCHERS:
            return False
        if len(self._watchers) < _MOST_OF_ONE_NAMESPACE:
            return True
        in_namespace = [watcher for watcher in self._watchers if watcher.namespace == namespace]
        return len(in_namespace) < _MOST_OF_ONE_NAMESPACE

    def _forget_log(self) -> None:
        self._latest: dict[str, _Latest] = {}
        self._added: LRUCache[tuple[str, int, int], pb.WatchResponse] = LRUCache(_CACHED_BYTES, _message_size)

    def _poll(self) -> float | None:
        """Read the log once, and start the messages that are due. The polling ends with the last watcher."""
        with self._lock:
            self._watchers = {watcher for watcher in self._watchers if watcher.stream.is_open()}
            watchers = list(self._watchers)
        if not watchers:
            self._followed_to = None
            return None
        try:
            log_size, catalog_time = self._read_log()
        except Exception as error:
            self._followed_to = None
            if not isinstance(error, KvgraftError):
                _log.exception("cannot follow the log")
            for watcher in watchers:
                watcher.stream.cancel()
        else:
            self._followed_to = log_size
            self._start_sends(watchers, log_size, catalog_time)
        return POLL_SECONDS

    def _read_log(self) -> tuple[int, float]:
        """Bring `_latest` up to date. Return the log's size, and the time by the catalog's clock."""
        with self._database.quick() as db:
            log_size, catalog_time = changes.head(db)
            if self._followed_to is None:  # Anything may have happened while nobody followed the log.
                self._forget_log()
                self._tokens_changed()
            elif log_size < self._followed_to:
                raise Unreachable("the log has become shorter")
            elif log_size > self._followed_to:
                for namespace, event in changes.between(db, self._followed_to, log_size):
                    self._note_event(namespace, event, log_size)
        return log_size, catalog_time

    def _note_event(self, namespace: str, event: str, log_size: int) -> None:
        latest = self._latest.setdefault(namespace, _Latest())
        latest.change = log_size
        if event == "publish":
            latest.addition = log_size
        if event in _WITHDRAWALS:
            latest.withdrawal = log_size
        if event in log_format.NOTICES:
            latest.notice = log_size
        if namespace == EVERY:  # The events of tokens are filed there.
            self._tokens_changed()

    def _start_sends(self, watchers: list[_Watcher], log_size: int, catalog_time: float) -> None:
        now = time.monotonic()
        quiet = _Latest()
        public = self._latest.get(log_format.PUBLIC, quiet)
        tokens = self._latest.get(EVERY, quiet)
        # With many watchers, additions are gathered up. What takes something away is not.
        gathering_seconds = len(watchers) / _SENDS_A_SECOND
        for watcher in watchers:
            waited = now - watcher.sent_at
            if watcher.is_sending:
                if waited > _STUCK_SECONDS:
                    watcher.stream.cancel()
                continue
            heard = watcher.log_size
            latest = self._latest.get(watcher.namespace, quiet)
            changed = latest.change > heard
            has_notices = max(latest.notice, public.notice) > heard
            token_has_expired = 0 < watcher.caller.expires_at <= catalog_time
            must_authorise = watcher.is_new or tokens.change > heard or token_has_expired
            is_urgent = has_notices or must_authorise or latest.withdrawal > heard
            if is_urgent or waited >= _HEARTBEAT_SECONDS or (changed and waited >= gathering_seconds):
                watcher.is_sending = True
                watcher.sent_at = now
                message = pb.WatchResponse(log_size=log_size, changed=changed, notices=has_notices)
                pool = self._starters if watcher.is_new else self._senders
                pool.submit(partial(self._send, watcher, message, latest.addition, must_authorise))

    def _send(
        self, watcher: _Watcher, message: pb.WatchResponse, last_addition: int, must_authorise: bool
    ) -> None:
        """Complete a message and send it. `last_addition` is the namespace's `_Latest.addition`."""
        try:
            if must_authorise:
                watcher.caller = watcher.authorise()
            if watcher.is_new:
                self._add_what_was_missed(watcher, message)
            elif watcher.last_artifact is not None and last_addition > watcher.log_size:
                message.MergeFrom(self._added_since(watcher.namespace, watcher.last_artifact, last_addition))
            if watcher.last_artifact is not None:
                watcher.last_artifact = max(watcher.last_artifact, message.artifacts)
                message.artifacts = watcher.last_artifact
            watcher.stream.send(message)
            watcher.log_size = message.log_size
            watcher.is_new = False
            if message.too_many or time.monotonic() > watcher.ends_at:
                watcher.stream.end(None)
        except KvgraftError as error:
            watcher.stream.end(error)
        except Exception:
            _log.exception("cannot tell a watcher of a change")
            watcher.stream.cancel()
        watcher.is_sending = False

    def _add_what_was_missed(self, watcher: _Watcher, message: pb.WatchResponse) -> None:
        """Fill in a first message from the catalog, since the watcher may start before `_latest` does."""
        with self._database.read() as db:
            message.changed, message.notices = changes.since(db, watcher.namespace, watcher.log_size)
            if watcher.last_artifact is not None:
                message.MergeFrom(changes.added(db, watcher.namespace, watcher.last_artifact))
        # A log that has become shorter was restored, and its artifacts' numbers are used again.
        if watcher.log_size > message.log_size:
            message.too_many = True

    def _added_since(self, namespace: str, last_artifact: int, last_addition: int) -> pb.WatchResponse:
        """Return the step keys of a namespace's later artifacts, which are read once for all its watchers."""
        key = (namespace, last_artifact, last_addition)
        with self._added_lock:
            added = self._added.get(key)
            if added is None:
                with self._database.quick() as db:  # A withdrawal may be in the same message.
                    added = changes.added(db, namespace, last_artifact)
                self._added[key] = added
            return added
