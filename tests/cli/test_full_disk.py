"""A home that is full or read-only, on a real file system in a mount namespace of its own."""

import os
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

import kvgraft
from kvgraft_cli import main
from tests.support import servers


def fill(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


def make_read_only(disk):
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)


def _inside(trouble, address):
    from kvgraft_worker import Worker
    from tests.support.artifacts import put
    from tests.support.models import STEP, assert_exact, forget, ids, tiny

    disk, prompt, model = Path("disk"), [ids(400), ids(7, seed=1)], tiny()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
    with kvgraft.connect(address or None) as registry:
        Worker.from_transformers(model, registry=registry, step=STEP).deposit(prompt[:1], "doc")
        put(registry, range(40), "large", row=250_000)
        registry.keys.trust((leaked := kvgraft.Keys("elsewhere").own()).pem)
    if address:  # News that this home has no room to write down.
        with kvgraft.connect(address, home="elsewhere") as theirs:
            Worker.from_transformers(model, registry=theirs, step=STEP).deposit(prompt)
            theirs.signers.revoke(leaked.key)
    {"full": fill, "read-only": make_read_only}[trouble](disk)

    warnings.simplefilter("ignore", kvgraft.KvgraftWarning)
    with kvgraft.connect(address or None) as registry:
        worker = Worker.from_transformers(model, registry=registry, step=STEP)
        for _ in range(2):
            assert_exact(worker.prefill([*prompt, [5]]), model, [*prompt, [5]], grafted=400)
            forget(worker)
        assert_exact(worker.prefill(prompt[1:], context="doc"), model, prompt, grafted=400)
        with pytest.raises(kvgraft.StorageError, match=f"disk .*{trouble}"):
            registry.pull("large") if address else worker.deposit([ids(500, seed=2)])
    assert main.run(["ls"]) == main.run(["verify", "doc"]) == 0
    assert [check.status for check in kvgraft.doctor(address or None) if check.name == "disk"] == ["failed"]
    writable = address or trouble == "full"
    assert [main.run(["rm", "large"]), main.run(["gc"])] == ([0, 0] if writable else [1, 1])
    if trouble == "full" and not address:
        assert os.statvfs(disk).f_bavail * 4096 > 9_000_000 and main.run(["audit"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "shared", [False, pytest.param(True, marks=pytest.mark.long)], ids=["embedded", "shared"]
)
@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_grafts_go_on_and_space_can_be_freed(serve, tmp_path, trouble, shared):
    (tmp_path / "disk").mkdir()
    address = serve("--no-auth").address if shared else ""
    environment = {"KVGRAFT_HOME": "disk/home", "KVGRAFT_REGISTRY": address, "PYTHONPATH": str(servers.ROOT)}
    done = subprocess.run(
        ["unshare", "--map-root-user", "--mount", sys.executable, __file__, trouble, address],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert all("disk" in line for line in done.stderr.splitlines() if line.startswith("error:"))


if __name__ == "__main__":
    _inside(*sys.argv[1:])
