"""Fetching and verifying chunks on threads. Chunks that arrive together are hashed together, in lanes."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeAlias

from kvgraft.base import moves
from kvgraft.base.background import Cancelled, Pool
from kvgraft.base.moves import Move
from kvgraft.formats import codec
from kvgraft.formats.manifest import Chunk

Attempts: TypeAlias = Generator[Move, None, Any]
"""A source's tries at one chunk. It yields a move, and is resumed if the digest was right.

If not, an `IntegrityError` is thrown into it, and it yields another move or raises.
"""


def run_alone(chunk: Chunk, attempts: Attempts) -> Move:
    """On this thread. Returns the move that gave the right digest."""
    move = next(attempts)
    while True:
        try:
            codec.verify(move, chunk)
        except Exception as error:
            move = attempts.throw(error)
        else:
            next(attempts, None)
            return move


class Fetch:
    """One chunk on its way. `verified` ends with None, or with the error."""

    def __init__(self, chunk: Chunk, attempts: Attempts, then: Callable[[], None] | None = None) -> None:
        """`then` runs on the fetching thread, once the target is verified and before anybody is told."""
        self.chunk = chunk
        self.verified: Future[None] = Future()
        self._attempts = attempts
        self._then = then
        self._using_target = threading.Lock()
        self._cancelled = False

    def cancel(self) -> None:
        """After this, its target is never written again. It does not wait for a download."""
        self._cancelled = True
        with self._using_target:
            pass

    def _end(self, error: BaseException | None) -> None:
        with suppress(Exception):
            self._attempts.close()
        self._then = None
        if error:
            self.verified.set_exception(error)
        else:
            self.verified.set_result(None)


class Fetcher:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = Pool(threads)
        self._lock = threading.Lock()
        self._opened: list[tuple[Fetch, Move]] = []
        self._unstarted = self._opening = self._hashing = 0

    def close(self, *, wait: float = 0, drop_unstarted: bool = False) -> None:
        self._pool.close(wait=wait, drop_unstarted=drop_unstarted)

    def run(self, work: Callable[[], object]) -> Future[Any] | None:
        """Other work, on the same threads."""
        return self._pool.submit(work)

    def start(self, fetches: Sequence[Fetch], failure: Exception | None = None) -> None:
        """`failure` is what went wrong with their last attempt."""
        with self._lock:
            self._unstarted += len(fetches)
        for fetch in fetches:
            if not self._pool.submit(
                partial(self._work, fetch, failure)
            ):  # It is closing, and takes no retry.
                self._work(fetch, failure)

    def _work(self, fetch: Fetch, failure: Exception | None) -> None:
        with self._lock:
            self._unstarted, self._opening = self._unstarted - 1, self._opening + 1
        opened = []
        try:
            opened = self._open(fetch, failure)
        except BaseException as error:
            fetch._end(error)
        with self._lock:
            self._opening -= 1
            self._opened += opened
        del fetch, opened
        while self._hash_a_batch():
            pass

    def _open(self, fetch: Fetch, failure: Exception | None) -> list[tuple[Fetch, Move]]:
        """Returns it with its move, if that is to wait for others."""
        if fetch._cancelled:
            raise Cancelled
        move = fetch._attempts.throw(failure) if failure else next(fetch._attempts)
        if move.content.stored is None:
            return [(fetch, move)]
        # A download must not sit in memory while it waits. So it is hashed now, or is put in place first.
        with self._lock:
            fills_the_lanes = len(self._opened) == moves.mover.lanes - 1
            others, self._opened = (self._opened, []) if fills_the_lanes else ([], self._opened)
        if fills_the_lanes or move.target is None:
            self._hash([*others, (fetch, move)])
            return []
        try:
            with fetch._using_target:
                if not fetch._cancelled:
                    moves.mover.place(move)
        except OSError as error:
            self.start([fetch], error)
            return []
        return [(fetch, move)]

    def _hash_a_batch(self) -> bool:
        lanes = moves.mover.lanes
        with self._lock:
            more_will_come = self._unstarted or (self._opening and self._hashing)
            if len(self._opened) < (lanes if more_will_come else 1):
                return False
            batch, self._opened = self._opened[:lanes], self._opened[lanes:]
        self._hash(batch)
        return True

    def _hash(self, batch: Sequence[tuple[Fetch, Move]]) -> None:
        failures: dict[Fetch, Exception] = {}
        with self._lock:
            self._hashing += 1
        with ExitStack() as locks:
            for fetch, _ in batch:
                locks.enter_context(fetch._using_target)
            wanted = [(fetch, move) for fetch, move in batch if not fetch._cancelled]
            try:
                digests = moves.mover.hash([move for _, move in wanted])
                for (fetch, _), digest in zip(wanted, digests, strict=True):
                    if digest != fetch.chunk.digest.raw:
                        failures[fetch] = codec.wrong_digest(fetch.chunk)
                    elif fetch._then:
                        fetch._then()
            except Exception as error:
                failures = {fetch: error for fetch, _ in wanted}
        for fetch, _ in batch:
            if fetch not in failures:
                self._finish(fetch)
        with self._lock:
            self._hashing -= 1
        for fetch, failure in failures.items():
            self.start([fetch], failure)

    def _finish(self, fetch: Fetch) -> None:
        try:
            if fetch._cancelled:
                raise Cancelled
            next(fetch._attempts, None)
        except BaseException as error:
            fetch._end(error)
        else:
            fetch._end(None)
