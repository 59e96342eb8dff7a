"""A caller on the network, as a transport describes it to the dispatcher."""

from collections.abc import Callable
from dataclasses import dataclass

from kvgraft.errors import KvgraftError
from kvgraft_registry.handlers.watching import WatchStream


class CallerLeft(KvgraftError):
    """Nobody is waiting for the answer any more."""

    status = "CANCELLED"

    def __init__(self) -> None:
        super().__init__("the caller gave up waiting")


@dataclass(frozen=True, slots=True)
class RemoteCaller:
    """What the network says about a call, before any of it is checked."""

    host: Callable[[], str]
    """Returns the caller's address. Few calls need it, and asking gRPC takes time."""
    token: str
    request_id: str
    is_waiting: Callable[[], bool]
    at_end: Callable[[Callable[[], None]], bool]
    """Arranges for a function to be called when the call is over. Returns False if it already is."""
    stream: WatchStream | None = None
    """Where a watch is answered."""
