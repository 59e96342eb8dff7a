"""Checkpoints: a log's size and root, as a C2SP signed note."""

import base64
import binascii
import hashlib
import re
from dataclasses import dataclass

from kvgraft.errors import IntegrityError
from kvgraft.formats.keys import KeyId, SigningKey

_ED25519 = b"\x01"
_HINT_BYTES = 4
# A line each for the origin, the size and the root, and then any extensions.
_BODY = re.compile(r"([!-*,-~]{1,200})\n(0|[1-9][0-9]{0,17})\n([A-Za-z0-9+/]{43}=)\n(?:[^\x00-\x1f]+\n)*")
_MOST_CHARACTERS = 20_000


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A log's size and Merkle root, from a note whose signature is valid."""

    origin: str
    """The log's name."""
    size: int
    root: bytes
    note: str
    """The signed text."""


def _key_hint(name: str, key: KeyId) -> bytes:
    return hashlib.sha256(name.encode() + b"\n" + _ED25519 + bytes.fromhex(key)).digest()[:_HINT_BYTES]


def verifier_key(origin: str, key: KeyId) -> str:
    """Return the log's key as other signed-note tools take it."""
    encoded = base64.b64encode(_ED25519 + bytes.fromhex(key)).decode()
    return f"{origin}+{_key_hint(origin, key).hex()}+{encoded}"


def sign(key: SigningKey, origin: str, size: int, root: bytes) -> str:
    """Return the signed note for a log of this size and root."""
    body = f"{origin}\n{size}\n{base64.b64encode(root).decode()}\n"
    signature = base64.b64encode(_key_hint(origin, key.id) + key.sign(body.encode())).decode()
    return f"{body}\n\u2014 {origin} {signature}\n"


def verify(note: str, key: KeyId) -> Checkpoint:
    """Read a note that `key` has signed, or raise. Other signatures, such as a witness's, are ignored."""
    text, _, signatures = note[:_MOST_CHARACTERS].rpartition("\n\n")
    body = _BODY.fullmatch(text + "\n")
    # Forgery: somebody without the log's key states a size and a root.
    if body is None or not _is_signed(body[0], body[1], signatures, key):
        raise IntegrityError(f"a checkpoint is not signed by the log key {key.short}")
    origin, size, root = body.groups()
    return Checkpoint(origin, int(size), base64.b64decode(root), note)


def _is_signed(body: str, origin: str, signatures: str, key: KeyId) -> bool:
    for encoded in re.findall(f"^\u2014 {re.escape(origin)} ([!-~]+)\n", signatures, re.MULTILINE):
        try:
            decoded = base64.b64decode(encoded, validate=True)
        except binascii.Error:
            return False
        hint = decoded[:_HINT_BYTES]
        signature = decoded[_HINT_BYTES:]
        if hint == _key_hint(origin, key) and key.verifies(signature, body.encode()):
            return True
    return False
