"""A worker's side of learning: one wanted prefix, held under a lease while it is deposited."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from kvgraft.base.background import Periodic
from kvgraft.catalog.learning import LearningCalls, LeasedPrefix, NothingWanted
from kvgraft.connection.connection import Connection
from kvgraft.errors import (
    Denied,
    Erased,
    InvalidInput,
    KvgraftError,
    KvgraftWarning,
    NotFound,
    QuotaExceeded,
    TrustError,
    Unreachable,
)
from kvgraft.formats import fingerprint, schedule
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.core.model_runner import ModelRunner

LEASE_SECONDS = 60


class _Lost(Exception):
    """The prefix was dropped, or another worker has it now."""


class _Lease:
    """A prefix that this worker holds, and whether the registry still says so."""

    def __init__(self, learning: LearningCalls, prefix: LeasedPrefix) -> None:
        self._learning = learning
        self._prefix = prefix
        self._is_held = True

    def require_held(self, done: int, total: int) -> None:
        """Check the lease after a step. Someone may have dropped the prefix because it must not be stored."""
        if done == total:
            self._is_held = self._learning.renew(self._prefix, LEASE_SECONDS)
        if not self._is_held:
            raise _Lost

    def _renew_in_background(self) -> float:
        with suppress(KvgraftError):  # The check after the last step decides.
            self._is_held = self._learning.renew(self._prefix, LEASE_SECONDS)
        return LEASE_SECONDS / 4

    @contextmanager
    def renewed(self) -> Iterator[None]:
        renewer = Periodic("lease", self._renew_in_background)
        renewer.start(LEASE_SECONDS / 4)
        with closing(renewer):
            yield


def _prompt(runner: ModelRunner, prefix: LeasedPrefix) -> Prompt:
    """Unpack a wanted prefix. It is input like any other, and the registry is not taken at its word."""
    lengths = prefix.segment_lengths
    if not all(lengths) or not 0 < len(prefix.packed_tokens) == sum(lengths) * schedule.TOKEN_BYTES:
        raise InvalidInput("its segments do not add up to its tokens")
    tokens = Prompt(schedule.unpack_segments(prefix.packed_tokens, lengths))
    if runner.plan(tokens)[-1].key != prefix.key:
        raise InvalidInput("this engine does not cut its tokens into the steps that were asked for")
    return tokens


def _is_the_prefixs_fault(error: BaseException) -> bool:
    """Tell whether an error is this prefix's alone.

    Otherwise the next prefix would fail too, and none of them should be set aside for it.
    """
    if isinstance(error, QuotaExceeded):
        return True
    return isinstance(error, Exception) and not isinstance(error, Unreachable | Denied | TrustError)


def deposit_next(
    connection: Connection,
    runner: ModelRunner,
    fingerprint_here: Fingerprint,
    deposit: Callable[..., Artifact],
) -> Artifact | None:
    """Deposit one wanted prefix, going on past those that fail. Return None once nothing is left to try."""
    learning = connection.catalog.learning
    while True:
        prefix = learning.lease(connection.namespace, fingerprint_here.digest, LEASE_SECONDS)
        if isinstance(prefix, NothingWanted):
            break
        lease = _Lease(learning, prefix)
        try:
            with lease.renewed():
                artifact = deposit(_prompt(runner, prefix), progress=lease.require_held)
        except _Lost:
            continue
        except Erased:
            with suppress(NotFound):
                learning.drop(prefix.namespace, prefix.key)
        except BaseException as error:
            known = isinstance(error, KvgraftError)
            failure = ""
            if _is_the_prefixs_fault(error):
                failure = str(error) if known else repr(error)
            with suppress(KvgraftError):  # The lease then runs out by itself.
                learning.finish(prefix, failure=failure)
            if not (known and failure):
                raise
            warnings.warn(
                f"the wanted prefix {prefix.key:.19} failed: {failure}", KvgraftWarning, stacklevel=3
            )
        else:
            learning.finish(prefix, artifact=artifact.digest)
            return artifact
    if other := prefix.other_fingerprint:
        difference = fingerprint.summarise_mismatch(fingerprint.parse(other), fingerprint_here)
        warnings.warn(
            f"prefixes are wanted for another fingerprint: {difference}", KvgraftWarning, stacklevel=3
        )
    return None
