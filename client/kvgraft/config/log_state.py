"""What a home remembers of registries' logs: the notices, and how far each log has been read.

A log is read only from where the last reading ended, so a notice that was lost would never be heard again.
Hence the one invariant here: **a `LogState` has every notice that lies before its cursors.**
"""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Final, Self

import msgspec
from msgspec.structs import replace

from kvgraft.base import canonical, files
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, StorageError
from kvgraft.formats import checkpoint
from kvgraft.formats.checkpoint import Checkpoint
from kvgraft.formats.keys import KeyId
from kvgraft.trust.notices import Notices

FORMAT = 1

LOST_PIN: Final = None
"""What `LogState.logs` has in place of a position, for a log whose pinned key was lost."""


class LogStatus(Enum):
    """How much a `LogState` has of one log."""

    UNREAD = auto()
    """It has no entry for the log, so the first key that answers is pinned."""
    FOLLOWED = auto()
    """It has the pinned key, and the notices of at least one namespace."""
    REWOUND = auto()
    """It has the pinned key, but notices may be missing until the log is read again."""
    PIN_LOST = auto()
    """The log was once read, and even its key is gone."""


class Cursor(canonical.Record, frozen=True):
    """How far a log's entries have been read for one namespace."""

    size: int = 0
    edge: tuple[bytes, ...] = ()
    """The Merkle tree's right edge at that size, from which the next reading goes on."""
    read_at: int = 0
    """In seconds since 1970. A stored cursor has zero if its notices may have been lost."""


class Position(canonical.Record, frozen=True):
    """A home's place in one log: the pinned key, the last checkpoint, and a cursor for each namespace."""

    log_key: KeyId
    checkpoint: str
    cursors: dict[str, Cursor]

    def head(self) -> Checkpoint:
        return checkpoint.verify(self.checkpoint, self.log_key)

    def is_behind(self, other: "Position") -> bool:
        """Tell whether the other has a later checkpoint."""
        return self.checkpoint != other.checkpoint and self.head().size < other.head().size

    def rewound(self) -> Self:
        """Return this with every namespace to be read again. The key and the checkpoint still bind."""
        return replace(self, cursors=dict.fromkeys(self.cursors, Cursor()))


class LogState(canonical.Record, frozen=True):
    """All that a home has stored about logs."""

    format: int
    notices: Notices
    """From every log. A key that one registry has revoked is revoked everywhere."""
    logs: dict[str, Position | None]
    """By the name of the registry's folder. `LOST_PIN` for a log whose pinned key was lost."""

    def status(self, name: str) -> LogStatus:
        if name not in self.logs:
            return LogStatus.UNREAD
        position = self.logs[name]
        if position is LOST_PIN:
            return LogStatus.PIN_LOST
        if any(cursor.read_at for cursor in position.cursors.values()):
            return LogStatus.FOLLOWED
        return LogStatus.REWOUND

    def with_lost_pins(self, names: list[str]) -> Self:
        """Return this with a lost pin for each of these logs that it has no entry for."""
        return replace(self, logs=dict.fromkeys(names, LOST_PIN) | self.logs)

    def merged(self, other: "LogState") -> Self:
        """Return the notices of both, and the later place in each log. So a stale state undoes nothing."""
        logs = other.logs | self.logs
        for name in self.logs.keys() & other.logs.keys():
            logs[name] = _later(self.logs[name], other.logs[name])
        return replace(self, notices=self.notices.merged(other.notices), logs=logs)

    def rewound(self) -> Self:
        """Return this with every log to be read again."""
        logs = {name: position.rewound() if position else LOST_PIN for name, position in self.logs.items()}
        return replace(self, logs=logs)


EMPTY = LogState(FORMAT, Notices(), {})


def _later(first: Position | None, second: Position | None) -> Position | None:
    """Merge two copies' entries for one log. Either of them, and the result, may be `LOST_PIN`."""
    if first is LOST_PIN or second is LOST_PIN:
        # The copy that still has the pin may be from before the loss, and lack notices that were heard since.
        survivor = first or second
        return survivor.rewound() if survivor else LOST_PIN
    if first.log_key != second.log_key:  # Nothing shows which pin is the right one.
        return LOST_PIN
    return second if first.is_behind(second) else first


@dataclass(frozen=True, slots=True)
class Loaded:
    """The state that a home's files hold."""

    state: LogState
    damage: str = ""
    """Which file is damaged or missing, if one is. Notices may then have been lost."""


def read_stored(path: Path) -> bytes | None:
    """Return a file's bytes, or None if it is missing. One that cannot be read counts as emptied."""
    try:
        return files.read(path)
    except StorageError:
        return b""


class _Checksummed(canonical.Record, frozen=True):
    """A file that shows whether it is whole."""

    sha256: Digest
    content: msgspec.Raw


def add_checksum(content: bytes) -> bytes:
    """Wrap JSON in an object that also has its SHA-256."""
    return canonical.encode(_Checksummed(Digest.of(content), msgspec.Raw(content)))


def checked_content(data: bytes) -> bytes | None:
    """Return the JSON that `add_checksum` wrapped, or None if it is damaged."""
    try:
        file = canonical.decode(data, _Checksummed, "a checksummed file")
    except InvalidInput:
        return None
    content = bytes(file.content)
    return content if Digest.of(content) == file.sha256 else None
