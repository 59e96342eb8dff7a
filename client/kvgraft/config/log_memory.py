"""What one process knows of registries' logs: all that its home has stored, and all that it has heard itself.

The rules:

1. A notice is never forgotten. Once this process has seen one, it keeps it whatever happens to the files.
2. A place in a log is saved only together with every notice that this process has seen.
3. A checkpoint replaces only the one that it was proven to continue.
4. What the home cannot take holds for this process, which leaves a reminder of it for later ones.

A registry is named by its folder in the home's `registries/`.
"""

import os
import shutil
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from kvgraft.base import canonical, files
from kvgraft.base.digest import Digest
from kvgraft.config.log_files import LogFiles
from kvgraft.config.log_state import Cursor, Loaded, LogStatus, Position, read_stored
from kvgraft.config.reminders import Reminders, of_tags
from kvgraft.errors import InvalidInput, KvgraftWarning, StorageError
from kvgraft.trust.notices import Notices

_LOCK_SECONDS = 10
_LOCK_SECONDS_IN_GRAFT = 0.5
"""A graft waits for this, and what it could not save is read from the log again."""
_UNRECORDED = "unrecorded."
_ADDRESS = "address"


@dataclass(frozen=True, slots=True)
class Known:
    """What can be relied on about one registry's log."""

    notices: Notices
    position: Position | None
    """None if the log has never been read, or if its pinned key is lost."""
    damage: str = ""
    """Why notices may be missing until the log has been read again. Empty if none can be."""
    pin_lost: bool = False

    def cursor(self, namespace: str) -> Cursor:
        return self.position.cursors.get(namespace, Cursor()) if self.position else Cursor()

    def damage_in(self, namespace: str) -> str:
        """Say why one namespace's notices may be missing. Reading another again does not restore those."""
        if self.damage:
            return self.damage
        if self.position and namespace in self.position.cursors and not self.cursor(namespace).read_at:
            return f"what was known of the namespace {namespace} was lost"
        return ""


@dataclass(frozen=True, slots=True)
class Unrecorded:
    """A notice that some process read in a registry's log, and could not save in the home."""

    registry: str
    index: int
    """The notice's place in the log."""
    namespace: str

    @property
    def reminder(self) -> str:
        return f"{_UNRECORDED}{self.registry}.{self.index}.{self.namespace}"


class LogMemory:
    """One process's view of what its home knows of logs. `home_lock` takes the seconds to wait for it."""

    def __init__(
        self, home: Path, home_lock: Callable[[float], AbstractContextManager[None]], reminders: Reminders
    ) -> None:
        self._files = LogFiles(home)
        self._registries = home / "registries"
        self._home_lock = home_lock
        self._reminders = reminders
        self._thread_lock = threading.RLock()
        self._heard = Notices()
        """Every notice that this process has seen: in a log, in the files or in a reminder."""
        self._last_loaded: Notices | None = None
        """The files' notices when they were last added to those. Most loads find the same."""
        self._unsaved: dict[str, Position] = {}
        """The places that this process has reached, and that the home could not take."""
        for notice in self.unrecorded():
            self.recall(notice)

    def _hear(self, notices: Notices) -> None:
        with self._thread_lock:
            self._heard = self._heard.merged(notices)

    def _load(self) -> Loaded:
        loaded = self._files.load()
        if loaded.state.notices is not self._last_loaded:
            self._hear(loaded.state.notices)
            self._last_loaded = loaded.state.notices
        return loaded

    def notices(self) -> Notices:
        """Return every notice that is known now, from any log."""
        self._load()
        return self._heard

    def known(self, registry: str) -> Known:
        """Return what is known now of one registry's log."""
        return self._known(registry, self._load())

    def _known(self, registry: str, loaded: Loaded) -> Known:
        stored = loaded.state.logs.get(registry)
        if unsaved := self._unsaved.get(registry):
            # This process has read the log itself, so damage to the files hides nothing from it.
            latest = stored if stored and unsaved.is_behind(stored) else unsaved
            return Known(self._heard, replace(latest, cursors=unsaved.cursors))
        status = loaded.state.status(registry)
        damage = loaded.damage
        # The files can be sound and still lack this log's notices, as after another log was read again.
        if not damage and status is LogStatus.REWOUND:
            damage = f"{self._files.path} was rebuilt after damage"
        if not damage and status is LogStatus.PIN_LOST:
            damage = f"{self._files.path} was rebuilt after damage, or restored from a backup"
        return Known(self._heard, stored, damage, pin_lost=status is LogStatus.PIN_LOST)

    def known_of_all(self) -> dict[str, Known]:
        """Return what is known now of every log that this home has read, by registry."""
        loaded = self._load()
        registries = sorted({*loaded.state.logs, *self._unsaved})
        return {registry: self._known(registry, loaded) for registry in registries}

    def positions(self) -> dict[str, Position]:
        """Return the place in every log that this home follows, by registry."""
        return {registry: known.position for registry, known in self.known_of_all().items() if known.position}

    def address_of(self, registry: str) -> str | None:
        """Return a registry's address, or None if it was never saved or is damaged."""
        data = read_stored(self._registries / registry / _ADDRESS)
        # The folder's name is the start of the address's digest.
        if data and Digest.of(data).hex.startswith(registry):
            return os.fsdecode(data)
        return None

    def save_address(self, registry: str, address: str) -> None:
        """Keep a registry's address, so that an error can name it while another registry is in use."""
        if self.address_of(registry) != address:
            with suppress(StorageError):  # An error then names the folder.
                files.write(self._registries / registry / _ADDRESS, os.fsencode(address), durable=False)

    def record(self, news: Notices) -> None:
        """Keep notices that came from no log, such as a dispute in an archive."""
        if self.notices().covers(news):
            return
        self._hear(news)
        try:
            with self._home_lock(_LOCK_SECONDS), self._thread_lock:
                self._save({})
        except StorageError as error:
            _warn_unsaved(error)

    def advance(self, registry: str, since: Known, to: Position, news: Notices) -> bool:
        """Keep a reading that started at `since`, and its notices.

        Returns False if another process has recorded another checkpoint meanwhile. Then only the notices are
        kept, and the caller must read on from that checkpoint.
        """
        self._load()  # What is stored comes first, since only a key's first retirement counts.
        self._hear(news)
        try:
            with self._home_lock(_LOCK_SECONDS_IN_GRAFT), self._thread_lock:
                moved = self._moved(registry, since, to)
                self._save(moved)
        except StorageError as error:
            with self._thread_lock:
                moved = self._moved(registry, since, to)
                self._unsaved |= moved
            _warn_unsaved(error)
        return registry in moved

    def _moved(self, registry: str, since: Known, to: Position) -> dict[str, Position]:
        """Return the registry with its new place, or nothing if the reading has been overtaken."""
        current = self.known(registry).position
        if current is None:
            return {registry: to}
        started_at = since.position.checkpoint if since.position else None
        # Fork: two processes that read at once are each shown another continuation of one checkpoint.
        if current.checkpoint not in (started_at, to.checkpoint):
            return {}
        return {registry: replace(to, cursors=current.cursors | to.cursors)}

    def _save(self, moved: dict[str, Position], *, forgotten: str | None = None) -> None:
        """Store all that has been heard, and these places. The caller holds both locks."""
        stored = self._load().state
        logs = {name: position for name, position in stored.logs.items() if name != forgotten}
        logs.update(moved)
        is_routine = self._heard == stored.notices and forgotten is None
        self._files.save(replace(stored, notices=self._heard, logs=logs), sync_backup=not is_routine)
        for registry in moved:
            self._unsaved.pop(registry, None)

    def forget(self, registry: str) -> None:
        """Forget all about one registry but its notices."""
        folder = self._registries / registry
        with self._home_lock(_LOCK_SECONDS), self._thread_lock:
            self._unsaved.pop(registry, None)
            self._files.remove_mark(registry)
            self._save({}, forgotten=registry)
            for start in (f"{_UNRECORDED}{registry}.", of_tags(registry)):
                for reminder in self._reminders.starting_with(start):
                    self._reminders.remove(reminder)
            with files.as_storage_error(f"remove {folder}"), suppress(FileNotFoundError):
                shutil.rmtree(folder)

    def update_reminders(self, registry: str, namespace: str, size: int, last_notice: int | None) -> None:
        """Remove the reminders that a reading of `size` entries has settled, or leave a reminder of it.

        `last_notice` is the index of the last notice that the reading found.
        """
        if registry not in self._unsaved:
            for notice in self.unrecorded():
                if notice.registry == registry and notice.namespace == namespace and notice.index < size:
                    self._reminders.remove(notice.reminder)
        elif last_notice is not None:
            notice = Unrecorded(registry, last_notice, namespace)
            self._reminders.leave(notice.reminder, canonical.encode(self._heard))

    def unrecorded(self) -> list[Unrecorded]:
        """List the notices that any process has left a reminder of."""
        found = []
        for reminder in sorted(self._reminders.starting_with(_UNRECORDED)):
            with suppress(ValueError):
                registry, index, namespace = reminder.removeprefix(_UNRECORDED).split(".", 2)
                found.append(Unrecorded(registry, int(index), namespace))
        return found

    def recall(self, notice: Unrecorded) -> bool:
        """Hear the notices that a reminder holds. Returns False if the disk had no room for them in it."""
        try:
            notices = canonical.decode_versioned(self._reminders.content(notice.reminder), Notices, "notices")
        except InvalidInput:
            return False
        self._hear(notices)
        return True


def _warn_unsaved(error: StorageError) -> None:
    message = (
        "this home cannot record what it reads in the registry's log, so it grafts other keys' "
        f"state only while the registry answers: {error}"
    )
    warnings.warn(message, KvgraftWarning, stacklevel=1)
