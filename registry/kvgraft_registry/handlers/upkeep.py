"""Work that a server does unasked, a little at a time in each namespace that needs it."""

import logging
from collections.abc import Callable, Iterable

from kvgraft.base import background
from kvgraft.errors import KvgraftError
from kvgraft_registry.catalog.database import Transaction
from kvgraft_registry.handlers.call import Call

_log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_BUSY_PAUSE_SECONDS = 0.01
_FAILED_PAUSE_SECONDS = 15


class Upkeep:
    """A thread that takes a `step` in each of some namespaces, again and again.

    A step returns whether there is more to do. `work` names it in the log, as in "convert the chunks".
    """

    def __init__(
        self,
        call: Call,
        work: str,
        namespaces: Callable[[Transaction], Iterable[str]],
        step: Callable[[Call, str], bool],
    ) -> None:
        self._call = call
        self._work = work
        self._namespaces = namespaces
        self._step = step
        self._loop = background.Periodic(work.split()[0], self._step_in_each)

    def start(self) -> None:
        self._loop.start(_POLL_SECONDS)

    def close(self) -> None:
        self._loop.close()

    def _step_in_each(self) -> float:
        """Take one step in each namespace, and return the pause before the next."""
        try:
            with self._call.database.quick() as db:
                namespaces = list(self._namespaces(db))
        except KvgraftError:  # The health check reports an outage.
            return _POLL_SECONDS
        has_more = False
        has_failed = False
        for namespace in namespaces:
            try:
                if self._step(self._call, namespace):
                    has_more = True
            except Exception as error:
                _log.warning("cannot %s of %s: %s", self._work, namespace, error)
                has_failed = True
        if has_more:
            return _BUSY_PAUSE_SECONDS
        return _FAILED_PAUSE_SECONDS if has_failed else _POLL_SECONDS
