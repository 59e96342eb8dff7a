"""The first step of a call from the network: who is calling, and are they calling too often?"""

from collections.abc import Callable

from kvgraft.errors import Denied
from kvgraft_registry.base.access import ANYONE, Caller, RateLimiter
from kvgraft_registry.base.admission import FairQueue
from kvgraft_registry.base.settings import RegistrySettings
from kvgraft_registry.handlers.callers.authenticator import Authenticator


class Gate:
    """Identifies callers, and limits the rate of each token, or of each address that has no good token.

    Checking a token may need the database, so those checks wait in a queue of their own.
    """

    def __init__(self, authenticator: Authenticator, queue: FairQueue, settings: RegistrySettings) -> None:
        self._authenticator = authenticator
        self._queue = queue
        self._needs_token = settings.authenticate
        self._limiter = RateLimiter(settings.calls_per_second)

    def let_in(self, token: str, host: Callable[[], str], *, may_use_recent: bool) -> Caller:
        """Identify a caller, and count the call against its rate."""
        try:
            caller = self.identify(token, host, may_use_recent=may_use_recent)
        except Denied:
            self.count_stranger(host())
            raise
        self._limiter.admit(caller.token or host())
        return caller

    def count_stranger(self, host: str) -> None:
        """Count a call that has no good token against the rate of its address."""
        self._limiter.admit(host)

    def identify(self, token: str, host: Callable[[], str], *, may_use_recent: bool) -> Caller:
        """Return whose a token is. With `may_use_recent`, a check of a moment ago is good enough."""
        if not self._needs_token:
            return ANYONE
        known, is_current = self._authenticator.recent(token)
        if known and is_current and may_use_recent:
            return known
        self._authenticator.screen(token, host)
        with self._queue.slot(known.token if known else host()):
            # Another call may have checked it while this one waited.
            known, is_current = self._authenticator.recent(token)
            if known and is_current and may_use_recent:
                return known
            return self._authenticator.check(token, host)
