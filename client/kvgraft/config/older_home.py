"""Importing the files in which kvgraft 0.1 and earlier builds kept notices and places in logs.

| File | Held |
|---|---|
| `notices.json` | The notices, with no checksum |
| `registries/*/log.json` | The place in one log, with no checksum |
| `seal.json` | A checksummed copy of both. The earliest homes have none. |
| `registries/*/sealed` | Nothing. It showed that `seal.json` must exist. |

The rules:

1. These files count until the home is first saved in today's format. So a full or read-only home works.
2. Every notice that any of them still has is imported. If one is damaged, the logs are read again too.
3. The home is then *closed* to older programs, which would take it for one that has heard of no revocation.
   `notices.json` is left with only a later format's number, at which they stop and ask for an upgrade.
"""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from kvgraft.base import canonical, files
from kvgraft.config import log_state
from kvgraft.config.log_state import Cursor, Loaded, LogState, Position, read_stored
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.trust.notices import Notices

_CLOSED = b'{"format":2,"moved_to":"log_memory.json"}'


class _OlderPosition(Position, frozen=True):
    """A `log.json`, or the checksummed copy of one."""

    format: int


class _OlderCopy(canonical.Record, frozen=True):
    """The content of `seal.json`."""

    format: int
    notices: Notices
    logs: dict[str, _OlderPosition | None]
    """None for a log whose notices may have been lost."""


class OlderHome:
    """The older files of one home. A new home has none, and is closed in the same way."""

    def __init__(self, home: Path) -> None:
        self._notices_path = home / "notices.json"
        self._copy_path = home / "seal.json"
        self._registries = home / "registries"

    def is_closed(self) -> bool:
        return read_stored(self._notices_path) == _CLOSED

    def close(self) -> None:
        """Remove the older files, and stop older programs. All that `load` gave must have been saved."""
        # In this order, a kill leaves a sound older home. It is merged again by the next `load`.
        for path in (*self._marks(), self._copy_path, *self._position_paths()):
            with files.as_storage_error(f"remove {path}"):
                path.unlink(missing_ok=True)
        files.write(self._notices_path, _CLOSED)

    def load(self) -> Loaded | None:
        """Return what the older files hold, or None if the home is closed."""
        if self.is_closed():
            return None
        problems: list[str] = []
        copy = self._load_copy(problems)
        notices = self._load_notices(copy, problems)
        names = {path.parent.name for path in self._position_paths()}
        if copy:
            names |= copy.logs.keys()
        logs = {name: self._load_position(name, copy, problems) for name in sorted(names)}
        if self.is_closed():  # Another process has imported them meanwhile.
            return None
        return Loaded(LogState(log_state.FORMAT, notices, logs), problems[0] if problems else "")

    def _marks(self) -> list[Path]:
        return list(self._registries.glob("*/sealed"))

    def _position_paths(self) -> list[Path]:
        return list(self._registries.glob("*/log.json"))

    def _load_copy(self, problems: list[str]) -> _OlderCopy | None:
        data = read_stored(self._copy_path)
        copy = _parse_copy(data)
        if copy is None and (data is not None or self._marks()):
            problems.append(_problem(self._copy_path, data))
        return copy

    def _load_notices(self, copy: _OlderCopy | None, problems: list[str]) -> Notices:
        copied = copy.notices if copy else Notices()
        data = read_stored(self._notices_path)
        listed = _parse_notices(data)
        if listed is None:
            if data is not None or copy:
                problems.append(_problem(self._notices_path, data))
            return copied
        notices = copied.merged(listed)
        if notices != listed:
            problems.append(f"{self._notices_path} has lost notices")
        return notices

    def _load_position(self, name: str, copy: _OlderCopy | None, problems: list[str]) -> Position | None:
        """Return the place in one log, or None if its pinned key is lost."""
        copies = copy.logs if copy else {}
        copied = _without_format(copies.get(name))
        path = self._registries / name / "log.json"
        data = read_stored(path)
        listed = _parse_position(data)
        if listed is None or (copied and copied.log_key != listed.log_key):
            problems.append(_problem(path, data))
            return copied
        if copied:
            latest = listed if copied.is_behind(listed) else copied
            return replace(latest, cursors=copied.cursors)
        if name in copies:
            return listed.rewound()
        # No checksum ties these cursors to the notices, so the next reading starts from the beginning.
        cursors = {namespace: Cursor(read_at=cursor.read_at) for namespace, cursor in listed.cursors.items()}
        return replace(listed, cursors=cursors)


def _problem(path: Path, data: bytes | None) -> str:
    return f"{path} is missing" if data is None else f"{path} is damaged"


def _without_format(older: _OlderPosition | None) -> Position | None:
    return Position(older.log_key, older.checkpoint, older.cursors) if older else None


# These return None for a file that is missing or damaged. A read-only home calls them for each graft.


@lru_cache(4)
def _parse_copy(data: bytes | None) -> _OlderCopy | None:
    content = log_state.checked_content(data or b"")
    with suppress(InvalidInput):
        return canonical.decode_versioned(content or b"", _OlderCopy, "seal.json")
    return None


@lru_cache(4)
def _parse_notices(data: bytes | None) -> Notices | None:
    with suppress(InvalidInput):
        return canonical.decode_versioned(data or b"", Notices, "notices.json")
    return None


@lru_cache(64)
def _parse_position(data: bytes | None) -> Position | None:
    with suppress(InvalidInput, IntegrityError):
        older = canonical.decode_versioned(data or b"", _OlderPosition, "log.json")
        older.head()  # The checkpoint's signature stands in for a checksum of it and of the key.
        return _without_format(older)
    return None
