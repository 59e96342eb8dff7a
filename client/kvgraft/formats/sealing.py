"""How an encrypted namespace stores a chunk: as it would be stored, and then sealed with AES-256-GCM."""

import secrets
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvgraft.base.digest import Bytes, Digest
from kvgraft.errors import IntegrityError
from kvgraft.formats import codec

_START = struct.Struct("<4sII")  # magic, format, key version
_MAGIC, _FORMAT = b"KVGE", 1
_NONCE_BYTES, _TAG_BYTES = 12, 16
_HEADER_BYTES = _START.size + _NONCE_BYTES

KEY_BYTES = 32
OVERHEAD = _HEADER_BYTES + _TAG_BYTES
MAX_STORED_BYTES = codec.MAX_STORED_BYTES + OVERHEAD


def start(version: int) -> bytes:
    """The first bytes of all that a version of a key seals."""
    return _START.pack(_MAGIC, _FORMAT, version)


def version_of(stored: Bytes) -> int:
    """Zero if it is not sealed."""
    if len(stored) <= OVERHEAD or stored[: len(_MAGIC)].tobytes() != _MAGIC:
        return 0
    return int(_START.unpack(stored[: _START.size].data)[2])


def _associated(header: bytes, namespace: str, name: str) -> bytes:
    return header + Digest(name).raw + namespace.encode()


@dataclass(frozen=True, slots=True)
class DataKey:
    namespace: str
    version: int
    secret: bytes = field(repr=False)

    def seal(self, name: str, stored: Bytes) -> Bytes:
        """`name` is the chunk's digest. It will open under no other, and in no other namespace."""
        sealed, nonce = codec.empty(len(stored) + OVERHEAD), secrets.token_bytes(_NONCE_BYTES)
        sealed[:_HEADER_BYTES] = codec.as_bytes(header := start(self.version) + nonce)
        associated = _associated(header, self.namespace, name)
        AESGCM(self.secret).encrypt_into(nonce, stored.data, associated, sealed[_HEADER_BYTES:].data)
        return sealed

    def open(self, name: str, sealed: Bytes) -> Bytes:
        if version_of(sealed) == self.version:
            header, stored = sealed[:_HEADER_BYTES].tobytes(), codec.empty(len(sealed) - OVERHEAD)
            nonce, associated = header[_START.size :], _associated(header, self.namespace, name)
            try:
                AESGCM(self.secret).decrypt_into(nonce, sealed[_HEADER_BYTES:].data, associated, stored.data)
            except InvalidTag:
                pass
            else:
                return stored
        raise _broken(name)


def _broken(name: str) -> IntegrityError:
    return IntegrityError(
        f"chunk {Digest(name).short} is damaged: it was altered or moved after it was encrypted"
    )


def opened(keys: Mapping[int, DataKey], name: str, stored: Bytes) -> Bytes:
    """One that has not been converted yet is returned as it is."""
    if not (version := version_of(stored)):
        return stored
    if version not in keys:
        raise _broken(name)
    return keys[version].open(name, stored)
