"""Revocations, retirements and disputes that this machine has heard of.

The rules:

1. Notices are only ever added. Nothing here removes one.
2. Only a key's first retirement counts. A later one would give back trust in what it signed in between.
3. A dispute in the log counts only with a valid signature. The policy then says whose disputes matter.
"""

import base64
import binascii
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Literal, Self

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
    """Return the signed dispute that a log entry carries."""
    with suppress(InvalidInput, binascii.Error):
        found = attestation.verify(base64.b64decode(entry.body.envelope if entry.body else ""))
        if isinstance(found.claim, Dispute):
            return Attestation(found.envelope, found.signer, found.subject, found.claim)
    # Garbling: a dispute is logged in a form that readers would skip.
    raise IntegrityError(f"log entry {entry.index} is a dispute that cannot be read")


class Disputed(Record, frozen=True, order=True):
    """What is kept of a dispute: who made it, and which bytes of which artifact it calls wrong."""

    signer: KeyId
    artifact: Digest
    step: int
    key: Digest
    """That step's key."""
    part: int
    chunks: tuple[Digest, ...]

    @classmethod
    def of(cls, found: Attestation[Dispute]) -> Self:
        claim = found.claim
        return cls(found.signer, found.subject, claim.step, claim.key, claim.part, claim.chunks)


class Retirement(Record, frozen=True, order=True):
    """The end of a key, at one place in one log."""

    key: KeyId
    log_key: KeyId
    index: int
    """Signatures that this log recorded before this entry stay good."""


class Notices(Record, frozen=True):
    """A set of notices, from any number of logs."""

    format: int = 1
    revoked: frozenset[KeyId] = frozenset()
    """Keys, and the ids of delegations."""
    retired: frozenset[Retirement] = frozenset()
    disputes: frozenset[Disputed] = frozenset()

    @classmethod
    def in_log(cls, log_key: KeyId, entries: Sequence[Entry]) -> Self:
        """Return the notices among some entries of the log that has this key."""
        revoked = set()
        retired = set()
        disputes = set()
        for entry in entries:
            key = entry.body.key if entry.body else None
            if entry.leaf.event == log_format.REVOKE and key:
                revoked.add(key)
            elif entry.leaf.event == log_format.RETIRE and key:
                retired.add(Retirement(key, log_key, entry.index))
            elif entry.leaf.event == log_format.DISPUTE:
                disputes.add(Disputed.of(dispute_in(entry)))
        return cls(revoked=frozenset(revoked), retired=frozenset(retired), disputes=frozenset(disputes))

    def merged(self, later: "Notices") -> Self:
        """Return these together with some that were heard later."""
        first_retirements = {retirement.key: retirement for retirement in self.retired}
        for retirement in sorted(later.retired, key=lambda retirement: retirement.index):
            first_retirements.setdefault(retirement.key, retirement)
        return msgspec.structs.replace(
            self,
            revoked=self.revoked | later.revoked,
            retired=frozenset(first_retirements.values()),
            disputes=self.disputes | later.disputes,
        )

    def covers(self, other: "Notices") -> bool:
        """Tell whether the other has no news."""
        return self.merged(other) == self

    def retirement_of(self, key: KeyId) -> Retirement | None:
        """Return a key's first retirement, if it has one."""
        retirements = [retirement for retirement in self.retired if retirement.key == key]
        return min(retirements, key=lambda retirement: retirement.index, default=None)

    def status(self, key: KeyId) -> Literal["active", "retired", "revoked"]:
        if key in self.revoked:
            return "revoked"
        return "retired" if self.retirement_of(key) else "active"
