"""The thread that stores a process's turns, whichever engine computed them."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from concurrent import futures
from typing import Self

from kvgraft.base import background, limits
from kvgraft.catalog.conversations import StoringTerms
from kvgraft.connection.connection import Connection
from kvgraft.errors import Conflict, InvalidInput, KvgraftError, Unreachable
from kvgraft_worker.base.prompt import Tokenizer
from kvgraft_worker.core.conversations.backlog import Backlog
from kvgraft_worker.core.conversations.finder import ConversationFinder
from kvgraft_worker.core.conversations.sending import Sent, TurnBatch
from kvgraft_worker.core.kept_steps import KeptSteps

_BATCH_TURNS = 128
_BATCH_BYTES = 64 * limits.MIB
_TERMS_SECONDS = 2
"""How often the namespace's terms are asked for, and so how soon an idle worker hears of an erasure."""
_FIRST_FAILED_PAUSE_SECONDS = 0.16
_LONGEST_FAILED_PAUSE_SECONDS = 8
_QUIET_SECONDS = 600
_CLOSING_SECONDS = 10


class TurnSender(ABC):
    """Stores the prompts of its `_backlog` that have been confirmed. A subclass adds and confirms them."""

    _log = logging.getLogger("kvgraft")

    def __init__(
        self, connection: Connection, namespace: str, kept: KeptSteps, tokenizer: Tokenizer | None
    ) -> None:
        self._connection = connection
        self._kept = kept
        self._tokenizer = tokenizer
        self._finder = ConversationFinder(connection, namespace)
        self._backlog = Backlog(kept)
        self._sending = threading.Lock()
        self._loop = background.Periodic("conversations", self._do_round)
        self._stored = 0
        self._given_up = 0
        self._failures = 0
        self._paused_until = 0.0
        self._terms_due_at = 0.0
        self._quiet_until: dict[object, float] = {}
        self._require_usable()

    def _start(self) -> None:
        self._loop.start()
        self._connection.before_close.callback(self.close)

    @abstractmethod
    def _follow_purges(self) -> None:
        """Empty the memory if something has been erased. The sender's thread calls it in each round."""

    @abstractmethod
    def _confirm_if_due(self) -> float:
        """Confirm what can be now, and return the seconds until that is worth trying again."""

    @abstractmethod
    def _confirm_now(self) -> None:
        """Confirm what can be, even if that takes a wait."""

    @property
    def namespace(self) -> str:
        """Where the conversations are stored."""
        return self._finder.namespace

    @property
    def stored(self) -> int:
        """How many turns it has stored."""
        return self._stored

    @property
    def dropped(self) -> int:
        """How many prompts it has given up storing."""
        return self._given_up + self._backlog.dropped

    @property
    def waiting(self) -> int:
        """How many prompts wait to be stored."""
        return len(self._backlog)

    @property
    def is_closed(self) -> bool:
        """Whether it has stopped for good."""
        return self._loop.is_closed

    def flush(self) -> None:
        """Store all that waits now, and raise if the registry does not take it."""
        self._confirm_now()
        with self._sending:
            self._send_confirmed(self._current_terms())

    def close(self) -> None:
        """Spend up to 10 s on storing what waits, and then stop storing and looking up conversations."""
        if not self.is_closed:
            self._loop.close()
            if self._backlog or self._sending.locked():
                futures.wait([background.start(self.flush, "conversations")], _CLOSING_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _require_usable(self) -> None:
        """Raise for what no waiting would mend, as it may a registry that is down."""
        if not self._kept.memory.limit:
            raise InvalidInput(
                "conversations are stored from memory, so KVGRAFT_MEMORY_CACHE_SIZE cannot be 0"
            )
        try:
            self._current_terms()
        except Unreachable as error:
            self._warn(Unreachable, str(error))

    def _current_terms(self) -> StoringTerms:
        terms = self._finder.terms
        if terms is None or time.monotonic() >= self._terms_due_at:
            terms = self._finder.refresh_terms()
            self._terms_due_at = time.monotonic() + _TERMS_SECONDS
            if not terms.settings.enabled:
                self._warn(
                    "off",
                    f"they are off until an admin runs `kvgraft namespace conversations {self.namespace}`",
                )
        self._backlog.drop_stale(terms)
        return terms

    def _do_round(self) -> float:
        if (pause := self._paused_until - time.monotonic()) > 0:
            return pause
        try:
            try:
                terms = self._current_terms()
            finally:
                self._follow_purges()
                self._backlog.drop_stale(self._finder.terms)
            lull = self._confirm_if_due()
            with self._sending:
                self._send_confirmed(terms)
        except Exception as error:  # Whatever it is, the worker goes on.
            self._warn(type(error), str(error) if isinstance(error, KvgraftError) else repr(error))
            pause = min(_FIRST_FAILED_PAUSE_SECONDS * 2**self._failures, _LONGEST_FAILED_PAUSE_SECONDS)
            self._failures = min(self._failures + 1, 10)
            self._paused_until = time.monotonic() + pause
            self._terms_due_at = 0  # Asking for them is the cheapest way to see that the registry is back.
            return pause
        return lull if self._backlog else _TERMS_SECONDS

    def _send_confirmed(self, terms: StoringTerms) -> None:
        """Store the prompts that a probe has vouched for, in batches."""
        while computed := self._backlog.take():
            if computed.terms.era != terms.era:
                terms = self._current_terms()
            taken = 0
            batch = TurnBatch(self._connection, self._finder, terms, self._kept.memory, self._tokenizer)
            try:
                while computed:
                    taken += 1
                    if computed.terms.era == terms.era:
                        batch.add(computed)
                    # After a failure one prompt is tried, so that an outage wastes little work.
                    is_full = self._failures or taken == _BATCH_TURNS or batch.size >= _BATCH_BYTES
                    computed = None if is_full else self._backlog.take()
                sent = batch.commit()
            except BaseException as error:
                self._given_up += taken
                if not isinstance(error, Conflict):
                    raise
                self._terms_due_at = 0  # They have changed, or else the namespace's key has.
                terms = self._current_terms()
            else:
                self._count(sent)

    def _count(self, sent: Sent) -> None:
        self._stored += sent.stored
        self._given_up += sent.refused + sent.erased + sent.out_of_memory
        if sent.stored:
            self._failures = 0
        if sent.erased:
            self._warn("erased", "it has a prompt that was erased")
        if sent.out_of_memory:
            self._warn(
                "memory", "its state did not stay in memory for long enough: raise KVGRAFT_MEMORY_CACHE_SIZE"
            )

    def _warn(self, kind: object, why: str) -> None:
        """Log a reason, unless one of its kind was logged lately."""
        now = time.monotonic()
        if now >= self._quiet_until.get(kind, now) and not self.is_closed:
            self._quiet_until[kind] = now + _QUIET_SECONDS
            self._log.warning("kvgraft is not storing a conversation: %s", why)
