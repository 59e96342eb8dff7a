"""Storing a home's `LogState` in one checksummed file and its backup, which have the same bytes.

The rules:

1. Both copies are read and merged. So a copy that was rolled back hides nothing.
2. If either is damaged or missing, every log must be read again. The other might have been rolled back.
3. A registry's folder gets an empty file, `followed`, once its log is in both copies. So a home that has
   lost both is not taken for a new one, and does not pin a new key.

The checksum guards against damage. It does not stop somebody who can write the home.
"""

from pathlib import Path

from msgspec.structs import replace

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
        # `save` writes the copies first and they are read last, so one that is under way is no damage.
        older = self._older.load()
        must_exist = older is None or bool(self._followed())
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
        if not damage:
            return Loaded(merged)
        pins_lost = dict.fromkeys(self._followed())
        return Loaded(replace(merged, logs=pins_lost | merged.logs).rewound(), damage)

    def _followed(self) -> list[str]:
        return [mark.parent.name for mark in self._registries.glob(f"*/{_FOLLOWED}")]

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
            mark = self._registries / name / _FOLLOWED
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
