"""Asking for learned prefixes again on a new day, if their chat template states the date."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from kvgraft.catalog.artifacts import ArtifactSummary
from kvgraft.connection.connection import Connection
from kvgraft.errors import (
    FingerprintMismatch,
    IntegrityError,
    InvalidInput,
    KvgraftWarning,
    NotFound,
    QuotaExceeded,
)
from kvgraft.formats.attestation import ChatFacts
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.chat import contexts, dates
from kvgraft_worker.chat.clock import ChatTime

_Tokens: TypeAlias = tuple[tuple[int, ...], ...]

_DAY = 86_400
_IN_USE_SECONDS = 7 * _DAY
_NEW_SECONDS = 2 * _DAY


@dataclass(frozen=True, slots=True)
class _Copy:
    """One day's artifact of a prefix."""

    row: ArtifactSummary
    is_stale: bool


def _is_wanted_again(copies: Sequence[_Copy]) -> bool:
    """Tell whether a prefix has no copy for today, and is either in use or newly learned.

    A renewal is no use in itself. Otherwise a prefix that nobody sends would be renewed for ever.
    """
    if not all(copy.is_stale for copy in copies):
        return False
    rows = [copy.row for copy in copies]
    was_grafted = any(
        row.used_at.timestamp() > max(row.created_at.timestamp() + 1, time.time() - _IN_USE_SECONDS)
        for row in rows
    )
    is_newly_learned = len(rows) == 1 and rows[0].created_at.timestamp() > time.time() - _NEW_SECONDS
    return was_grafted or is_newly_learned


class Renewal:
    """A worker's daily look at the untagged artifacts.

    `_done_for` is the date of its last look. `_posted` has the day on which it last asked for each prefix,
    by the hash of its tokens. It asks for each only once a day, so deposits and looks cannot feed each other.
    """

    def __init__(
        self, connection: Connection, tokenizer: Tokenizer | None, now: Callable[[], ChatTime]
    ) -> None:
        self._connection = connection
        self._tokenizer = tokenizer
        self._now = now
        self._done_for = ""
        self._posted: dict[int, str] = {}

    def with_its_date(self, wanted: Prompt) -> Prompt:
        """Add to a wanted prefix, which is only tokens, the date that it states."""
        if self._tokenizer is None or not dates.is_asked_for(self._tokenizer):
            return wanted
        now = self._now()
        facts = ChatFacts(dates.stated(wanted, self._tokenizer, dates.days_around(now.time)))
        dated = wanted.with_facts(facts)
        if dates.is_stale(dated, self._tokenizer, now):
            self._done_for = ""
        return dated

    def post_stale(self, fingerprint: Fingerprint) -> None:
        """Put today's form of each prefix that is in use in the queue, from which any worker takes it."""
        if not dates.is_asked_for(self._tokenizer):
            return
        now = self._now()
        today = now.time.date().isoformat()
        if self._done_for == today:
            return
        learning = self._connection.catalog.learning
        if not learning.get(self._connection.namespace).enabled:
            return
        copies: dict[_Tokens, list[_Copy]] = defaultdict(list)
        for tokens, copy in self._dated(fingerprint, now):
            copies[tokens].append(copy)
        self._posted = {prefix: day for prefix, day in self._posted.items() if day == today}
        for tokens in copies:
            if hash(tokens) in self._posted or not _is_wanted_again(copies[tokens]):
                continue
            try:
                learning.post(self._connection.namespace, fingerprint, tokens)
            except (InvalidInput, QuotaExceeded) as error:
                warnings.warn(f"a prefix cannot be renewed: {error}", KvgraftWarning, stacklevel=3)
            self._posted[hash(tokens)] = today
        self._done_for = today

    def _dated(self, fingerprint: Fingerprint, now: ChatTime) -> Iterator[tuple[_Tokens, _Copy]]:
        """Each trusted, untagged artifact that states a date, with the tokens that it would have `now`."""
        connection = self._connection
        for row in connection.catalog.artifacts.listing(connection.namespace, fingerprint=fingerprint.digest):
            if row.tags or row.used_at.timestamp() < time.time() - _IN_USE_SECONDS:
                continue
            # One that is untrusted, gone or of another template is left to go unused.
            with suppress(IntegrityError, NotFound, InvalidInput, FingerprintMismatch):
                [resolved] = connection.resolver.resolve(row.digest)
                stored = contexts.prompt_of(connection.verifier.checked(resolved), self._tokenizer)
                if not stored.date:
                    continue
                # Its renewal would be stale before a request could use it.
                if not now.is_pinned and dates.states_the_time(stored, self._tokenizer, now):
                    continue
                renewed = dates.renewed(stored, self._tokenizer, now)
                yield tuple(map(tuple, renewed)), _Copy(row, is_stale=renewed.token_ids != stored.token_ids)
