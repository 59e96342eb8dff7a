"""Local files that are whole or absent, even after a kill or a full disk."""

import errno
import fcntl
import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import BufferedRandom
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, Timeout

from kvgraft.errors import InvalidInput, StorageError

_DISK_TROUBLE = {errno.ENOSPC: "full", errno.EDQUOT: "full", errno.EROFS: "read-only"}
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257


@contextmanager
def as_storage_error(action: str) -> Iterator[None]:
    """Turn an OSError into `cannot <action>: <cause>`."""
    try:
        yield
    except OSError as error:
        disk = f" (the disk is {_DISK_TROUBLE[error.errno]})" if error.errno in _DISK_TROUBLE else ""
        raise StorageError(f"cannot {action}: {error.strerror or error}{disk}") from error


@contextmanager
def holding(lock: BaseFileLock, seconds: float) -> Iterator[None]:
    """Hold a lock for a block. The wait has a limit, since a process that is stopped keeps its locks."""
    with as_storage_error(f"lock {lock.lock_file}"):
        try:
            lock.acquire(timeout=seconds, poll_interval=0.01)
        except Timeout:
            raise StorageError(f"cannot lock {lock.lock_file}: another process is holding it") from None
    try:
        yield
    finally:
        lock.release()


def _claim(file: BinaryIO, path: Path) -> bool:
    """Lock a file until it is closed. Returns False if somebody else has it, or it has lost that name."""
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.lstat())
    return False


def _open(name: str, flags: int, mode: int = 0o600) -> int:
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)


def remove_if_abandoned(temporary: Path) -> None:
    """Remove a temporary file, unless a live writer has claimed it."""
    with suppress(OSError), open(temporary, "r+b", opener=_open) as left:
        if _claim(left, temporary):
            temporary.unlink()


def _create_temporary(path: Path, mode: int) -> tuple[Path, BufferedRandom]:
    """Create and claim a temporary file beside `path`.

    Its name follows from the target's, so that the next writer finds and removes what a kill has left.
    """
    stem = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    for number in itertools.count():
        temporary = path.parent / f".{stem}.{number}.tmp"
        remove_if_abandoned(temporary)
        with suppress(FileExistsError), ExitStack() as stack:
            file = stack.enter_context(open(temporary, "x+b", opener=partial(_open, mode=mode)))
            if _claim(file, temporary):
                stack.pop_all()
                break
    return temporary, file


@contextmanager
def replacing(path: Path, *, mode: int = 0o600, durable: bool = True) -> Iterator[BufferedRandom]:
    """Write under a temporary name, and rename when the block succeeds."""
    with as_storage_error(f"write {path}"):
        if path.exists() and not path.is_file():
            raise InvalidInput(f"cannot write {path}: it is a folder or a device, not a file")
        temporary, file = _create_temporary(path, mode)
        with file:
            try:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                temporary.replace(path)
            except BaseException:
                with suppress(OSError):
                    temporary.unlink()
                raise


def write(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace a file that only its owner can read, making its folder if need be."""
    make_folder(path.parent)
    with replacing(path, durable=durable) as file:
        file.write(data)


def read(path: Path) -> bytes | None:
    """Return a file's content, or None if there is no such file."""
    with as_storage_error(f"read {path}"):
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None


def make_folder(path: Path) -> None:
    """Make a folder and its missing parents. State reveals its prompt, so each of them is private."""
    with as_storage_error(f"create the folder {path}"):
        try:
            path.mkdir(mode=0o700, exist_ok=True)
        except FileNotFoundError:
            # `parents=True` would give the parents the default mode.
            for folder in reversed([path, *path.parents]):
                if not folder.exists():
                    folder.mkdir(mode=0o700, exist_ok=True)


def expanded(path: str | os.PathLike[str]) -> Path:
    """Return the path with any leading ~ replaced by that home folder."""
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
            file.seek(_TAR_MAGIC_OFFSET)
            return file.read(len(_TAR_MAGIC)) == _TAR_MAGIC
    except (OSError, ValueError):
        return False
