"""The rows that several parts of the catalog return. Their fields are named as in schema.py."""

from dataclasses import dataclass

from kvgraft.base.digest import Digest


@dataclass(frozen=True, slots=True)
class Identity:
    """The catalog's single row."""

    id: str
    changes: int
    """How many times its lock has been taken, which orders all changes."""
    log_size: int
    log_key: bytes
    """The seed of the key that signs the log's checkpoints."""


@dataclass(frozen=True, slots=True)
class ObjectRow:
    """One upload of one chunk."""

    key: str
    """Its name in the store."""
    namespace: str
    digest: Digest
    size: int
    stored_size: int
    state: str
    """The value of a `schema.State`."""


@dataclass(frozen=True, slots=True)
class ArtifactUse:
    """An artifact, and when it was last used. It is all that retention needs of one."""

    id: int
    """Its number, by which other rows refer to it."""
    namespace: str
    digest: Digest
    used_at: float


@dataclass(frozen=True, slots=True)
class ArtifactRow(ArtifactUse):
    """What the catalog knows of an artifact without reading its manifest."""

    kind: str
    fingerprint: Digest
    fingerprint_fields: bytes
    """As canonical JSON."""
    opening: Digest | None
    prompt: Digest | None
    model: str
    tokens: int
    size: int
    created_at: float


@dataclass(frozen=True, slots=True)
class TagRow:
    """What a tag holds for one fingerprint."""

    namespace: str
    name: str
    tag: str
    fingerprint: Digest
    artifact: int | None
    """None once the tag has been removed."""
    counter: int
    signer: str
    envelope: bytes
    """The signed claim. Where an erasure has hidden a file's name, it is only the claim's digest."""


@dataclass(frozen=True, slots=True)
class LogRow:
    """An entry of the log, as it is stored."""

    number: int
    event: str
    namespace: str
    attestation: Digest | None
    leaf: bytes
    body: bytes
