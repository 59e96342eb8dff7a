"""Counting a process's hits, misses and prompt tokens, and reporting them from another thread."""

import atexit
import os
import secrets
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakSet

from kvgraft.base import limits
from kvgraft.connection.misses import MissReason
from kvgraft.connection.outage import Outage
from kvgraft.errors import KvgraftError, Unreachable
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.rpc.service import Service
from kvgraft.v1 import registry_pb2 as pb

_REPORT_SECONDS = 60
_MOST_UNSENT = 1440
_LONGEST_MICROSECONDS = 3600 * 10**6

_open: "WeakSet[Tally]" = WeakSet()


@atexit.register
def _close_all() -> None:
    for tally in list(_open):
        tally.close()


def microseconds_for(artifact: Artifact, tokens: int) -> int:
    """At the pace of its quickest deposit, so that savings are not overstated."""
    timed = [
        d.claim
        for d in artifact.claims(Deposit)
        if min(d.claim.computed_tokens, d.claim.computed_microseconds) > 0
    ]
    quickest = min((tokens * d.computed_microseconds // d.computed_tokens for d in timed), default=0)
    return min(quickest, _LONGEST_MICROSECONDS)


@dataclass(slots=True)
class _Counts:
    """What one namespace has yet to be told, by fingerprint and artifact, and for uses by result."""

    uses: dict[tuple[str, str, str], pb.Use] = field(default_factory=dict)
    prompts: dict[tuple[str, str], pb.PromptTokens] = field(default_factory=dict)

    def reports(self, namespace: str) -> Iterator[pb.ReportUseRequest]:
        uses = list(self.uses.values())
        prompts = list(self.prompts.values())
        for at in range(0, max(len(uses), len(prompts)), limits.BATCH):
            batch = slice(at, at + limits.BATCH)
            yield pb.ReportUseRequest(
                namespace=namespace, id=secrets.token_hex(16), uses=uses[batch], prompts=prompts[batch]
            )


class Tally:
    def __init__(self, service: Service, outage: Outage[MissReason], *, enabled: bool) -> None:
        self._service, self._outage, self._enabled = service, outage, enabled
        self._process = os.getpid()
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._counts: dict[str, _Counts] = {}
        self._unsent: deque[pb.ReportUseRequest] = deque(maxlen=_MOST_UNSENT)
        self._timer: threading.Timer | None = None

    def hit(self, namespace: str, fingerprint: str, artifact: Artifact | None, tokens: int) -> None:
        """With no artifact, the steps were the process's own."""
        saved = microseconds_for(artifact, tokens) if artifact else 0
        self._add(namespace, (fingerprint, artifact.digest if artifact else "", "hit"), tokens, saved)

    def miss(self, namespace: str, fingerprint: str, reason: MissReason) -> None:
        self._add(namespace, (fingerprint, "", reason.kind), 0, 0)

    def prompt(
        self,
        namespace: str,
        fingerprint: str,
        artifact: Artifact | None,
        *,
        total: int,
        from_memory: int,
        from_registry: int,
    ) -> None:
        """Count the tokens of a prompt that was run. Those that came from neither place were computed."""
        digest = artifact.digest if artifact else ""
        with self._lock:
            if self._enabled:
                prompts = self._counts.setdefault(namespace, _Counts()).prompts
                new = pb.PromptTokens(fingerprint=fingerprint, artifact=digest)
                tokens = prompts.setdefault((fingerprint, digest), new)
                tokens.total += total
                tokens.from_memory += from_memory
                tokens.from_registry += from_registry
                self._send_later()

    def _add(self, namespace: str, key: tuple[str, str, str], tokens: int, microseconds: int) -> None:
        with self._lock:
            if self._enabled:
                new = pb.Use(fingerprint=key[0], artifact=key[1], result=key[2])
                use = self._counts.setdefault(namespace, _Counts()).uses.setdefault(key, new)
                use.requests += 1
                use.tokens += tokens
                use.microseconds += microseconds
                self._send_later()

    def _send_later(self) -> None:
        if self._enabled and not self._timer:
            _open.add(self)
            self._timer = threading.Timer(_REPORT_SECONDS, self.send)
            self._timer.daemon = True
            self._timer.start()

    def send(self) -> None:
        """A report that may not have arrived is sent again later, under the same id."""
        if os.getpid() != self._process:  # The counts are the parent's to send.
            return
        with self._sending:
            with self._lock:
                if self._timer:
                    self._timer.cancel()
                counts, self._counts, self._timer = self._counts, {}, None
            for namespace, counted in counts.items():
                self._unsent.extend(counted.reports(namespace))
            with suppress(Unreachable, ValueError):  # gRPC raises ValueError once its channel is closed.
                while self._unsent and not self._outage.is_on:
                    self._send_first()
            if self._unsent:
                with self._lock:
                    self._send_later()

    def _send_first(self) -> None:
        try:
            self._service.call(self._unsent[0], pb.ReportUseResponse, fail_fast=True)
        except Unreachable:
            raise
        except KvgraftError:
            pass  # An earlier release, or a full disk: a count must never trouble a graft.
        self._unsent.popleft()

    def close(self) -> None:
        self._enabled = False
        self.send()
        _open.discard(self)
