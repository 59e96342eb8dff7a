"""Notes to later processes, about what a full, locked or read-only home could not record.

A reminder says all that matters in its name, because a full disk still takes an empty file. Where the home
takes none, it goes to a private folder among the temporary files. A reminder only ever takes trust away.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from kvgraft.base.digest import Digest
from kvgraft.config import environment

_PREFIX = "reminder."


def of_tags(registry: str) -> str:
    """Return how the reminders of a registry's tags start, given the name of its folder."""
    return f"tag.{registry}."


class Reminders:
    """A home's reminders. Those that this process left hold for it even if no disk took them."""

    def __init__(self, home: Path) -> None:
        self._home = home
        key = Digest.of(os.fsencode(os.path.realpath(home))).hex[:16]
        self._fallback = Path(environment.temporary_folder(), f"kvgraft-{os.getuid()}-{key}")
        self._unwritten: set[str] = set()

    def _folders(self) -> list[Path]:
        with suppress(OSError):
            status = self._fallback.lstat()
            # Anyone can make a folder or a link of that name.
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid():
                return [self._home, self._fallback]
        return [self._home]

    def leave(self, name: str, content: bytes = b"") -> None:
        """Leave a reminder, with its content if there is room for that."""
        if _create(self._home / (_PREFIX + name), content):
            return
        with suppress(OSError):
            self._fallback.mkdir(mode=0o700)
        if not (self._fallback in self._folders() and _create(self._fallback / (_PREFIX + name), content)):
            self._unwritten.add(name)

    def starting_with(self, start: str) -> set[str]:
        """Return the names of the reminders that start so, from any process."""
        names = {name for name in self._unwritten.copy() if name.startswith(start)}
        for folder in self._folders():
            with suppress(OSError):
                listed = (path.name for path in folder.iterdir())
                names |= {name.removeprefix(_PREFIX) for name in listed if name.startswith(_PREFIX + start)}
        return names

    def has(self, name: str) -> bool:
        paths = (folder / (_PREFIX + name) for folder in self._folders())
        return name in self._unwritten or any(map(os.path.exists, paths))

    def content(self, name: str) -> bytes:
        """Return as much of a reminder's content as the disk took."""
        for folder in self._folders():
            with suppress(OSError):
                return (folder / (_PREFIX + name)).read_bytes()
        return b""

    def remove(self, name: str) -> None:
        self._unwritten.discard(name)
        for folder in self._folders():
            with suppress(OSError):
                (folder / (_PREFIX + name)).unlink()
        with suppress(OSError):  # It still has others.
            self._fallback.rmdir()


def _create(path: Path, content: bytes) -> bool:
    """Create a file, and return whether it exists now. Its content may not have fitted."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return True
    except OSError:
        return False
    with suppress(OSError), os.fdopen(descriptor, "wb") as file:
        file.write(content)
    return True
