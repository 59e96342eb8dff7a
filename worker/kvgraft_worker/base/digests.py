"""Digests of weights, remembered by the identity of their files."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from kvgraft.base import canonical, files, parallel
from kvgraft.base.digest import Digest
from kvgraft.errors import KvgraftError

_LOCK_SECONDS = 600


def identity(paths: Iterable[Path]) -> list[object]:
    """Changes when a file does: a write can keep the size and forge mtime, but not ctime."""
    statuses = ((path.name, path.stat()) for path in paths)
    return [(ascii(n), s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in statuses]


def remembered(folder: Path, key: object, compute: Callable[[], Digest]) -> Digest:
    path = folder / Digest.of(canonical.encode(key)).hex
    with suppress(KvgraftError):
        return Digest((files.read(path) or b"").decode("latin-1"))
    computed = compute()
    with suppress(KvgraftError):  # It is only a cache.
        files.write(path, computed.encode())
    return computed


def of_files(paths: Sequence[Path], folder: Path) -> Digest:
    """One file's SHA-256, or that of several files' digests. Processes that share `folder` hash them once."""

    def of_file(path: Path) -> Digest:
        def compute() -> Digest:
            with path.open("rb") as file:
                return Digest("sha256:" + hashlib.file_digest(file, "sha256").hexdigest())

        with files.as_storage_error(f"read {path}"):
            return remembered(folder, ["file.v1", identity([path])], compute)

    with ExitStack() as stack:
        with suppress(KvgraftError):  # Without the lock, each process hashes them itself.
            files.make_folder(folder)
            stack.enter_context(files.holding(FileLock(folder / ".lock", mode=0o600), _LOCK_SECONDS))
        found = list(parallel.ordered(of_file, paths, parallel.cores()))
    return found[0] if len(found) == 1 else Digest.of(b"".join(digest.raw for digest in found))
