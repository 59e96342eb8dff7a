"""The log as a new client finds it: the client's own checks, run on one page's transaction."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from kvgraft.base.digest import Digest
from kvgraft.catalog import log
from kvgraft.config.log_state import Cursor
from kvgraft.connection.log_reader import LogReader, Offered
from kvgraft.errors import IntegrityError
from kvgraft.formats import log_format, merkle
from kvgraft.formats.log_format import Proven
from kvgraft.trust.notices import Notices
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import browsing, transparency_log
from kvgraft_registry.catalog.database import Transaction
from kvgraft_registry.handlers import transparency_log as handlers

_unchained: dict[tuple[bytes, str], Notices] = {}
"""By root and namespace, the notices of logs in which no leaf states a chain of notices.

Such a log must be read whole. So it is read once, as a client reads it once.
"""


class _StoredLog:
    """A `LogSource` that answers from one transaction, as the registry answers a namespace's reader."""

    def __init__(self, db: Transaction) -> None:
        self._db = db
        self.address = transparency_log.origin(db)

    def checkpoint(self, namespace: str, known_size: int, *, fail_fast: bool) -> log.RawCheckpoint:
        request = pb.GetCheckpointRequest(namespace=namespace, known_size=known_size)
        return log.checkpoint_from(handlers.checkpoint_in(self._db, request))

    def entries(
        self, namespace: str, start: int, end: int, *, notices_only: bool, fail_fast: bool
    ) -> list[log.RawEntry]:
        request = pb.ReadLogRequest(namespace=namespace, start=start, end=end, notices_only=notices_only)
        return log.entries_from(handlers.entries_in(self._db, request, [namespace, log_format.PUBLIC]))

    def notices(self, namespace: str, start: int, size: int, *, fail_fast: bool) -> log.NoticePage:
        request = pb.ReadNoticesRequest(namespace=namespace, start=start, size=size)
        return log.notices_from(handlers.notices_in(self._db, request))


class CheckedLog:
    """One namespace's view of the log, proven against the checkpoint that the registry signs now."""

    def __init__(self, db: Transaction, namespace: str) -> None:
        self._db = db
        self._namespace = namespace
        self._reader = LogReader(_StoredLog(db))

    @cached_property
    def _offered(self) -> Offered:
        return self._reader.offered(self._namespace)

    def notices(self) -> Notices:
        """Return what a new client learns here. Raises `IntegrityError` where that client would."""
        head = self._offered.head
        has_chain = transparency_log.last_with_chain(self._db, head.size) is not None
        if not has_chain and (head.root, self._namespace) in _unchained:
            return _unchained[head.root, self._namespace]
        entries, _ = self._reader.notices(self._namespace, head, Cursor(), fail_fast=False)
        found = Notices.in_log(self._offered.log_key, [entry for entry in entries if entry.body])
        if not has_chain:
            _unchained[head.root, self._namespace] = found
        return found

    def _proofs(self, rows: Sequence[Any], size: int) -> dict[int, tuple[bytes, ...]]:
        """Return the inclusion proof of each row, by its entry's number. One query serves them all."""
        spans = {row.number: merkle.inclusion_spans(row.number, size) for row in rows}
        distinct = list({span for each in spans.values() for span in each})
        hashes = dict(zip(distinct, transparency_log.hashes(self._db, distinct), strict=True))
        return {number: tuple(hashes[span] for span in each) for number, each in spans.items()}

    def faults(self, logged_at: Collection[tuple[Digest, int]]) -> dict[Digest, str]:
        """Return the attestations that `verify` cannot prove at their entries, each with the reason."""
        try:
            head = self._offered.head
        except IntegrityError as error:
            return {digest: str(error) for digest, _ in logged_at}
        numbers = [number for _, number in logged_at if number < head.size]
        rows = {row.number: row for row in browsing.numbered_entries(self._db, numbers)}
        proofs = {}
        with suppress(IntegrityError):  # Each is then tried alone, to find those that the damage concerns.
            proofs = self._proofs(list(rows.values()), head.size)
        found = {}
        for digest, number in logged_at:
            try:
                entry = None
                if row := rows.get(number):
                    proof = proofs.get(number) or self._proofs([row], head.size)[number]
                    entry = Proven.decode(number, row.leaf, row.body, proof).open(head)
                if not (entry and entry.body and entry.body.attestation == digest):
                    found[digest] = f"log entry {number} does not record the attestation {digest.short}"
            except IntegrityError as error:
                found[digest] = str(error)
        return found
