"""The process: what is set before anything else is imported."""

import gc
import sys


def start() -> None:
    # Importing makes many objects and no garbage, and at the exit nothing needs collecting. Looking for
    # garbage at both would take a third of a quick command's time.
    gc.set_threshold(200_000)
    from kvgraft_cli.main import main

    try:
        main()
    finally:
        if "kvgraft_worker" not in sys.modules:  # An engine's native objects expect to be freed.
            gc.freeze()
