"""What the log holds, and proofs that it does. Pure logic over bytes. See docs/format.md.

The tree's leaves are public, and say only what kind of thing happened and where. The rest is in a body
that only the namespace's readers get. So anyone can check the whole tree, and a registry cannot hide a
revocation or a dispute from those whom it concerns.
"""

import base64
import re
from dataclasses import dataclass
from typing import Self

import msgspec

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import checkpoint, merkle
from kvgraft.formats.checkpoint import Checkpoint
from kvgraft.formats.keys import KeyId

FORMAT = 1

PUBLIC = ""
"""The namespace of an event that concerns every reader."""

RETIRE, REVOKE, DISPUTE, NOTICE = "key-retire", "key-revoke", "dispute", "notice"
NOTICES = (RETIRE, REVOKE, DISPUTE, NOTICE)
"""The events that take something away. The chain fixes this list, so the last has kinds, in its `detail`."""
ERASE = "erase "
"""Starts a tombstone's `detail`. The erasure's id follows."""
LIFT = "lift"
"""Ends an artifact's tombstones. It takes nothing away, and so is no notice."""
DELEGATE = "delegate"
ENCRYPT, DESTROY = "encrypt", "destroy"

NO_NOTICES = Digest.of(b"kvgraft.notices.v1\0")


class Leaf(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    event: str
    scope: Digest
    body: Digest
    notices: Digest | None = None
    """The chain of every notice before this leaf. Earlier releases wrote none."""


def chained(chain: Digest, index: int, leaf: bytes) -> Digest:
    """The chain of notices, with one more."""
    return Digest.of(chain.raw + index.to_bytes(8, "big") + leaf)


class Body(msgspec.Struct, frozen=True, omit_defaults=True):
    salt: str
    """So that nobody can confirm a guess at a body from its leaf."""
    time: int
    namespace: str
    actor: str
    artifact: Digest | None = None
    key: KeyId | None = None
    attestation: Digest | None = None
    """The digest of an envelope."""
    tag: str = ""
    fingerprint: Digest | None = None
    detail: str = ""
    envelope: str = ""
    """A dispute's or a delegation's, whole and in base64."""


def scope(namespace: str) -> Digest:
    return Digest.of(b"kvgraft.scope.v1\0" + namespace.encode())


def is_hidden(tag: str) -> bool:
    return bool(re.fullmatch("(.*:)?_file---[0-9a-f]{32}", tag))


def hidden(tag: str) -> str:
    """What stands for `name:tag` when the tag is a file's name. It keeps the name before the colon."""
    digest = Digest.of(b"kvgraft.tag.v1\0" + tag.encode())
    return tag if is_hidden(tag) else f"{tag.partition(':')[0]}:_file---{digest.hex[:32]}"


def encode_envelope(envelope: bytes) -> str:
    return base64.b64encode(envelope).decode()


@dataclass(frozen=True, slots=True)
class Entry:
    index: int
    leaf: Leaf
    body: Body | None

    @property
    def is_notice(self) -> bool:
        """Whether it takes something away, as a revocation does."""
        return self.leaf.event in NOTICES

    @property
    def erasure(self) -> str | None:
        """If it is a tombstone, the id of its erasure."""
        is_tombstone = self.leaf.event == NOTICE and self.body and self.body.detail.startswith(ERASE)
        return self.body.detail.removeprefix(ERASE) if self.body and is_tombstone else None

    @classmethod
    def parse(cls, index: int, leaf: bytes, body: bytes) -> Self:
        what = f"log entry {index}"
        try:
            parsed = canonical.decode(leaf, Leaf, what)
            canonical.require_format(parsed.format, FORMAT, what)
            if body and Digest.of(body) != parsed.body:
                raise IntegrityError(
                    f"{what} was edited: its body does not have the digest that its leaf gives"
                )
            entry = cls(index, parsed, canonical.decode(body, Body, what) if body else None)
        except InvalidInput as error:
            raise IntegrityError(str(error)) from None
        if entry.body and scope(entry.body.namespace) != parsed.scope:
            raise IntegrityError(f"{what} is filed under another namespace than its own")
        return entry


class Proven(canonical.Record, frozen=True):
    index: int
    leaf: str
    body: str
    proof: tuple[bytes, ...]


class Receipt(canonical.Record, frozen=True):
    """Proof that some attestations are in a log. It can be checked with no registry."""

    format: int
    log_key: KeyId
    checkpoint: str
    entries: tuple[Proven, ...]

    def open(self) -> "Inclusion":
        head, entries = checkpoint.verify(self.checkpoint, self.log_key), {}
        for proven in self.entries:
            leaf = proven.leaf.encode()
            if not merkle.includes(head.root, head.size, proven.index, merkle.leaf_hash(leaf), proven.proof):
                raise IntegrityError(f"log entry {proven.index} is not in the tree that its checkpoint signs")
            entry = Entry.parse(proven.index, leaf, proven.body.encode())
            if entry.body and entry.body.attestation:
                entries[entry.body.attestation] = entry
        return Inclusion(self.log_key, head, entries)


@dataclass(frozen=True, slots=True)
class Inclusion:
    """A receipt whose proofs hold. Whether its log is one that this machine knows is another question."""

    log_key: KeyId
    checkpoint: Checkpoint
    entries: dict[Digest, Entry]
    """By the digest of the attestation."""
