"""Storing a home's `LogState` in one checksummed file and its backup, which have the same bytes.

The rules:

1. Both copies are read and merged. So a copy that was rolled back hides nothing.
2. If either is damaged or missing, every log must be read again. The other might have been rolled back.
3. A registry's folder gets an empty file, `followed`, once its log is in both copies. A log that has this
   *mark* and no entry has lost its pin. So no new key is pinned if both copies are lost, or are restored.

The checksum guards against damage. It does not stop somebody who can write the home.
"""

import os
from pathlib import Path

from kvgraft.base import canonical, files
from kvgraft.config import log_state
from kvgraft.config.log_state import Loaded, LogState, read_stored
from kvgraft.config.older_home import OlderHome

_FOLLOWED = "followed"


class LogFiles:
    """One home's two copies. It keeps the last bytes that it parsed, since each graft loads them."""

    def __init__(self, home: Path) -> None:
        self.path = home / "log_memory.json"
        self._backup_path = home / "log_memory.backup.json"
        self._registries = home / "registries"
        self._older = OlderHome(home)
        self._last_parsed: tuple[bytes, LogState | None] = (b"", None)

    def load(self) -> Loaded:
        """Return what the files hold now. It takes no lock, and writes nothing."""
        loaded = self._load_copies()
        if not self._marked_without_entry(loaded.state):
            return loaded
        # Another process may be saving or forgetting that log. It makes a mark after the entry, and removes
        # it before the entry. So a pin is lost only if the mark is there both before and after a reading.
        marked_before = self._marked_without_entry(log_state.EMPTY)
        loaded = self._load_copies()
        lost = [name for name in self._marked_without_entry(loaded.state) if name in marked_before]
        return Loaded(loaded.state.with_lost_pins(lost), loaded.damage)

    def _load_copies(self) -> Loaded:
        """Merge both copies, and the older files of a home that has not been closed."""
        # A first save writes the copies, then the marks, and then closes the home. Looking in the opposite
        # order means that a save which is under way, or was cut short, never looks like a missing copy.
        older = self._older.load()
        is_closed = older is None
        must_exist = is_closed or bool(self._marked_without_entry(log_state.EMPTY))
        states = []
        damage = ""
        for path in (self.path, self._backup_path):
            data = read_stored(path)
            if data is None:
                if must_exist:
                    damage = damage or f"{path} is missing"
            elif state := self._parse(data, path):
                states.append(state)
            else:
                damage = damage or f"{path} is damaged"
        if older:
            states.append(older.state)
            damage = damage or older.damage

        merged = _merge(states)
        return Loaded(merged.rewound() if damage else merged, damage)

    def _marked_without_entry(self, state: LogState) -> list[str]:
        """List the logs that have a mark, and that `state` has no entry for."""
        try:
            names = os.listdir(self._registries)  # noqa: PTH208 (each graft pays for this, and a Path is slower)
        except OSError:
            return []
        return [name for name in names if name not in state.logs and os.path.exists(self._mark(name))]  # noqa: PTH110

    def _mark(self, name: str) -> Path:
        return self._registries / name / _FOLLOWED

    def remove_mark(self, name: str) -> None:
        """Remove a log's mark. Call it before saving a state without that log, or its pin counts as lost."""
        mark = self._mark(name)
        with files.as_storage_error(f"remove {mark}"):
            mark.unlink(missing_ok=True)

    def _parse(self, data: bytes, path: Path) -> LogState | None:
        """Return a copy's state, or None if it is damaged. Raises if a later release wrote it."""
        last_data, state = self._last_parsed
        if data != last_data:
            content = log_state.checked_content(data)
            if content is None:
                return None
            state = canonical.decode_versioned(content, LogState, str(path), log_state.FORMAT)
            self._last_parsed = (data, state)
        return state

    def save(self, state: LogState, *, sync_backup: bool) -> None:
        """Replace both copies. The caller holds the home's lock, and has merged what `load` gave under it.

        Without `sync_backup` only the first copy is flushed to the disk, since a graft may be waiting. If a
        power cut then damages the backup, the logs are read again.
        """
        is_first_save = not self._older.is_closed()
        data = log_state.add_checksum(canonical.encode(state))
        files.write(self.path, data)
        files.write(self._backup_path, data, durable=sync_backup or is_first_save)
        for name in state.logs:
            mark = self._mark(name)
            if read_stored(mark) is None:
                files.write(mark, b"", durable=False)
        if is_first_save:
            self._older.close()


def _merge(states: list[LogState]) -> LogState:
    merged = states[0] if states else log_state.EMPTY
    for state in states[1:]:
        if state is not merged:  # Equal bytes were parsed once.
            merged = merged.merged(state)
    return merged
