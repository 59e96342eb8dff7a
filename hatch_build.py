"""Compiles the kernel that moves and hashes chunks. Without a C compiler, the wheel is pure Python."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCE = "client/native/kernel.c"
_LIBRARY = "client/kvgraft/_kernel.abi3.so"
_FAILURE = "client/kvgraft/_kernel.failed"


class KernelHook(BuildHookInterface):  # type: ignore[type-arg]
    """Compiles the native kernel during a build, or records why it could not."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if failure := self._compile():
            # pip hides a build's output, so the reason is also installed, for `kvgraft doctor` to show.
            self.app.display_warning(f"the kernel was not compiled, so transfers will be slower: {failure}")
            Path(self.root, _FAILURE).write_text(failure)
            if version != "editable":
                build_data["force_include"][_FAILURE] = "kvgraft/" + Path(_FAILURE).name
        elif version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
            build_data["force_include"][_LIBRARY] = "kvgraft/" + Path(_LIBRARY).name

    def _compile(self) -> str | None:
        """Returns why it failed."""
        if os.name != "posix" or sysconfig.get_config_var("Py_GIL_DISABLED"):
            return "it needs Linux or macOS, and a Python with the GIL"
        command = [*shlex.split(os.environ.get("CC") or "cc"), "-O3", "-shared", "-fPIC"]
        command += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        # Renamed into place, since a running process may have the old one mapped.
        fresh = Path(self.root, f"{_LIBRARY}.{os.getpid()}.so")
        command += ["-I", sysconfig.get_paths()["include"], _SOURCE, "-o", str(fresh)]
        try:
            subprocess.run(command, cwd=self.root, check=True, capture_output=True, errors="replace")
            fresh.replace(Path(self.root, _LIBRARY))
        except subprocess.CalledProcessError as error:
            said = [line for line in error.stderr.splitlines() if "error" in line.lower()]
            return f"{command[0]} failed: {said[0] if said else error.returncode}"
        except OSError as error:
            return f"{command[0]} did not run: {error.strerror}"
        return None
