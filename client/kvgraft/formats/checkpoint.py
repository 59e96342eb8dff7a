"""Checkpoints: a log's size and root, as a C2SP signed note."""

import base64
import binascii
import hashlib
import re
from dataclasses import dataclass

from kvgraft.errors import IntegrityError
from kvgraft.formats.keys import KeyId, SigningKey

_ED25519 = b"\x01"
_BODY = re.compile(r"([!-*,-~]{1,200})\n(0|[1-9][0-9]{0,17})\n([A-Za-z0-9+/]{43}=)\n(?:[^\x00-\x1f]+\n)*")
_MOST_CHARACTERS = 20_000


@dataclass(frozen=True, slots=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes
    note: str
    """The signed text."""


def _key_hint(name: str, key: KeyId) -> bytes:
    return hashlib.sha256(name.encode() + b"\n" + _ED25519 + bytes.fromhex(key)).digest()[:4]


def verifier_key(origin: str, key: KeyId) -> str:
    """The log's key as other signed-note tools take it."""
    return (
        f"{origin}+{_key_hint(origin, key).hex()}+{base64.b64encode(_ED25519 + bytes.fromhex(key)).decode()}"
    )


def sign(key: SigningKey, origin: str, size: int, root: bytes) -> str:
    body = f"{origin}\n{size}\n{base64.b64encode(root).decode()}\n"
    signature = base64.b64encode(_key_hint(origin, key.id) + key.sign(body.encode())).decode()
    return f"{body}\n\u2014 {origin} {signature}\n"


def verify(note: str, key: KeyId) -> Checkpoint:
    """Other signatures, such as a witness's, are ignored."""
    body, _, signatures = note[:_MOST_CHARACTERS].rpartition("\n\n")
    if found := _BODY.fullmatch(body + "\n"):
        origin = found[1]
        for encoded in re.findall(f"^\u2014 {re.escape(origin)} ([!-~]+)\n", signatures, re.MULTILINE):
            try:
                signature = base64.b64decode(encoded, validate=True)
            except binascii.Error:
                break
            if signature[:4] == _key_hint(origin, key) and key.verifies(signature[4:], found[0].encode()):
                return Checkpoint(origin, int(found[2]), base64.b64decode(found[3]), note)
    raise IntegrityError(f"a checkpoint is not signed by the log key {key.short}")
