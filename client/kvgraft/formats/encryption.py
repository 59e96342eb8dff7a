"""How an encrypted namespace stores a chunk: encoded as usual, and then encrypted with AES-256-GCM."""

import secrets
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvgraft.base.digest import Bytes, Digest
from kvgraft.errors import IntegrityError
from kvgraft.formats import codec

_PREFIX = struct.Struct("<4sII")  # magic, format, key version
_MAGIC = b"KVGE"
_FORMAT = 1
_NONCE_BYTES = 12
_TAG_BYTES = 16
_HEADER_BYTES = _PREFIX.size + _NONCE_BYTES

KEY_BYTES = 32
OVERHEAD = _HEADER_BYTES + _TAG_BYTES
MAX_STORED_BYTES = codec.MAX_STORED_BYTES + OVERHEAD


def prefix_for(version: int) -> bytes:
    """Return the first bytes of everything that this version of a key encrypts."""
    return _PREFIX.pack(_MAGIC, _FORMAT, version)


def version_of(stored: Bytes) -> int:
    """Return the version of the key that encrypted an object, or zero if it is not encrypted."""
    if len(stored) <= OVERHEAD or stored[: len(_MAGIC)].tobytes() != _MAGIC:
        return 0
    _, _, version = _PREFIX.unpack(stored[: _PREFIX.size].data)
    return int(version)


@dataclass(frozen=True, slots=True)
class DataKey:
    """One version of the key that encrypts a namespace's chunks."""

    namespace: str
    version: int
    secret: bytes = field(repr=False)

    def encrypt(self, digest: str, plain: Bytes) -> Bytes:
        """Encrypt a chunk, so that it decrypts only under this digest and in this namespace."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        header = prefix_for(self.version) + nonce
        encrypted = codec.empty(len(plain) + OVERHEAD)
        encrypted[:_HEADER_BYTES] = codec.as_bytes(header)
        associated = self._associated_data(header, digest)
        AESGCM(self.secret).encrypt_into(nonce, plain.data, associated, encrypted[_HEADER_BYTES:].data)
        return encrypted

    def decrypt(self, digest: str, encrypted: Bytes) -> Bytes:
        """Decrypt a chunk, or raise `IntegrityError`."""
        if version_of(encrypted) != self.version:
            raise _altered(digest)
        header = encrypted[:_HEADER_BYTES].tobytes()
        nonce = header[_PREFIX.size :]
        associated = self._associated_data(header, digest)
        plain = codec.empty(len(encrypted) - OVERHEAD)
        try:
            AESGCM(self.secret).decrypt_into(nonce, encrypted[_HEADER_BYTES:].data, associated, plain.data)
        except InvalidTag:
            raise _altered(digest) from None
        return plain

    def _associated_data(self, header: bytes, digest: str) -> bytes:
        return header + Digest(digest).raw + self.namespace.encode()


def decrypt_if_needed(keys: Mapping[int, DataKey], digest: str, stored: Bytes) -> Bytes:
    """Decrypt a chunk with the key that it names. A chunk that is not encrypted is returned as it is.

    An encrypted namespace holds such chunks until its conversion has reached them.
    """
    version = version_of(stored)
    if not version:
        return stored
    if version not in keys:
        raise _altered(digest)
    return keys[version].decrypt(digest, stored)


def _altered(digest: str) -> IntegrityError:
    return IntegrityError(
        f"chunk {Digest(digest).short} is damaged: it was altered or moved after it was encrypted"
    )
