"""What a home does when it hears that a prompt was erased, or that a namespace was encrypted or destroyed.

It keeps only the chunks of cached artifacts that are still stored. So a tombstone need not list chunks, whose
digests would confirm a guess at the prompt. The rules:

1. A purge covers every address by which this home knows the registry.
2. It also empties what was built from artifacts: running processes' memory, and libraries' search files.
3. What cannot be removed now gets a reminder. It is not used, and the first command that can removes it.
4. A reader that is refused drops what it holds, since it will never hear of an erasure.

A *scope* here is the name under which the local cache files one namespace of one registry.
"""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from kvgraft.base import files
from kvgraft.base.digest import Digest
from kvgraft.catalog import Catalog
from kvgraft.catalog.artifacts import Presence
from kvgraft.config.home import Home
from kvgraft.errors import Denied, KvgraftError, KvgraftWarning, StorageError
from kvgraft.formats.keys import KeyId
from kvgraft.transfer.cache import LocalCache
from kvgraft.trust.policy import EVERY_NAMESPACE

# The starts of reminders' names.
_TO_DROP = "drop."
_TO_MARK = "mark."


def scope(registry_folder: Path, namespace: str) -> str:
    """Return the name under which the local cache files a namespace's manifests."""
    return f"{registry_folder.name}-{Digest.of(namespace.encode()).hex[:16]}"


def encryption_mark(registry_folder: Path, namespace: str) -> Path:
    """Return the path of the empty file which says that nothing of a namespace may be kept on this disk."""
    return registry_folder / f"{Digest.of(namespace.encode()).hex[:16]}.encrypted"


def _reminder_of(mark: Path) -> str:
    return f"{_TO_MARK}{mark.parent.name}.{mark.name}"


def _mark_encrypted(home: Home, mark: Path) -> None:
    try:
        files.write(mark, b"")
    except StorageError:
        home.reminders.leave(_reminder_of(mark))


def is_encrypted(home: Home, registry_folder: Path, namespace: str) -> bool:
    """Tell whether a namespace is encrypted, as far as the log has been read."""
    mark = encryption_mark(registry_folder, namespace)
    return os.path.exists(mark) or home.reminders.has(_reminder_of(mark))  # noqa: PTH110


def aliases(home: Home, registry_folder: Path, log_key: KeyId | None = None) -> tuple[list[Path], set[str]]:
    """Return a registry's folder for each address that this home knows it by, and the namespaces read."""
    positions = home.logs.positions()
    if log_key is None and registry_folder.name in positions:
        log_key = positions[registry_folder.name].log_key
    same = {name: position for name, position in positions.items() if position.log_key == log_key}
    folders = [registry_folder.with_name(name) for name in {registry_folder.name, *same}]
    return folders, {namespace for position in same.values() for namespace in position.cursors}


def still_stored(catalog: Catalog, namespace: str, digests: Sequence[Digest]) -> Presence:
    """Ask which of these artifacts are stored. None is, if the caller may no longer read the namespace."""
    try:
        return catalog.artifacts.presence(namespace, digests)
    except Denied:
        return Presence()


def refused_scopes(catalog: Catalog, home: Home, registry_folder: Path, refused: str) -> set[str]:
    """Return the scopes that a home must drop, after a registry has refused to let it read a namespace."""
    folders, read = aliases(home, registry_folder)

    def scopes_of(namespaces: Iterable[str]) -> set[str]:
        return {scope(folder, namespace) for folder, namespace in product(folders, namespaces)}

    names = {folder.name for folder in folders}
    cached = {each for each in LocalCache(home, 0).scopes() if each.partition("-")[0] in names}
    held = cached | scopes_of(read)
    if not held or refused == EVERY_NAMESPACE:
        return held
    granted = _granted_namespaces(catalog)
    if granted is None or EVERY_NAMESPACE in granted:
        return held & scopes_of([refused])
    return held - scopes_of(granted - {refused})


def _granted_namespaces(catalog: Catalog) -> set[str] | None:
    """Return those in which the caller still has a right, or None if the registry does not say."""
    try:
        return set(catalog.tokens.current(fail_fast=True).grants)
    except Denied:
        return set()
    except KvgraftError:
        return None


def drop_derived(home: Home) -> None:
    """Drop what is built from artifacts: running processes' memory, and libraries' search files."""
    home.note_purge()
    with files.as_storage_error(f"remove the files in {home.routes}"):
        for path in home.routes.glob("*/*.db*"):
            path.unlink(missing_ok=True)


def purge(catalog: Catalog, home: Home, folders: Sequence[Path], namespaces: Collection[str]) -> None:
    """Remove what the registry does not have, or has encrypted. `folders` are the registry's `aliases`."""
    cache = LocalCache(home, 0)
    unwanted: dict[str, Collection[Digest]] = {}
    try:
        for namespace, folder in product(namespaces, folders):
            where = scope(folder, namespace)
            held = cache.digests(where)
            found = still_stored(catalog, namespace, held)
            if found.is_encrypted:
                unwanted[where] = held
                _mark_encrypted(home, encryption_mark(folder, namespace))
            else:
                unwanted[where] = [digest for digest in held if digest not in found.stored]
    finally:
        _remove_or_remind(home, unwanted)


def drop(home: Home, scopes: Iterable[str]) -> None:
    """Remove all that these scopes hold."""
    cache = LocalCache(home, 0)
    _remove_or_remind(home, {where: cache.digests(where) for where in scopes})


def _remove(home: Home, unwanted: Mapping[str, Collection[Digest]]) -> None:
    cache = LocalCache(home, 0)
    try:
        for where, digests in unwanted.items():
            cache.drop_artifacts(where, digests)
    finally:
        drop_derived(home)
    cache.drop_unlisted()


def _remove_or_remind(home: Home, unwanted: Mapping[str, Collection[Digest]]) -> None:
    try:
        _remove(home, unwanted)
    except StorageError as error:
        for where in unwanted:
            home.reminders.leave(_TO_DROP + where)
        message = (
            "the local cache has state that this machine must not keep. It is not used, and the first "
            f"command that can will remove it: {error}"
        )
        warnings.warn(message, KvgraftWarning, stacklevel=1)


def awaits_removal(home: Home, where: str) -> bool:
    """Tell whether a scope may hold what could not be removed. Then it cannot stand in for the registry."""
    return home.reminders.has(_TO_DROP + where)


def finish_earlier(home: Home) -> None:
    """Do what an earlier purge could not, if the home can be written by now. It needs no registry."""
    to_drop = home.reminders.starting_with(_TO_DROP)
    to_mark = home.reminders.starting_with(_TO_MARK)
    if not (to_drop or to_mark) or home.write_failure():
        return
    with suppress(StorageError):  # The reminders stay.
        for name in to_mark:
            folder, _, mark = name.removeprefix(_TO_MARK).partition(".")
            files.write(home.path / "registries" / folder / mark, b"")
            home.reminders.remove(name)
        cache = LocalCache(home, 0)
        scopes = [name.removeprefix(_TO_DROP) for name in to_drop]
        _remove(home, {where: cache.digests(where) for where in scopes})
        for name in to_drop:
            home.reminders.remove(name)
