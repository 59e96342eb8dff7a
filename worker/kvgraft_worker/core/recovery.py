"""The probes that end an outage. Each repeats what failed, and passes if that is now worth its time."""

import time
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import Any

from kvgraft.base import background
from kvgraft.formats.manifest import Chunk
from kvgraft.transfer.source import ChunkSource

_LONGEST_PROBE_SECONDS = 15


def lookup_is_quick(
    lookup: Callable[[], object], seconds: float, after: Sequence[futures.Future[Any]] = ()
) -> bool:
    """Return whether a lookup takes less than `seconds`. It starts once those in `after` have ended."""
    futures.wait(after)  # The late one may only be reading a long log, which is not worth starting twice.
    started = time.monotonic()
    lookup()
    return time.monotonic() - started < seconds


def transfer_keeps_up(source: ChunkSource, chunks: Sequence[Chunk], seconds: float, worth: float) -> bool:
    """Return whether chunks arrive within `seconds`, or faster than computing them, which takes `worth`.

    Those that arrive stay in the local cache, so a link that is too slow still gains some at each probe.
    """
    wanted = [chunk for chunk in chunks if not source.is_near(chunk)]
    started = time.monotonic()
    arrived_bytes = 0
    source.expect(wanted)
    # One goes first, so that a server that hangs is asked for little.
    batches = [wanted[:1]]
    batches += [wanted[start : start + source.threads] for start in range(1, len(wanted), source.threads)]
    try:
        for batch in batches:
            reads = {background.start(partial(source.check, chunk), "probe"): chunk for chunk in batch}
            done, late = futures.wait(reads, max(started + _LONGEST_PROBE_SECONDS - time.monotonic(), 0))
            for read in done:
                read.result()
                arrived_bytes += reads[read].size
            spent = time.monotonic() - started
            if late or spent > seconds:
                seconds_saved = worth * arrived_bytes / sum(chunk.size for chunk in chunks)
                return seconds_saved >= spent
        return True
    finally:
        source.abandon()
