"""Releases of vLLM that have no CPU build, run as their own Python over the installed build's kernels.

Such an overlay is an environment that has the release, and takes every other package from `.engines/vllm`.
As a plugin, this module runs any test on one: `pytest -p tests.support.vllm_releases --vllm-release 0.36.0`.
"""

import fcntl
import hashlib
import shutil
import subprocess
import zipfile
from collections.abc import Iterator
from email.parser import HeaderParser
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import engines
from tests.support.servers import ROOT

RELEASES = ("0.33.0", "0.34.0", "0.35.0", "0.36.0")
_ENGINES = (ROOT / ".engines").resolve()
_INSTALLED = _ENGINES / "vllm"
_LARGEST_DATA_FILE = 5 << 20  # Larger files are programs and kernels for a GPU.
_NEED_TRITON = RELEASES[1:]
_NEED_ADAPTED_KERNELS = RELEASES[3:]
_ADAPTERS = Path(__file__).with_name("vllm_older_kernels.py")
_NEW_DEPENDENCIES = ("orjson", "meteorjson")
_COMMAND = """#!{python}
from vllm.entrypoints.cli.main import main

if __name__ == "__main__":
    main()
"""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--vllm-release", choices=RELEASES, help="run vLLM's tests on this release's overlay")


@pytest.fixture(scope="session", autouse=True)
def _chosen_release(pytestconfig: pytest.Config) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as monkeypatch:
        if release := pytestconfig.getoption("--vllm-release"):
            use(release, monkeypatch)
        yield


def use(release: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """Make a release's overlay the vLLM of `tests.support.engines`. It is built on first use."""
    engines.python("vllm")  # Skips the test if there are no kernels to borrow.
    folder = _ENGINES / f"vllm-{release}"
    with (_ENGINES / f"vllm-{release}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp = folder / "installed"
        if not stamp.exists() or stamp.read_text() != _recipe():
            _build(release, folder)
            stamp.write_text(_recipe())
    monkeypatch.setitem(engines._FOLDERS, "vllm", folder.name)


def _recipe() -> str:
    """Return a digest of what builds an overlay, so that it is built again after a change."""
    return hashlib.sha256(Path(__file__).read_bytes() + _ADAPTERS.read_bytes()).hexdigest()


def _build(release: str, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    subprocess.run([_INSTALLED / "bin/python", "-m", "venv", "--without-pip", folder], check=True)
    packages = _site_packages(folder)
    borrowed = str(_site_packages(_INSTALLED))
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({borrowed!r})\n")
    _unpack_release(release, packages)
    metadata = packages / f"vllm-{release}.dist-info/METADATA"
    _install_new_dependencies(metadata, packages)
    for library in Path(borrowed).glob("vllm/*.so"):
        (packages / "vllm" / library.name).symlink_to(library)
    # vLLM chooses its platform by the version in its package's metadata.
    _replace_once(metadata, f"\nVersion: {release}\n", f"\nVersion: {release}+cpu\n")
    if release in _NEED_TRITON:
        _interpret_triton(packages)
    if release in _NEED_ADAPTED_KERNELS:
        _adapt_kernels(packages)
    command = folder / "bin/vllm"
    command.write_text(_COMMAND.format(python=folder / "bin/python"))
    command.chmod(0o755)


def _site_packages(environment: Path) -> Path:
    [folder] = environment.glob("lib/*/site-packages")
    return folder


def _pip(action: str, *arguments: str | Path) -> None:
    options = ["--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([_INSTALLED / "bin/python", "-m", "pip", action, *options, *arguments], check=True)


def _unpack_release(release: str, packages: Path) -> None:
    _pip("download", "--dest", packages, f"vllm=={release}")
    [wheel] = packages.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if ".so" not in Path(member.filename).suffixes and member.file_size <= _LARGEST_DATA_FILE:
                archive.extract(member, packages)
    wheel.unlink()


def _install_new_dependencies(metadata: Path, packages: Path) -> None:
    """Install those that a release's server imports, and the installed release does not need."""
    for requirement in HeaderParser().parsestr(metadata.read_text()).get_all("Requires-Dist", []):
        if Requirement(requirement).name in _NEW_DEPENDENCIES:
            _pip("install", "--target", packages, requirement)


def _interpret_triton(packages: Path) -> None:
    """Run the model runner's Triton kernels in Triton's interpreter, for want of its CPU back end.

    This is the model runner that a GPU has, so it calls a connector's hooks as it does there.
    """
    importing = packages / "vllm/triton_utils/importing.py"
    # Unlike the variable, the knob outlasts a fork that is given another environment.
    enabling = "import triton\ntriton.knobs.runtime.interpret = True\nHAS_TRITON = True"
    _replace_once(importing, "\nif not HAS_TRITON:\n", f"\n{enabling}\nif not HAS_TRITON:\n")
    # Triton reads the variable as it is imported, which torch may do before vLLM does.
    (packages / "interpret_triton.pth").write_text("import os; os.environ['TRITON_INTERPRET'] = '1'\n")


def _adapt_kernels(packages: Path) -> None:
    shutil.copy(_ADAPTERS, packages)
    calls = packages / "vllm/_cpu_ops.py"
    _replace_once(calls, "\nimport torch\n", f"\nimport torch\nimport {_ADAPTERS.stem}\n")
    for kernel in ("mamba_chunk_scan_fwd_cpu", "chunk_gated_delta_rule_cpu"):
        _replace_once(calls, f"torch.ops._C.{kernel}(", f"{_ADAPTERS.stem}.{kernel}(")


def _replace_once(file: Path, old: str, new: str) -> None:
    text = file.read_text()
    assert text.count(old) == 1, f"{file} has {old!r} {text.count(old)} times"
    file.write_text(text.replace(old, new))
