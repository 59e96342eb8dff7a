"""Revocations, retirements and disputes that this machine has heard of. It never forgets one."""

import base64
import binascii
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Self

import msgspec

from kvgraft.base.canonical import Record
from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import attestation, log_format
from kvgraft.formats.attestation import Attestation, Dispute
from kvgraft.formats.keys import KeyId
from kvgraft.formats.log_format import Entry


@lru_cache(1024)
def dispute_in(entry: Entry) -> Attestation[Dispute]:
    with suppress(InvalidInput, binascii.Error):
        found = attestation.verify(base64.b64decode(entry.body.envelope if entry.body else ""))
        if isinstance(found.claim, Dispute):
            return Attestation(found.envelope, found.signer, found.subject, found.claim)
    raise IntegrityError(f"log entry {entry.index} is a dispute that cannot be read")


class Disputed(Record, frozen=True, order=True):
    signer: KeyId
    artifact: Digest
    step: int
    key: Digest
    part: int
    chunks: tuple[Digest, ...]

    @classmethod
    def of(cls, found: Attestation[Dispute]) -> Self:
        claim = found.claim
        return cls(found.signer, found.subject, claim.step, claim.key, claim.part, claim.chunks)


class Retirement(Record, frozen=True, order=True):
    key: KeyId
    log_key: KeyId
    index: int
    """Signatures that this log recorded before this entry stay good."""


class Notices(Record, frozen=True):
    format: int = 1
    revoked: frozenset[KeyId] = frozenset()
    retired: frozenset[Retirement] = frozenset()
    disputes: frozenset[Disputed] = frozenset()

    @classmethod
    def in_log(cls, log_key: KeyId, entries: Sequence[Entry]) -> Self:
        """Those that some of a log's entries give."""
        keys = [(entry, entry.body.key) for entry in entries if entry.body and entry.body.key]
        return cls(
            revoked=frozenset(key for entry, key in keys if entry.leaf.event == log_format.REVOKE),
            retired=frozenset(
                Retirement(key, log_key, entry.index)
                for entry, key in keys
                if entry.leaf.event == log_format.RETIRE
            ),
            disputes=frozenset(
                Disputed.of(dispute_in(entry)) for entry in entries if entry.leaf.event == log_format.DISPUTE
            ),
        )

    def merged(self, later: "Notices") -> Self:
        # Only a key's first retirement counts: a later one would give back trust in what came between.
        ends = [*sorted(later.retired, key=lambda end: -end.index), *self.retired]
        return msgspec.structs.replace(
            self,
            revoked=self.revoked | later.revoked,
            retired=frozenset({end.key: end for end in ends}.values()),
            disputes=self.disputes | later.disputes,
        )

    def covers(self, other: "Notices") -> bool:
        """Whether the other has no news."""
        return self.merged(other) == self

    def status(self, key: KeyId) -> str:
        if key in self.revoked:
            return "revoked"
        return "retired" if any(retirement.key == key for retirement in self.retired) else "active"
