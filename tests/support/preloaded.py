"""Python processes that start at once, as forks of a server that has done their imports.

A fork has the server's hash seed, and has missed any variable that a library reads as it is imported.
So a test of start-up, or of what differs between processes, starts an ordinary process.
"""

import atexit
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_PROGRAM = Path(__file__).with_name("fork_server.py")


class Interpreter:
    """A Python with some modules imported. Its server starts at the first use, and ends with this process."""

    def __init__(self, python, modules, **environment):
        self._python = python
        self._modules = modules
        self._environment = environment
        self._socket = None

    def popen(self, arguments, **options):
        """Start `python ARGUMENTS`, where those are `-m` and a module, or a script, and what follows."""
        if self._socket is None:
            self._socket = self._start_server()
        return Fork(self._socket, arguments, **options)

    def _start_server(self):
        folder = tempfile.TemporaryDirectory(prefix="kvgraft-forks-")
        socket = Path(folder.name, "socket")
        # Whichever test comes first, its settings stay out of the server.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVGRAFT_")}
        server = subprocess.Popen(
            [self._python, "-P", _PROGRAM, "serve", socket, *self._modules],
            env=environment | self._environment,
            cwd=folder.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        atexit.register(folder.cleanup)
        atexit.register(server.communicate)
        assert b"ready\n" in server.stdout, f"{self._python} could not import {self._modules}"
        return socket


class Fork(subprocess.Popen):
    """A stand-in that has the fork's streams and exit code. Signals go to the fork, at `fork_pid`."""

    def __init__(self, socket, arguments, **options):
        ours, theirs = os.pipe()
        command = [sys.executable, "-IS", _PROGRAM, "run", socket, theirs, *arguments]
        with os.fdopen(ours) as pid_pipe:
            with os.fdopen(theirs, "w"):
                super().__init__(list(map(str, command)), pass_fds=[theirs], **options)
            self.fork_pid = int(pid_pipe.read())

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.fork_pid, number)


def pid_of(process):
    """Return the pid of the process that does the work, whether or not it is a fork."""
    return process.fork_pid if isinstance(process, Fork) else process.pid
