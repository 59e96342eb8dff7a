"""Local files that are whole or absent, even after a kill or a full disk."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedRandom
from pathlib import Path

from kvgraft.errors import InvalidInput, StorageError


@contextmanager
def as_storage_error(action: str) -> Iterator[None]:
    """Turn an OSError into `cannot <action>: <cause>`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {action}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path, *, mode: int = 0o600, durable: bool = True) -> Iterator[BufferedRandom]:
    """Write under a temporary name, and rename when the block succeeds."""
    temporary = path.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        with as_storage_error(f"write {path}"):
            if path.exists() and not path.is_file():
                raise InvalidInput(f"cannot write {path}: it is a folder or a device, not a file")
            with open(temporary, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace a file that only its owner can read, making its folder if need be."""
    make_folder(path.parent)
    with replacing(path, durable=durable) as file:
        file.write(data)


def read(path: Path) -> bytes | None:
    """A file's content, or None if there is no such file."""
    with as_storage_error(f"read {path}"):
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None


def make_folder(path: Path) -> None:
    # State reveals its prompt, so folders are private.
    with as_storage_error(f"create the folder {path}"):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)


def expanded(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InvalidInput(f"there is no home folder for the ~ in {path}") from None


def is_archive(target: object) -> bool:
    """Whether an argument that may be a reference or an archive is an archive."""
    if not isinstance(target, str):
        return isinstance(target, os.PathLike)
    if target.lower().endswith(".kvg"):
        return True
    try:
        if not Path(target).is_file():
            return False
        with Path(target).open("rb") as file:
            return file.read(262)[257:262] == b"ustar"
    except (OSError, ValueError):
        return False
