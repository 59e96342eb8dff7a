"""Who is calling, and what they may do."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from kvgraft.errors import Denied, InvalidInput, RateLimited

EVERY = "*"


class Right(IntEnum):
    """Each includes those before it."""

    READ = 1
    LEARN = 2
    """May ask for a prefix to be computed."""
    WRITE = 3
    ADMIN = 4

    @classmethod
    def parse(cls, text: str) -> "Right":
        if text not in ("read", "learn", "write", "admin"):
            raise InvalidInput(f"a right is read, learn, write or admin, not {text!r:.40}")
        return cls[text.upper()]

    @property
    def word(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, slots=True)
class Caller:
    owner: str
    grants: Mapping[str, Right]
    token: str = ""
    """The token's id or, for a JWT, its issuer's name and its subject."""
    expires_at: float = 0

    @property
    def label(self) -> str:
        """For the log."""
        return f"{self.owner} ({self.token})" if self.token not in ("", self.owner) else self.owner

    def can(self, right: Right, namespace: str) -> bool:
        return max(self.grants.get(namespace, 0), self.grants.get(EVERY, 0)) >= right

    def require(self, right: Right, namespace: str) -> None:
        if not self.can(right, namespace):
            where = "every namespace" if namespace == EVERY else f"the namespace {namespace}"
            raise Denied(
                f"the token of {self.owner} lacks the {right.word} right in {where}: see `kvgraft whoami`"
            )


OWNER = Caller("local", {EVERY: Right.ADMIN})
"""Whoever can open the catalog itself needs no token."""

ANYONE = Caller("anonymous", {EVERY: Right.ADMIN})
"""Every caller of a registry that runs without authentication."""


class RateLimiter:
    """Allows each caller a steady rate, and a burst of one second's worth."""

    _MOST_CALLERS = 100_000

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._lock = threading.Lock()
        self._paid_until: dict[str, float] = {}

    def is_spent(self, caller: str) -> bool:
        """Whether it has used most of its burst."""
        return self._paid_until.get(caller, 0) >= time.monotonic() + 0.9

    def admit(self, caller: str) -> None:
        with self._lock:
            now = time.monotonic()
            paid_until = max(self._paid_until.get(caller, now), now)
            if paid_until >= now + 1:
                raise RateLimited(f"calls are over the registry's limit of {self._rate:,g} a second")
            if len(self._paid_until) > self._MOST_CALLERS:
                self._paid_until = {name: until for name, until in self._paid_until.items() if until > now}
            self._paid_until[caller] = paid_until + 1 / self._rate
