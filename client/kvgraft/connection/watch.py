"""Listening to a namespace, so that most lookups need not be sent.

All of this is on the registry's word, as a lookup is. It decides only whether to ask: what is found is
checked against the trust policy every time.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from cachetools import LRUCache

from kvgraft.base import backoff, limits
from kvgraft.base.background import Cancellation, Cancelled, Periodic
from kvgraft.catalog import Catalog
from kvgraft.catalog.lookups import PrefixReply, WatchEvent
from kvgraft.config.clock import Moment, age_of
from kvgraft.errors import KvgraftError, Unauthenticated, Unreachable
from kvgraft.formats.manifest import KEY_START_BYTES

LEASE_SECONDS = 4
"""The registry speaks every 2 s. After this long without a word, nothing that is remembered is used."""

_LOOKUPS_BEFORE_WATCHING = 3
"""A command that makes one or two would only be slowed by a watch."""
_IDLE_SECONDS = 600
_REFUSED_SECONDS = 60
# After a longer silence the registry may have been restored, with other artifacts under the same numbers.
_RESUME_SECONDS = 20
_MOST_ANSWERS = 4096
_MOST_KEYS = 2 * limits.LISTED_KEYS  # With openings, and what has been added since.


class StoredKeys:
    """The starts of a namespace's keys. A key that is not among them is not stored. One that is, may be."""

    def __init__(self, starts: Any = ()) -> None:
        import numpy as np

        self._starts = np.asarray(starts, np.uint32)

    def __len__(self) -> int:
        return len(self._starts)

    def __contains__(self, key: bytes) -> bool:
        start = self._starts.dtype.type(int.from_bytes(key[:KEY_START_BYTES]))
        at = self._starts.searchsorted(start)
        return bool(at < len(self._starts) and self._starts[at] == start)

    def plus(self, listed: bytes) -> Self:
        """Return these with the starts that a registry has listed. With none, it is the same object."""
        import numpy as np

        new = np.sort(np.frombuffer(listed, ">u4", len(listed) // KEY_START_BYTES).astype(np.uint32))
        if not len(new):
            return self
        return type(self)(np.insert(self._starts, self._starts.searchsorted(new), new))


@dataclass(frozen=True, slots=True)
class View:
    """A namespace between two changes: its keys, and the answers that lookups have had."""

    keys: StoredKeys | None
    """None if it has too many."""
    answers: LRUCache[bytes, PrefixReply] = field(default_factory=lambda: LRUCache(_MOST_ANSWERS))
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(slots=True)
class _Position:
    """How far a watch has followed a namespace, and so where its next stream starts."""

    log_size: int = 0
    artifacts: int | None = None
    """How many artifacts' keys are known. None if keys are not followed."""


class Watch:
    """Follows one namespace on a thread, for as long as lookups keep coming.

    `on_news` gets the log's size, whether it has new notices, and when the registry said so. When the stream
    ends it gets no time, since nothing is known from then on.
    """

    def __init__(
        self, catalog: Catalog, namespace: str, on_news: Callable[[int, bool, Moment | None], None]
    ) -> None:
        self._catalog = catalog
        self._namespace = namespace
        self._on_news = on_news
        self._listener = Periodic("watch", self._listen_once)
        self._stream = Cancellation()
        self._view = View(None)
        self._position: _Position | None = None
        self._failures = 0
        """Streams that have ended since the last event."""
        self._lookups = 0
        self._used_at = 0.0
        self._opened_at: Moment | None = None
        self._heard_at: Moment | None = None
        self._leased_at: Moment | None = None
        """As `_heard_at`, but only while a stream is open."""

    def view(self) -> View | None:
        """Return what may answer one lookup, or None if the registry must be asked."""
        now = time.monotonic()
        self._used_at = now
        if age_of(self._leased_at) < LEASE_SECONDS:
            # A process sees its own changes at once, without waiting to be told.
            has_just_changed = now < self._catalog.lookups.changed_at + LEASE_SECONDS
            return None if has_just_changed else self._view
        self._lookups += 1
        if self._listener.is_running:
            if min(age_of(self._heard_at), age_of(self._opened_at)) > 2 * LEASE_SECONDS:
                self._stream.cancel()  # Its replica hangs, and another may not.
        elif self._lookups >= _LOOKUPS_BEFORE_WATCHING:
            self._listener.start()
        return None

    def close(self) -> None:
        self._listener.close()
        self._stream.cancel()
        self._listener.close(wait=1)

    def _is_idle(self) -> bool:
        return time.monotonic() >= self._used_at + _IDLE_SECONDS

    def _listen_once(self) -> float | None:
        """Follow one stream to its end. Returns the seconds until the next, or None to stop."""
        if self._is_idle():
            self._view = View(None)
            self._position = None
            return None
        try:
            self._follow_stream()
        except ValueError:  # gRPC raises it once its channel is closed.
            return None
        except (Unreachable, Cancelled):
            may_try_soon = True
        except Unauthenticated:
            may_try_soon = not self._failures  # There may be a new token.
        except KvgraftError:
            may_try_soon = False
        else:
            may_try_soon = self._position is not None
        finally:
            self._leased_at = None
            self._on_news(0, False, None)
        pause = backoff.pause(self._failures) if may_try_soon else _REFUSED_SECONDS
        self._failures += 1
        return pause

    def _follow_stream(self) -> None:
        if self._position is None or age_of(self._heard_at) > _RESUME_SECONDS:
            self._position = self._list_keys()
        position = self._position
        self._stream = Cancellation()
        self._opened_at = Moment.now()
        if self._listener.is_closed:
            return
        lookups = self._catalog.lookups
        for event in lookups.watch(self._namespace, position.log_size, position.artifacts, self._stream):
            if event.needs_listing or self._is_idle():
                self._position = None
                return
            self._hear(event, position)

    def _list_keys(self) -> _Position:
        """Start a view with all the namespace's keys, unless it has too many."""
        self._view = View(None)
        starts = bytearray()
        artifact_counts = []
        for page in self._catalog.lookups.keys(self._namespace):
            starts += page.key_starts
            artifact_counts.append(page.artifacts)
            is_too_long = len(starts) > _MOST_KEYS * KEY_START_BYTES or len(artifact_counts) > limits.BATCH
            if page.has_too_many or is_too_long:
                return _Position()
        self._view = View(StoredKeys().plus(bytes(starts)))
        self._heard_at = Moment.now()
        # An artifact that came between two pages may be missing, so the stream starts before it.
        return _Position(artifacts=min(artifact_counts))

    def _hear(self, event: WatchEvent, position: _Position) -> None:
        keys = self._view.keys
        if keys is not None:
            keys = keys.plus(event.key_starts)
            position.artifacts = event.artifacts
            if len(keys) > _MOST_KEYS:
                keys = None
                position.artifacts = None
        if event.has_changed or keys is not self._view.keys:
            self._view = View(keys)
        position.log_size = event.log_size
        self._failures = 0
        self._heard_at = Moment.now()
        # The log's follower hears of a notice before any lookup can rely on the new lease.
        self._on_news(event.log_size, event.has_notices, self._heard_at)
        self._leased_at = self._heard_at
