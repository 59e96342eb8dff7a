"""Receiving requests' bodies, within a bound on memory and a deadline."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.requests import Request

from kvgraft_worker.serving.errors import ApiError

_LEAST_MEMORY = 64_000_000
_MEMORY_IN_BODIES = 32
_SMALL_REQUEST = 1_000_000
"""A quarter of the memory is only for requests up to this size, so that large ones cannot shut them out."""
_BYTES_OF_A_CHARACTER = 4
"""One emoji makes Python store a whole text so."""
_BYTES_OF_A_VALUE = 128
"""The most that one of `_BEFORE_A_VALUE` adds to parsed JSON."""
_BEFORE_A_VALUE = b"{[,:"
_SECONDS_WHEN_STOPPING = 2


@dataclass(slots=True)
class MemoryClaim:
    """The bytes of memory that are counted for one request."""

    size: int = 0


class Bodies:
    """Counts the memory of each request from its first byte until its reply ends. It runs on the event loop.

    A body counts as what it can grow to once it is parsed.
    """

    def __init__(self, most_bytes: int, seconds: float) -> None:
        self._most_bytes = most_bytes
        self._seconds = seconds
        memory = max(_MEMORY_IN_BODIES * most_bytes, _LEAST_MEMORY)
        self._memory_for_small = memory
        self._memory_for_large = memory * 3 // 4
        self.claimed = 0
        self._deadlines: set[asyncio.Timeout] = set()

    @contextmanager
    def claim(self) -> Iterator[MemoryClaim]:
        claim = MemoryClaim()
        try:
            yield claim
        finally:
            self.claimed -= claim.size

    async def receive(self, request: Request, claim: MemoryClaim) -> bytes:
        """The whole body, which there is then room to parse."""
        self._require_small(int(request.headers.get("content-length", 0)))
        body = bytearray()
        deadline = asyncio.timeout(self._seconds)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                async for piece in request.stream():
                    self._require_small(len(body) + len(piece))
                    self._add(claim, piece)
                    body += piece
            return bytes(body)
        except TimeoutError:
            message = "the body did not arrive in time: send the request again"
            raise ApiError(408, message, None, "body_timeout") from None
        finally:
            self._deadlines.discard(deadline)
            body.clear()  # An error's traceback would hold it.

    def hurry(self) -> None:
        """Give the bodies that are still arriving only a moment more, because the server is stopping."""
        self._seconds = min(self._seconds, _SECONDS_WHEN_STOPPING)
        soon = asyncio.get_running_loop().time() + self._seconds
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(min(soon, deadline.when() or soon))

    def _require_small(self, size: int) -> None:
        if size > self._most_bytes:
            message = f"the body is over the limit of {self._most_bytes:,} bytes"
            raise ApiError(413, message, None, "body_too_large")

    def _add(self, claim: MemoryClaim, piece: bytes) -> None:
        values = sum(map(piece.count, _BEFORE_A_VALUE))
        more = _BYTES_OF_A_CHARACTER * len(piece) + _BYTES_OF_A_VALUE * values
        size = claim.size + more
        if size > self._memory_for_large:
            message = "the body has too many JSON values: send fewer, or raise the server's --max-body"
            raise ApiError(413, message, None, "body_too_large")
        memory = self._memory_for_small if size <= _SMALL_REQUEST else self._memory_for_large
        if self.claimed + more > memory:
            raise ApiError(429, "the server's memory for requests is full: try again", None, "memory_full")
        claim.size = size
        self.claimed += more
