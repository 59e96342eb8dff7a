"""Deadlines for what the endpoints never see: a request's head, and the last bytes of a reply."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


class TimedConnection(H11Protocol):
    """Drops a client that stalls. uvicorn would keep its socket and its reply, and wait for it at a stop.

    It is h11's protocol even where httptools is installed, since only h11 bounds the size of a head.
    """

    seconds: float
    _head_timer: asyncio.TimerHandle | None = None
    _reply_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # So that any unsent byte pauses writing.
        self._time_the_head()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_the_head()

    def _time_the_head(self) -> None:
        """Start or stop the timer for a client that stalls.

        The timer runs while bytes arrive that no endpoint reads: a head, or the rest of a refused body.
        """
        if self.cycle is not None and not self.cycle.response_complete:
            _cancel(self._head_timer)
            self._head_timer = None
        elif self._head_timer is None:
            self._head_timer = self.loop.call_later(self.seconds, self._close_unless_answering)

    def _close_unless_answering(self) -> None:
        self._head_timer = None
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._time_the_reply()

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._reply_timer)

    def _time_the_reply(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._reply_timer = self.loop.call_later(self.seconds, self._drop_unless_read, unsent)

    def _drop_unless_read(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._time_the_reply()
        else:
            self.transport.abort()  # `close` would wait until all is sent.

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._head_timer)
        _cancel(self._reply_timer)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()


def with_deadline(allowed: float) -> type[TimedConnection]:
    """The protocol for clients that may stall for so many seconds. uvicorn takes a class."""

    class Connection(TimedConnection):
        """A `TimedConnection` with this server's deadline."""

        seconds = allowed

    return Connection
