"""The released version, taken from git's history and run with today's dependencies."""

import json
import os
import subprocess
import sys

from tests.support.servers import ROOT, unavailable

COMMIT = "4ca3ec3"
_PACKAGES = ("client", "registry", "worker", "cli", "migrations")


def unpack(folder):
    """Returns the environment in which a Python runs it."""
    packed = subprocess.run(["git", "archive", COMMIT, *_PACKAGES], cwd=ROOT, capture_output=True)
    if packed.returncode:
        unavailable(f"this clone does not have the released commit, {COMMIT}")
    subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join([*(str(folder / name) for name in _PACKAGES), str(ROOT)])}


def run(environment, code):
    """The code prints JSON."""
    check = "import kvgraft.planes\n"  # Only the released version has it.
    done = subprocess.run(
        [sys.executable, "-c", check + code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)
