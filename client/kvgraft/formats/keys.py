"""Ed25519 keys. The PEM code is slow to import, so only the methods that use it do."""

import re
from typing import Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from kvgraft.errors import InvalidInput

_PATTERN = re.compile(r"[0-9a-f]{64}")
_PUBLIC_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----([^-]*+)-----END PUBLIC KEY-----")


class KeyId(str):
    """A public key, as 64 hex digits. It is its own id, so anyone can check a signature that names it."""

    __slots__ = ()

    def __new__(cls, text: str) -> Self:
        if not isinstance(text, str) or not _PATTERN.fullmatch(text):
            raise InvalidInput(f"{text!r:.90} is not a key id: expected 64 hex digits")
        return super().__new__(cls, text)

    @classmethod
    def from_pem(cls, text: str, source: str = "the text") -> Self:
        from cryptography.hazmat.primitives import serialization

        if "PRIVATE KEY" in text:
            raise InvalidInput(f"{source} is a private key: share the output of `kvgraft key export` instead")
        bodies = _PUBLIC_PEM.findall(text)
        if len(bodies) != 1:
            raise InvalidInput(f"{source} must hold one PEM public key, and holds {len(bodies)}")
        # Mail and chat indent and rewrap keys.
        pem = f"-----BEGIN PUBLIC KEY-----\n{''.join(bodies[0].split())}\n-----END PUBLIC KEY-----\n"
        try:
            key = serialization.load_pem_public_key(pem.encode())
        except (ValueError, UnsupportedAlgorithm):
            raise InvalidInput(f"{source} is not a valid PEM public key") from None
        if not isinstance(key, Ed25519PublicKey):
            raise InvalidInput(f"{source} is not an Ed25519 key")
        return cls(key.public_bytes_raw().hex())

    @property
    def short(self) -> str:
        return self[:12]

    def _key(self) -> Ed25519PublicKey:
        return Ed25519PublicKey.from_public_bytes(bytes.fromhex(self))

    def pem(self) -> str:
        from cryptography.hazmat.primitives import serialization

        form = serialization.PublicFormat.SubjectPublicKeyInfo
        return self._key().public_bytes(serialization.Encoding.PEM, form).decode()

    def verifies(self, signature: bytes, message: bytes) -> bool:
        try:
            self._key().verify(signature, message)
        except InvalidSignature:
            return False
        return True


class SigningKey:
    """A private key, and its public `id`. With no argument, it is a new one."""

    def __init__(self, key: Ed25519PrivateKey | None = None) -> None:
        self._key = key or Ed25519PrivateKey.generate()
        self.id = KeyId(self._key.public_key().public_bytes_raw().hex())

    @classmethod
    def from_pem(cls, data: bytes, source: str) -> Self:
        from cryptography.hazmat.primitives import serialization

        try:
            key = serialization.load_pem_private_key(data, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise InvalidInput(f"{source} is not an unencrypted PEM private key") from None
        if not isinstance(key, Ed25519PrivateKey):
            raise InvalidInput(f"{source} is not an Ed25519 key")
        return cls(key)

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        return cls(Ed25519PrivateKey.from_private_bytes(seed))

    def pem(self) -> bytes:
        from cryptography.hazmat.primitives import serialization

        return self._key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message)


def end_request(origin: str, *, revoke: bool) -> bytes:
    """Return what a key signs to ask one log for its own retirement or revocation."""
    return f"kvgraft.end.v1 {origin} {'revoke' if revoke else 'retire'}".encode()
