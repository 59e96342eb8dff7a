"""What the log holds, and proofs that it does. Pure logic over bytes. See docs/format.md.

The tree's leaves are public, and say only what kind of thing happened and where. The rest is in a body
that only the namespace's readers get. So anyone can check the whole tree, and a registry cannot hide a
revocation or a dispute from those whom it concerns.
"""

import base64
import re
from collections.abc import Iterable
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

RETIRE = "key-retire"
REVOKE = "key-revoke"
DISPUTE = "dispute"
OTHER_NOTICE = "notice"
"""The event of any other notice. Its `detail` has its kind: `ERASE`, `ENCRYPT`, `DESTROY` or `FORGET`."""
NOTICES = (RETIRE, REVOKE, DISPUTE, OTHER_NOTICE)
"""The events that take something away. Stored chains depend on this list, so it cannot grow."""
ERASE = "erase "
"""Starts a tombstone's `detail`. The erasure's id follows."""
LIFT = "lift"
"""Ends an artifact's tombstones. It takes nothing away, and so is no notice."""
DELEGATE = "delegate"
ENCRYPT = "encrypt"
DESTROY = "destroy"
FORGET = "forget a caller"
"""The notice that one caller's conversations were erased. It does not say whose."""
TURNS = "turns"
"""The event of a batch of turns. It changes no answer to a lookup of artifacts."""

NO_NOTICES = Digest.of(b"kvgraft.notices.v1\0")
"""The chain of notices at the start of a log."""


class Leaf(msgspec.Struct, frozen=True, omit_defaults=True):
    """The public part of an entry, which the Merkle tree hashes."""

    format: int
    event: str
    scope: Digest
    body: Digest
    notices: Digest | None = None
    """The chain of every notice before this leaf. A log's oldest leaves may have none."""


def chained(chain: Digest, index: int, leaf: bytes) -> Digest:
    """Return the chain of notices with one more in it."""
    return Digest.of(chain.raw + index.to_bytes(8, "big") + leaf)


class Body(msgspec.Struct, frozen=True, omit_defaults=True):
    """The part of an entry that only its namespace's readers get. Its leaf has its digest."""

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
    """Return the hash that stands for a namespace in a leaf."""
    return Digest.of(b"kvgraft.scope.v1\0" + namespace.encode())


def is_hidden(tag: str) -> bool:
    """Tell whether a tag is in the form that `hidden` gives."""
    return bool(re.fullmatch("(.*:)?_file---[0-9a-f]{32}", tag))


def hidden(tag: str) -> str:
    """Return what stands for `name:tag` when the tag is a file's name. It keeps the name before the colon."""
    digest = Digest.of(b"kvgraft.tag.v1\0" + tag.encode())
    return tag if is_hidden(tag) else f"{tag.partition(':')[0]}:_file---{digest.hex[:32]}"


def encode_envelope(envelope: bytes) -> str:
    return base64.b64encode(envelope).decode()


@dataclass(frozen=True, slots=True)
class Entry:
    """One entry of the log. It has no body if that is not for this reader."""

    index: int
    leaf: Leaf
    body: Body | None

    @property
    def is_notice(self) -> bool:
        """Whether it takes something away, as a revocation does."""
        return self.leaf.event in NOTICES

    @property
    def erasure(self) -> str | None:
        """The id of this entry's erasure, or None if it is not a tombstone."""
        if self.leaf.event == OTHER_NOTICE and self.body and self.body.detail.startswith(ERASE):
            return self.body.detail.removeprefix(ERASE)
        return None

    @classmethod
    def parse(cls, index: int, leaf: bytes, body: bytes) -> Self:
        """Read an entry, and check its body against its leaf. The leaf itself is not proven here."""
        what = f"log entry {index}"
        try:
            parsed = canonical.decode(leaf, Leaf, what)
            canonical.require_format(parsed.format, FORMAT, what)
            # Tampering: the body names another key or artifact than the one that was logged.
            if body and Digest.of(body) != parsed.body:
                raise IntegrityError(
                    f"{what} was edited: its body does not have the digest that its leaf gives"
                )
            entry = cls(index, parsed, canonical.decode(body, Body, what) if body else None)
        except InvalidInput as error:
            raise IntegrityError(str(error)) from None
        # Misfiling: the leaf points elsewhere, so that the namespace's readers do not ask for the body.
        if entry.body and scope(entry.body.namespace) != parsed.scope:
            raise IntegrityError(f"{what} is filed under another namespace than its own")
        return entry


class Proven(canonical.Record, frozen=True):
    """An entry in a receipt, with its proof of inclusion."""

    index: int
    leaf: str
    body: str
    proof: tuple[bytes, ...]

    @classmethod
    def decode(cls, index: int, leaf: bytes, body: bytes, proof: Iterable[bytes]) -> Self:
        """Make one from an entry's stored bytes. Bytes that are not text are left for `open` to refuse."""
        return cls(index, leaf.decode(errors="replace"), body.decode(errors="replace"), tuple(proof))

    def open(self, head: Checkpoint) -> Entry:
        """Return the entry, if its proof holds for this checkpoint."""
        leaf = self.leaf.encode()
        # Forgery: the entry was never logged, or not at this index.
        if not merkle.includes(head.root, head.size, self.index, merkle.leaf_hash(leaf), self.proof):
            raise IntegrityError(f"log entry {self.index} is not in the tree that its checkpoint signs")
        return Entry.parse(self.index, leaf, self.body.encode())


class LogReceipt(canonical.Record, frozen=True):
    """Proof that some attestations are in a log. It can be checked with no registry."""

    format: int
    log_key: KeyId
    checkpoint: str
    entries: tuple[Proven, ...]

    def open(self) -> "Inclusion":
        """Check the signature and every proof, and return what they prove."""
        head = checkpoint.verify(self.checkpoint, self.log_key)
        entries = {}
        for proven in self.entries:
            entry = proven.open(head)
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
