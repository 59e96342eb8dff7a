"""Trouble on a client's side: a full or read-only disk, an older home, a cut cable, and a wrong clock."""

import hashlib
import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.link import Link


class Disk:
    """A small real file system, in the mount namespace of a shell that waits for commands."""

    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        self._shell = subprocess.Popen(
            ["unshare", "--map-root-user", "--mount", "sh"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._mount("-t tmpfs -o size=2m tmpfs")
        self.path = Path(f"/proc/{self._shell.pid}/root{folder}")

    def _mount(self, arguments):
        print(f"mount {arguments} '{self._folder}'; echo $?", file=self._shell.stdin, flush=True)
        assert self._shell.stdout.readline() == "0\n"

    @contextmanager
    def read_only(self):
        self._mount("-o remount,ro")
        yield
        self._mount("-o remount,rw")

    @contextmanager
    def full(self):
        filler = self.path / "filler"
        with suppress(OSError), filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        yield
        filler.unlink()

    def close(self):
        self._shell.communicate()


def make_older(home):
    """Rewrite what a home knows of logs into the files that kvgraft 0.1 kept it in."""

    def encode(value):
        return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()

    stored = json.loads((home / "log_memory.json").read_bytes())["content"]
    for name, position in stored["logs"].items():
        position["format"] = 1
        folder = home / "registries" / name
        (folder / "log.json").write_bytes(encode(position))
        (folder / "followed").rename(folder / "sealed")
    (home / "notices.json").write_bytes(encode(stored["notices"]))
    checksum = hashlib.sha256(encode(stored)).hexdigest()
    (home / "seal.json").write_bytes(encode({"content": stored, "sha256": f"sha256:{checksum}"}))
    for path in home.glob("log_memory.*"):
        path.unlink()


class Cable(Link):
    """A link to a replica, which can be cut and mended."""

    def __init__(self, replica):
        self._open = []
        self._is_cut = False
        super().__init__(int(replica.address.rpartition(":")[2]))
        self.address = f"grpc://127.0.0.1:{self.port}"

    def verify_request(self, request, client_address):
        self._open.append(request)
        return not self._is_cut

    @contextmanager
    def cut(self):
        self._is_cut = True
        for connection in self._open:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        yield
        self._is_cut = False


@contextmanager
def clock_off_by(offset, monotonic=0):
    """Shift this process's time of day by a timedelta, and its monotonic clock by some seconds."""
    wall, steady = time.time, time.monotonic
    with pytest.MonkeyPatch.context() as patch:
        # gRPC's deadlines come from the time of day, and its core keeps the true one.
        patch.setattr("grpc._channel.time", SimpleNamespace(**vars(time)))
        patch.setattr(time, "time", lambda: wall() + offset.total_seconds())
        patch.setattr(time, "monotonic", lambda: steady() + monotonic)
        yield
