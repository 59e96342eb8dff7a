"""The two programs behind tests/support/preloaded.py. They run in any environment, so they need no package.

`serve SOCKET MODULE...` imports the modules, and forks a child for each connection. It ends with its stdin.
`run SOCKET PID_FD ARGUMENT...` stands in for one child. It hands over its streams, folder, environment
and Python arguments, writes the child's pid to PID_FD, and ends as the child does.
"""

import gc
import marshal
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module

STREAMS = (0, 1, 2)
POLL_SECONDS = 0.05


def serve(path, *modules):
    """Return a child's Python arguments, in that child. The server itself exits."""
    gc.disable()
    for module in modules:
        with suppress(ModuleNotFoundError):  # A GPU machine lacks the libraries of buckets and the console.
            import_module(module)
    gc.freeze()  # A child's search for garbage would copy each page that it visits.
    gc.enable()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        print("ready", flush=True)
        connections = {}
        while True:
            ready, _, _ = select.select([sys.stdin, listener], [], [], POLL_SECONDS)
            report_exits(connections)
            if sys.stdin in ready:
                for pid in connections:
                    os.kill(pid, signal.SIGKILL)
                os._exit(0)
            if listener in ready:
                connection, _ = listener.accept()
                pid = os.fork()
                if pid == 0:
                    return take_over(connection)
                connections[pid] = connection


def report_exits(connections):
    """Give the stand-in of each child that has ended its exit code."""
    for pid in list(connections):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            with connections.pop(pid) as connection, suppress(OSError):  # The stand-in may be gone.
                connection.sendall(marshal.dumps(os.waitstatus_to_exitcode(status)))


def take_over(connection):
    """Become the process that a stand-in describes, and return its Python arguments."""
    with connection, connection.makefile("rb") as request:
        _, (*streams, pid_pipe), _, _ = socket.recv_fds(connection, 1, len(STREAMS) + 1)
        folder, environment, leads_session, arguments = marshal.load(request)
    if leads_session:
        os.setsid()
    for stream, given in zip(STREAMS, streams, strict=True):
        os.dup2(given, stream)
        os.close(given)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.write(pid_pipe, b"%d" % os.getpid())
    os.close(pid_pipe)
    return arguments


def run_as_python(first, *others):
    import runpy

    if first == "-m":
        sys.argv = list(others)
        sys.path.insert(0, os.curdir)
        runpy.run_module(others[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *others]
        runpy.run_path(first, run_name="__main__")


def stand_in(path, pid_pipe, *arguments):
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as reply:
        connection.connect(path)
        socket.send_fds(connection, [b"."], [*STREAMS, int(pid_pipe)])
        os.close(int(pid_pipe))
        folder = os.getcwd()  # noqa: PTH109 - pathlib is slow to import.
        leads_session = os.getsid(0) == os.getpid()
        connection.sendall(marshal.dumps((folder, dict(os.environ), leads_session, arguments)))
        code = marshal.load(reply)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        run_as_python(*serve(*sys.argv[2:]))
    else:
        stand_in(*sys.argv[2:])
