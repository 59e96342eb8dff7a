"""The process: what is set once, around `main.run`."""

import gc
import sys

from kvgraft_cli.common import environment


def start() -> None:
    # Importing makes many objects and no garbage, and at the exit nothing needs collecting. Looking for
    # garbage at both would take a third of a quick command's time.
    gc.set_threshold(200_000)
    from kvgraft_cli import main

    environment.quieten_grpc()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    code = main.run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)


if __name__ == "__main__":
    start()
