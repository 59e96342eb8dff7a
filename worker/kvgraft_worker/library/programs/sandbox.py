"""Running other people's programs: in bubblewrap, with limits on time, memory and output."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

from kvgraft.base import limits
from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft_worker.library.matching import answers

_OUTPUT_BYTES = limits.MIB
_DISK_BYTES = 64 * limits.MIB
_PROCESSES = 64
_POLL_SECONDS = 0.02
_SYSTEM = (
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/bin",
    "/lib",
    "/lib64",
    "/etc/ld.so.cache",
)
_GIVEN = "/given"
UNREADABLE = "the program ended without a result that can be read"


class Rejected(KvgraftError):
    """A solution did not pass a verifier."""


class Inconclusive(Rejected):
    """A program failed for a reason that may be this machine's: a limit, or a missing module."""


def _visible() -> Iterator[str]:
    """List the paths that a program may see: the system's programs and this Python.

    A prefix is never shown whole, since it may be a home.
    """
    yield from _SYSTEM
    for prefix in dict.fromkeys([sys.base_prefix, os.path.realpath(sys.base_prefix), sys.prefix]):
        yield from (str(Path(prefix, name)) for name in ("bin", "lib", "lib64", "pyvenv.cfg"))


def _whole(digits: str) -> int | str:
    """Parse a whole number. A very long one stays text, since Python converts at most 4,300 digits."""
    return int(digits) if len(digits) <= 4_000 else digits


def answer_of(value: Any) -> str:
    """Turn what a program returned into text. Raises `Rejected` if that is no answer."""
    try:
        answer = answers.written(value)
        answer.encode()
    except (ValueError, RecursionError):
        raise Rejected(UNREADABLE) from None
    if value is None or not answer.strip():
        raise Rejected("solve returned nothing")
    return answer


def _last_line(path: Path) -> str:
    lines = path.read_bytes().decode(errors="replace").strip().splitlines()
    return lines[-1].strip()[:300] if lines else ""


class Sandbox:
    """Where programs run. Without `isolated` the limits still hold, but a program can do all that you can."""

    def __init__(self, *, seconds: float = 10, memory: int = 1 << 30, isolated: bool = True) -> None:
        if not (0 < seconds < math.inf and memory >= 64 * limits.MIB):
            raise InvalidInput("a program needs a time above zero, and at least 64 MiB of memory")
        self._seconds = seconds
        self._memory = memory
        self._isolated = isolated
        self._proven = False

    def require(self) -> None:
        """Raise unless the sandbox works, so that a broken one does not look like a wrong program."""
        if self._proven:
            return
        try:
            self._run({"solution.py": "def solve(): return 1"}, seconds=60)
        except Rejected as error:
            raise KvgraftError(
                f"there is no sandbox to run programs in ({error}): install bubblewrap 0.7 or later, or pass "
                "--no-sandbox to run them with all your rights"
            ) from None
        self._proven = True

    def solve(self, program: str, arguments: Sequence[Any], *, files: Mapping[str, str] | None = None) -> str:
        """Run a program's `solve`, and return its result as text. Raises `Rejected` if it fails.

        `files` has texts by their relative paths. The program runs beside them, and may import them.
        """
        try:
            output = self._run({**(files or {}), "solution.py": program}, arguments=arguments)
        except Rejected:
            self.require()  # Only now, since it would take as long as the program.
            raise
        try:
            value = json.loads(output, parse_int=_whole)
        except (ValueError, RecursionError):
            raise Rejected(UNREADABLE) from None
        return answer_of(value)

    def run(
        self, command: str, files: Mapping[str, str], folder: str | os.PathLike[str] | None = None
    ) -> None:
        """Run a shell command beside `files` and a copy of `folder`. Raises `Rejected` unless it succeeds."""
        self.require()
        self._run(files, command=command, folder=os.path.realpath(folder) if folder else "")

    def _wrapper(self, folder: str) -> list[str]:
        if not (program := shutil.which("bwrap")):
            raise Rejected("bubblewrap is not installed")
        words = [program, "--unshare-all", "--die-with-parent", "--new-session"]
        words += ["--cap-drop", "ALL", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
        words += ["--size", str(_DISK_BYTES), "--tmpfs", "/tmp", "--dir", "/tmp/work", "--chdir", "/tmp/work"]
        words += [word for path in _visible() for word in ("--ro-bind-try", path, path)]
        words += ["--ro-bind", folder, _GIVEN] if folder else []
        return [*words, "--remount-ro", "/dev", "--remount-ro", "/proc", "--remount-ro", "/"]

    def _run(
        self,
        files: Mapping[str, str],
        *,
        arguments: Sequence[Any] = (),
        command: str = "",
        folder: str = "",
        seconds: float = 0,
    ) -> bytes:
        seconds = seconds or self._seconds
        job = {
            "limits": {"RLIMIT_AS": self._memory, "RLIMIT_FSIZE": _DISK_BYTES, "RLIMIT_CORE": 0},
            "files": dict(files),
            "arguments": list(arguments),
            "command": command,
            "folder": _GIVEN if folder and self._isolated else folder,
        }
        runner = resources.files(__package__).joinpath("runner.py").read_text("utf-8")
        environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "LANG": "C.UTF-8"}
        environment |= {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with tempfile.TemporaryDirectory(prefix="kvgraft-run-", ignore_cleanup_errors=True) as scratch:
            given, out, err, work = (Path(scratch, name) for name in ("job", "out", "err", "work"))
            given.write_text(json.dumps(job))
            work.mkdir()
            with given.open("rb") as stdin, out.open("wb") as stdout, err.open("wb") as stderr:
                process = subprocess.Popen(
                    [*(self._wrapper(folder) if self._isolated else ()), sys.executable, "-sBc", runner],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=work,
                    env=environment,
                    start_new_session=True,
                )
            try:
                self._watch(process, seconds, (out, err))
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            if process.returncode:
                said = _last_line(err) or (_last_line(out) if command else "")
                if said.startswith("MemoryError"):
                    raise self._too_large()
                kind = Inconclusive if said.startswith("ModuleNotFoundError") else Rejected
                raise kind(said or f"it ended with status {process.returncode}")
            return out.read_bytes()

    def _too_large(self) -> Rejected:
        return Inconclusive(f"it needs more than {self._memory // limits.MIB:,} MiB of memory")

    def _watch(self, process: "subprocess.Popen[bytes]", seconds: float, outputs: Sequence[Path]) -> None:
        """Poll the limits on all of a program's processes together, since the kernel's are for each one."""
        import psutil

        deadline = time.monotonic() + seconds
        top = psutil.Process(process.pid)
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            if sum(path.stat().st_size for path in outputs) > _OUTPUT_BYTES:
                raise Rejected(f"it wrote more than {_OUTPUT_BYTES // limits.MIB} MiB of output")
            if process.returncode is not None:
                return
            if time.monotonic() > deadline:
                raise Inconclusive(f"it ran for more than {seconds:g} s")
            with suppress(psutil.Error):
                family = top.children(recursive=True)
                if len(family) > _PROCESSES:
                    raise Rejected(f"it started more than {_PROCESSES} processes")
                if sum(member.memory_info().rss for member in family) > self._memory:
                    raise self._too_large()
