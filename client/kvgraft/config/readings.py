"""When a registry's log was last read, and what time it was there."""

import math
import time
from contextlib import suppress
from pathlib import Path

from kvgraft.base import canonical, files
from kvgraft.base.digest import Digest
from kvgraft.config.clock import Moment
from kvgraft.errors import InvalidInput, StorageError


class Reading(canonical.Record, frozen=True):
    """One reading of the log."""

    at: Moment
    registry_time: float
    """What the registry's clock said then, or zero. It is used only to take trust away."""

    def age(self) -> float:
        """Return the seconds since the reading, by whichever clock makes that longest."""
        by_registry = time.time() - self.registry_time if self.registry_time else 0
        return max(self.at.age(), by_registry)

    def registry_now(self) -> float:
        """Return the earliest time that the registry's clock can show by now."""
        return self.registry_time + self.at.least_age()


class Readings:
    """The last readings of each namespace's log: this process's, and the last that any process saved.

    The log's cursor has only `read_at`, a time of day. A file beside it has the rest of that reading.
    """

    def __init__(self, registry_folder: Path) -> None:
        self._folder = registry_folder
        self._own: dict[str, Reading] = {}

    def _path(self, namespace: str) -> Path:
        return self._folder / f"{Digest.of(namespace.encode()).hex[:16]}.reading"

    def note(self, namespace: str, reading: Reading) -> None:
        """Keep a reading as this process's last."""
        self._own[namespace] = reading

    def save(self, namespace: str, reading: Reading) -> None:
        """Keep a reading for other processes."""
        with suppress(StorageError):  # Then the cursor has not been saved either.
            files.write(self._path(namespace), canonical.encode(reading), durable=False)

    def own_age(self, namespace: str) -> float:
        """Return the seconds since this process read the log."""
        own = self._own.get(namespace)
        return own.at.age() if own else math.inf

    def _saved(self, namespace: str, read_at: int) -> Reading | None:
        """Return the reading that a cursor with this time records, if it records one."""
        with suppress(StorageError, InvalidInput):
            saved = canonical.decode(files.read(self._path(namespace)) or b"", Reading, "a reading")
            if int(saved.at.wall) == read_at:
                return saved
        if not read_at:
            return None
        return Reading(Moment(wall=read_at, monotonic=0, boot=""), registry_time=0)

    def age(self, namespace: str, read_at: int) -> float:
        """Return the seconds since any process read the log, or infinity. `read_at` is the cursor's."""
        known = (self._own.get(namespace), self._saved(namespace, read_at))
        return min((reading.age() for reading in known if reading), default=math.inf)

    def registry_now(self, namespace: str, read_at: int) -> float:
        """Return the earliest time that the registry's clock can show by now, or zero if that is unknown."""
        reading = self._own.get(namespace) or self._saved(namespace, read_at)
        return reading.registry_now() if reading and reading.registry_time else 0
