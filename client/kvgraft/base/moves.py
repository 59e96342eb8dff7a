"""Moving a chunk's content to where it is wanted, and hashing it on the way.

The compiled kernel (client/native) does that in one pass outside Python's lock, and hashes several chunks at
once. Without it, numpy and hashlib do the same, a chunk at a time.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from io import IOBase
from pathlib import Path
from typing import Any, TypeAlias

from kvgraft.base import files
from kvgraft.base.digest import Bytes

Span: TypeAlias = Sequence[Bytes] | IOBase
"""Pieces of memory, or an unbuffered file from its position on. A move does not change that position."""

_BLOCK = 1 << 18


@dataclass(frozen=True, slots=True)
class Content:
    """Bytes that nobody has verified yet."""

    size: int
    span: Span
    width: int = 1
    """The size of its items."""
    top: Bytes | None = None
    """If it is in byte planes: each item's last byte. `span` is then one piece, with the other bytes."""
    stored: Bytes | None = None
    """The chunk as it is stored, if that is in memory."""

    @classmethod
    def of(cls, pieces: Sequence[Bytes]) -> "Content":
        return cls(sum(map(len, pieces)), pieces)


@dataclass(slots=True)
class Move:
    content: Content
    target: Span | None = None
    """None if the content is only to be hashed."""

    def for_kernel(self) -> tuple[object, ...]:
        content = self.content
        source, target = (tuple(s) if isinstance(s, Sequence) else s for s in (content.span, self.target))
        top, width = (b"", 1) if content.top is None else (content.top, content.width)
        return content.size, source, top, width, target


def _blocks(content: Content) -> Iterator[Bytes]:
    """Copies, so that what is hashed is what is written. A file that cannot be read ends early."""
    import numpy as np

    if isinstance(content.span, IOBase):
        file, start = content.span.fileno(), content.span.tell()
        for at in range(0, content.size, _BLOCK):
            try:
                yield np.frombuffer(os.pread(file, min(_BLOCK, content.size - at), start + at), np.uint8)
            except OSError:
                return
    elif content.top is not None:
        low = content.span[0].reshape(len(content.top), content.width - 1)
        for at in range(0, len(low), _BLOCK):
            planes = [*low[at : at + _BLOCK].T, content.top[at : at + _BLOCK]]
            yield np.stack(planes, axis=1).reshape(-1)
    else:
        yield from (p[at : at + _BLOCK].copy() for p in content.span for at in range(0, len(p), _BLOCK))


def _move_in_python(move: Move, update: Callable[[memoryview], object] | None) -> bool:
    done, target = 0, move.target
    room = list(target)[::-1] if isinstance(target, Sequence) else []
    if room and sum(map(len, room)) != move.content.size:
        raise ValueError("the pieces do not have the size of the move")
    for block in _blocks(move.content):
        if update:
            update(block.data)
        while len(block):
            count = len(block)
            if isinstance(target, IOBase):
                count = os.pwrite(target.fileno(), block.data, target.tell() + done)
            elif target is not None:
                piece = room.pop()
                count = min(count, len(piece))
                piece[:count] = block[:count]
                room += [piece[count:]] if count < len(piece) else []
            block, done = block[count:], done + count
    return done == move.content.size


def _why_no_kernel() -> str:
    noted = files.read(Path(__file__).parents[1] / "_kernel.failed")
    return f"the kernel was not compiled: {noted.decode()}" if noted else "the kernel does not load"


class Mover:
    def __init__(self, kernel: Any = None, hasher: str | None = None) -> None:
        """`hasher` names one of the kernel's. Without one, hashlib hashes."""
        self.compiled = kernel is not None
        self.lanes: int = kernel.hashers()[hasher] if hasher else 1
        """How many chunks it hashes in about the time of one."""
        self._kernel = kernel
        self._hasher = hasher

    def __str__(self) -> str:
        if not self.compiled:
            return f"numpy and hashlib decode and hash chunks, because {_why_no_kernel()}"
        hashing = f"{self.lanes} at a time with {self._hasher}" if self._hasher else "with hashlib"
        return f"the compiled kernel decodes chunks, and hashes them {hashing}"

    def copy(self, move: Move, update: Callable[[memoryview], object] | None = None) -> bool:
        """False if the content could not be read. A failure to write raises OSError."""
        if self._kernel is None:
            return _move_in_python(move, update)
        return self._kernel.move_one(move.for_kernel(), update) is not None

    def place(self, move: Move) -> None:
        """Make a move from memory now, and leave in it only the hashing of its target."""
        assert move.target is not None
        self.copy(move)
        move.content, move.target = Content(move.content.size, move.target, move.content.width), None

    def hash(self, moves: Sequence[Move]) -> list[bytes | None]:
        """Make the moves, and return the SHA-256 of each, or None where the content could not be read."""
        digests: list[bytes | None] = []
        for at in range(0, len(moves), self.lanes):
            batch = moves[at : at + self.lanes]
            if len(batch) > 1:
                digests += self._kernel.move_several(tuple(m.for_kernel() for m in batch), self._hasher)
            else:  # Alone, a chunk is faster with hashlib.
                sha = hashlib.sha256()
                digests.append(sha.digest() if self.copy(batch[0], sha.update) else None)
        return digests

    def agrees_with_hashlib(self) -> bool:
        samples: list[Any] = [
            hashlib.shake_128(bytes(lane)).digest(100 + 60 * lane) for lane in range(self.lanes)
        ]
        found = self.hash([Move(Content.of([sample])) for sample in samples])
        return found == [hashlib.sha256(sample).digest() for sample in samples]


def available() -> list[Mover]:
    """Every way that works on this machine, the fastest first."""
    try:
        kernel = import_module("kvgraft._kernel")
    except ImportError:
        return [Mover()]
    compiled = [*(Mover(kernel, name) for name in kernel.hashers()), Mover(kernel)]
    return [*(each for each in compiled if each.agrees_with_hashlib()), Mover()]


mover = available()[0]
