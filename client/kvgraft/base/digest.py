"""The name of some bytes."""

import hashlib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self, TypeAlias

from kvgraft.errors import InvalidInput

# The client imports numpy only where it makes an array, so that commands that move no chunk start sooner.
if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

    Bytes: TypeAlias = npt.NDArray[np.uint8]
    """A flat, contiguous array of bytes, which may be a view of a tensor."""
else:
    Bytes = object

_PATTERN = re.compile(r"sha256:[0-9a-f]{64}")


class Digest(str):
    """A SHA-256, written `sha256:<hex>`."""

    __slots__ = ()

    def __new__(cls, text: str) -> Self:
        if not isinstance(text, str) or not _PATTERN.fullmatch(text):
            raise InvalidInput(f"{text!r:.90} is not a digest: expected sha256: and 64 hex digits")
        return super().__new__(cls, text)

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls.from_raw(hashlib.sha256(data).digest())

    @classmethod
    def of_pieces(cls, pieces: Iterable[Bytes]) -> Self:
        sha = hashlib.sha256()
        for piece in pieces:
            sha.update(piece.data)
        return cls.from_raw(sha.digest())

    @classmethod
    def from_raw(cls, raw: bytes) -> Self:
        return cls("sha256:" + raw.hex())

    @property
    def hex(self) -> str:
        return self[7:]

    @property
    def raw(self) -> bytes:
        return bytes.fromhex(self[7:])

    @property
    def short(self) -> str:
        """The prefix and the first 12 digits, as people are shown it."""
        return self[:19]
