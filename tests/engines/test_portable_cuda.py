"""NVRTC compiles the portable kernels. It comes with the oldest libraries' torch, and needs no GPU."""

import re
import subprocess

from tests.support import engines
from tests.support.servers import ROOT

COMPILE = """
import sys, types
sys.modules["kvgraft.errors"] = types.SimpleNamespace(KvgraftError=RuntimeError)
for name in ("kvgraft", "kvgraft_worker"):  # Their own imports are not installed there.
    sys.modules[name] = types.ModuleType(name)
sys.modules["kvgraft_worker"].__path__ = ["worker/kvgraft_worker"]
from kvgraft_worker.engines.portable import cuda
for capability in ((7, 5), (9, 0), (12, 0)):
    assert cuda.compiled(capability).startswith(b"\\x7fELF")
print(cuda.compiled((9, 0), "PTX").decode().rstrip("\\0"))
"""


def test_every_operation_in_the_ptx_rounds_to_nearest_and_keeps_subnormals():
    done = subprocess.run([engines.python("oldest"), "-c", COMPILE], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    ptx = done.stdout
    rounding = set(re.findall(r"\b(?:add|sub|mul|mad|fma|div|rcp|sqrt|rsqrt)(?:\.\w+)*\.f(?:32|64)\b", ptx))
    assert {"add.rn.f32", "mul.rn.f32", "fma.rn.f32", "div.rn.f32", "sqrt.rn.f32", "mul.rn.f64"} <= rounding
    assert all(".rn." in operation for operation in rounding) and "fma.rn.f64" not in rounding
    assert not re.search(r"\.ftz|\.approx|\.full|\bw?mma\b|\batom\.", ptx)
