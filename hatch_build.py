"""Compiles the kernel that moves and hashes chunks, and the kernels of portable arithmetic.

Without a C compiler the wheel is pure Python: transfers are slower, and portable arithmetic is refused.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PORTABLE = "worker/kvgraft_worker/engines/portable"


@dataclass(frozen=True)
class Library:
    """A shared library to compile. If that fails, the reason is installed as the file `failure`."""

    path: str
    failure: str
    sources: str
    options: tuple[str, ...]
    without_it: str


LIBRARIES = (
    Library(
        "client/kvgraft/_kernel.abi3.so",
        "client/kvgraft/_kernel.failed",
        "client/native/kernel.c",
        ("-O3", "-I", sysconfig.get_paths()["include"]),
        "transfers will be slower",
    ),
    Library(
        f"{_PORTABLE}/_kernels.so",
        f"{_PORTABLE}/_kernels.failed",
        f"{_PORTABLE}/native/*.c",
        # A compiler that fused a multiply and an add of its own accord would change the bits.
        ("-O2", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"),
        "portable arithmetic will be refused",
    ),
)


def compile_library(root: Path, library: Library) -> str | None:
    """Compile a library into its place, and return why that failed, if it did."""
    if os.name != "posix" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "it needs Linux or macOS, and a Python with the GIL"
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), "-fPIC", *library.options]
    linking = ["-shared", "-lm", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
    # Renamed into place, since a running process may have the old one mapped.
    fresh = root / f"{library.path}.{os.getpid()}.so"

    def run(*arguments: str | Path) -> None:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, errors="replace")

    try:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            objects = {source: Path(folder, f"{source.stem}.o") for source in root.glob(library.sources)}
            list(pool.map(lambda source: run("-c", source, "-o", objects[source]), objects))
            run(*sorted(objects.values()), *linking, "-o", fresh)
        fresh.replace(root / library.path)
    except subprocess.CalledProcessError as error:
        said = [line for line in error.stderr.splitlines() if "error" in line.lower()]
        return f"{compiler[0]} failed: {said[0] if said else error.returncode}"
    except OSError as error:
        return f"{compiler[0]} did not run: {error.strerror}"
    return None


class KernelHook(BuildHookInterface):  # type: ignore[type-arg]
    """Compiles the native libraries during a build, or records why it could not."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for library in LIBRARIES:
            failure = compile_library(Path(self.root), library)
            if failure:
                # pip hides a build's output, so the reason is also installed, for kvgraft to show.
                name = Path(library.path).name
                self.app.display_warning(f"{name} was not compiled, so {library.without_it}: {failure}")
                Path(self.root, library.failure).write_text(failure)
            if version == "editable":
                continue
            shipped = library.failure if failure else library.path
            build_data["force_include"][shipped] = shipped.partition("/")[2]
            if not failure:
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
