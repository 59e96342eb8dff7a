"""A registry's history: the changes in its log, and who read what."""

import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from kvgraft.catalog.log import Read
from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput
from kvgraft.formats.checkpoint import verifier_key
from kvgraft.formats.log_format import Body, Entry, hidden, is_hidden
from kvgraft.formats.reference import Reference
from kvgraft.operations.access.keys import PublicKey
from kvgraft.operations.access.signers import Signers


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One change. A field that does not apply to its event is None."""

    index: int
    event: str
    time: datetime
    namespace: str
    actor: str
    artifact: str | None
    key: str | None
    attestation: str | None
    tag: str | None
    """A file's tag that has gone is `name:_file---` and a hash."""
    fingerprint: str | None
    detail: str | None


@dataclass(frozen=True, slots=True)
class LogCheckpoint:
    """The log's size and root, signed. Compare it between machines to detect a split history."""

    note: str
    """A C2SP signed note."""
    size: int
    verifier_key: str


def _entry(entry: Entry, body: Body) -> LogEntry:
    time = datetime.fromtimestamp(body.time, UTC)
    about = body.artifact, body.key, body.attestation, body.tag or None, body.fingerprint, body.detail or None
    return LogEntry(entry.index, entry.leaf.event, time, body.namespace, body.actor, *about)


def _seconds(since: datetime | None, until: datetime | None) -> tuple[float, float]:
    if not all(isinstance(moment, datetime | None) for moment in (since, until)):
        raise InvalidInput("`since` and `until` are datetimes")
    try:
        return since.timestamp() if since else 0, until.timestamp() if until else math.inf
    except (ValueError, OverflowError):
        raise InvalidInput("`since` or `until` is out of range: leave it out to have no bound") from None


class Log:
    """`registry.log`: its history. `artifact` is a tag, or a digest that need not exist any more."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def _scope(self, artifact: str | None, all_namespaces: bool) -> tuple[list[str], tuple[str, ...]]:
        """The namespaces to read, and how the digests that are wanted start."""
        connection, namespace = self._connection, self._connection.namespace
        digests: tuple[str, ...] = ("",)
        if artifact is not None:
            reference = Reference.parse(artifact, namespace)
            namespace, digests = reference.namespace, (reference.digest,)
            if not reference.digest:
                digests = tuple(
                    r.artifact.digest for r in connection.resolver.resolve(artifact, check_tags=False)
                )
        return connection.readable_namespaces() if all_namespaces else [namespace], digests

    def entries(
        self,
        *,
        artifact: str | None = None,
        key: PublicKey | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        all_namespaces: bool = False,
    ) -> list[LogEntry]:
        """Changes, oldest first. The whole tree is checked, so none is forged or left out."""
        start, end = _seconds(since, until)
        signer, log = Signers(self._connection).find(key) if key else None, self._connection.verifier.log
        namespaces, digests = self._scope(artifact, all_namespaces)
        # By index, since a key's end is seen from every namespace.
        found = {
            entry.index: _entry(entry, body)
            for namespace in namespaces
            for entry in log.reader.walk(namespace, log.sync(namespace)[1], 0, [])
            if (body := entry.body) and start <= body.time < end
            if (body.artifact or "").startswith(digests) and signer in (None, body.key)
        }
        with_files = {entry.namespace for entry in found.values() if is_hidden(entry.tag or "")}
        rows = (
            row for namespace in with_files for row in self._connection.catalog.artifacts.listing(namespace)
        )
        spelled: dict[str | None, str] = {hidden(tag): tag for row in rows for tag in row.tags}
        return [replace(entry, tag=spelled.get(entry.tag, entry.tag)) for _, entry in sorted(found.items())]

    def reads(
        self,
        *,
        artifact: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        all_namespaces: bool = False,
    ) -> list[Read]:
        """Who pulled or grafted what. Only admins may ask."""
        start, end = _seconds(since, until)
        namespaces, digests = self._scope(artifact, all_namespaces)
        log = self._connection.catalog.log
        return [
            read for name in namespaces for digest in digests for read in log.reads(name, digest, start, end)
        ]

    def checkpoint(self) -> LogCheckpoint:
        """The log's latest checkpoint, checked against the last one that this machine saw."""
        key, head = self._connection.verifier.log.sync(self._connection.namespace)
        return LogCheckpoint(head.note, head.size, verifier_key(head.origin, key))

    def reset(self) -> None:
        """Forget the log's key, its checkpoint and the tags' counters. Do this only after a restore."""
        self._connection.verifier.log.reset()
