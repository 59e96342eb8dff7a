"""Chunks as files in a folder."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kvgraft.base import files
from kvgraft_registry.stores import Listed


class FolderStore:
    direct = keeps_deleted = False

    def __init__(self, folder: Path) -> None:
        files.make_folder(folder)
        self._folder = folder
        self.name = str(folder)

    def put(self, key: str, data: bytes) -> None:
        # No temporary name: nobody reads a key until it has been hashed, and what a kill leaves
        # half written is still under the name by which the collector will remove it.
        path = self._folder / key
        with files.as_storage_error(f"store a chunk in {self._folder}"), suppress(FileExistsError):
            for folder in reversed(path.parents[: key.count("/")]):
                folder.mkdir(mode=0o700, exist_ok=True)
            with path.open("xb") as file:
                try:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                except OSError:
                    path.unlink()
                    raise
            _sync_folder(path.parent)

    def replace(self, key: str, data: bytes) -> None:
        files.write(self._folder / key, data)

    def get(self, key: str, limit: int) -> bytes | None:
        with (
            files.as_storage_error(f"read a chunk in {self._folder}"),
            suppress(FileNotFoundError),
            (self._folder / key).open("rb") as file,
        ):
            return file.read(limit)
        return None

    def size(self, key: str) -> int | None:
        with files.as_storage_error(f"read a chunk in {self._folder}"), suppress(FileNotFoundError):
            return (self._folder / key).stat().st_size
        return None

    def delete(self, keys: Sequence[str]) -> None:
        with files.as_storage_error(f"remove a chunk from {self._folder}"):
            for key in keys:
                (self._folder / key).unlink(missing_ok=True)

    erase = delete

    def list(self, prefix: str, after: str = "") -> Iterator[Listed]:
        folder = self._folder / prefix
        for name in sorted(path.name for path in folder.glob("*")):
            key, path = f"{prefix}/{name}", folder / name
            with suppress(FileNotFoundError):
                if path.is_dir() and f"{key}/" >= after[: len(key) + 1]:
                    yield from self.list(key, after)
                elif key > after and path.is_file():
                    status = path.stat()
                    yield Listed(key, status.st_size, status.st_mtime)

    def read_url(self, key: str, *, local: bool) -> str:
        return str(self._folder / key) if local else ""

    def write_url(self, key: str, size: int) -> tuple[str, dict[str, str]]:
        return "", {}

    def probe(self) -> Sequence[str]:
        key = f".probe-{secrets.token_hex(8)}"
        self.put(key, b"probe")
        self.delete([key])
        return ()


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
