"""Commands that keep running until they are stopped, and outlast a registry's outages.

They loop on the main thread, so that a signal interrupts their work and an error ends the command.
"""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import tenacity

from kvgraft import Unreachable
from kvgraft.base import backoff
from kvgraft_cli.common import output


def _warn(attempt: tenacity.RetryCallState) -> None:
    if attempt.outcome:
        output.warn(attempt.outcome.exception())


def forever(do_round: Callable[[], float], *, outage_pause: float) -> NoReturn:
    """Do rounds of work, each of which returns the seconds to pause before the next.

    A round that cannot reach a server prints a warning, and is tried again after `outage_pause` seconds.
    """
    outlasting = backoff.retrying(Unreachable, wait=tenacity.wait_fixed(outage_pause), before_sleep=_warn)
    while True:
        time.sleep(outlasting(do_round))


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Make SIGTERM leave the block as an exit with 0, so that its clean-ups run."""

    def leave(*_: object) -> NoReturn:
        raise SystemExit(0)

    earlier = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
