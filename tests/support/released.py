"""The released version, installed from git's history and run with today's dependencies."""

import json
import os
import subprocess
import sys

from tests.support.servers import ROOT, unavailable

COMMIT = "4ca3ec3"


def install(folder):
    """Returns the environment in which a Python runs it."""
    source, site = folder / "source", folder / "site"
    source.mkdir()
    packed = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if packed.returncode:
        unavailable(f"this clone does not have the released commit, {COMMIT}")
    subprocess.run(["tar", "-x", "-C", source], input=packed.stdout, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source]
    subprocess.run(pip, check=True, capture_output=True)
    # The source is on the path too, for the tests' helpers of that time.
    return {"PYTHONPATH": os.pathsep.join([str(site), str(source)])}


def run(environment, code):
    """The code prints JSON."""
    check = "import kvgraft.planes\n"  # Only the released version has it.
    done = subprocess.run(
        [sys.executable, "-c", check + code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)
