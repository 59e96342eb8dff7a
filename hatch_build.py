"""Compiles the codec's kernel where there is a C compiler. Without one, the wheel is pure Python."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCE = "client/kvgraft/_planes.c"
_LIBRARY = "client/kvgraft/_planes.abi3.so"


class KernelHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if os.name != "posix" or sysconfig.get_config_var("Py_GIL_DISABLED") or not self._compile():
            self.app.display_warning("the codec's kernel was not compiled: kvgraft will decode with numpy")
        elif version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
            build_data["force_include"][_LIBRARY] = "kvgraft/" + Path(_LIBRARY).name

    def _compile(self) -> bool:
        command = [*shlex.split(os.environ.get("CC") or "cc"), "-O3", "-shared", "-fPIC"]
        command += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        # Renamed into place, since a running process may have the old one mapped.
        fresh = Path(self.root, f"{_LIBRARY}.{os.getpid()}.so")
        command += ["-I", sysconfig.get_paths()["include"], _SOURCE, "-o", str(fresh)]
        try:
            subprocess.run(command, cwd=self.root, check=True, capture_output=True)
            fresh.replace(Path(self.root, _LIBRARY))
        except (OSError, subprocess.CalledProcessError):
            return False
        return True
