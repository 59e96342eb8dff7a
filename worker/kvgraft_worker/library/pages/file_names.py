"""The names under which a library holds files. A file keeps the first that it was given."""

import os
import unicodedata
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from kvgraft.base import limits, text
from kvgraft.errors import InvalidInput, NotFound
from kvgraft_worker.library.storage import index


@dataclass(frozen=True, slots=True)
class FoundFile:
    """A file to index."""

    path: Path
    folder: Path | None
    """The folder that the user named, if the file was found inside one."""

    @property
    def origin(self) -> str:
        return _spelled(self.path.parent.resolve() / self.path.name)


def _spelled(path: Path) -> str:
    return unicodedata.normalize("NFC", os.fsencode(path.as_posix()).decode(errors="replace"))


def _from_here(path: Path) -> str:
    """Spell a path from the current folder, if it lies under that, and otherwise from the root."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100
    return _spelled(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)


def _may_exist(path: str) -> bool:
    """Tell whether a file may still exist. One in a folder that cannot be read has not gone."""
    try:
        return Path(path).exists()
    except OSError:
        return True


def walk(paths: Iterable[str | os.PathLike[str]], skip: Callable[[str], None]) -> list[FoundFile]:
    """List the files to index. `skip` is told of what cannot be read inside a folder."""
    found: list[FoundFile] = []
    for path in map(Path, paths):
        if path.is_dir():
            if not (inside := text.files_in(path, index.MOST_FILES, skip)):
                raise InvalidInput(f"the folder {path} has no files")
            found += [FoundFile(file, path) for file in inside]
        elif path.exists():
            found.append(FoundFile(path, None))
        else:
            raise NotFound(f"there is no file or folder {path}")
    found = list({each.origin: each for each in found}.values())
    limits.require_at_most(index.MOST_FILES, len(found), "files")
    return found


class Names:
    """Gives library names to the files of one run of indexing, and remembers which it has given."""

    def __init__(self, held: Mapping[str, index.File], origins: Mapping[str, str]) -> None:
        """`origins` has the path from which each held file was read. An older library may have none."""
        self._held = held
        self.origins = {name: path for name, path in origins.items() if name in held}
        self._by_origin = {path: name for name, path in self.origins.items()}
        self._given: dict[str, FoundFile] = {}

    def _known_as(self, found: FoundFile, digest: str) -> str | None:
        """Find the name that the library already has for a file, by its origin or else by its content."""
        if found.origin in self._by_origin or _from_here(found.path) in self._held:
            return self._by_origin.get(found.origin)
        parts = Path(found.origin).parts
        for name in (Path(*parts[at:]).as_posix() for at in range(len(parts))):
            is_unplaced = name in self._held and name not in self.origins and name not in self._given
            if is_unplaced and (name == found.origin or self._held[name].digest == digest):
                return name
        return None

    def _is_taken(self, name: str, found: FoundFile, digest: str, others: Container[str]) -> bool:
        """Tell whether another file, from another working folder, has a name. A copy is the same file."""
        if name in self._given:
            return True
        origin = self.origins.get(name, found.origin)
        if origin == found.origin:
            return False
        return origin in others or (_may_exist(origin) and self._held[name].digest != digest)

    def give(self, found: FoundFile, digest: str, others: Container[str]) -> str:
        """Choose a file's name. `others` are the origins of all the files that are being indexed."""
        name = self._known_as(found, digest) or _from_here(found.path)
        if self._is_taken(name, found, digest, others):
            name = found.origin
        self._given[name] = found
        self.origins[name] = found.origin
        return name

    def gone(self) -> list[str]:
        """List the held files that are no longer in the folders that are being indexed.

        A folder with none of the files that are held under its name is another folder, and removes nothing.
        """
        gone: set[str] = set()
        left = self._held.keys() - self._given.keys()
        left = {name for name in left if not (name in self.origins and _may_exist(self.origins[name]))}
        usual = {name for name, found in self._given.items() if name == _from_here(found.path)}
        for folder in {found.folder for found in self._given.values() if found.folder}:
            real = _spelled(folder.resolve())
            shown = Path(_from_here(folder))
            gone |= {
                name
                for name in left
                if name in self.origins and Path(self.origins[name]).is_relative_to(real)
            }
            under = {
                n
                for n in self._held
                if Path(n).is_relative_to(shown) and Path(n).is_absolute() == shown.is_absolute()
            }
            if under & usual:
                gone |= {name for name in under & left if not _may_exist(name)}
        return sorted(gone)
