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
    """One change in the log. A field that does not apply to its event is None."""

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
    return LogEntry(
        index=entry.index,
        event=entry.leaf.event,
        time=datetime.fromtimestamp(body.time, UTC),
        namespace=body.namespace,
        actor=body.actor,
        artifact=body.artifact,
        key=body.key,
        attestation=body.attestation,
        tag=body.tag or None,
        fingerprint=body.fingerprint,
        detail=body.detail or None,
    )


def _seconds(since: datetime | None, until: datetime | None) -> tuple[float, float]:
    if not all(isinstance(moment, datetime | None) for moment in (since, until)):
        raise InvalidInput("`since` and `until` are datetimes")
    try:
        start = since.timestamp() if since else 0
        end = until.timestamp() if until else math.inf
    except (ValueError, OverflowError):
        raise InvalidInput("`since` or `until` is out of range: leave it out to have no bound") from None
    return start, end


class Log:
    """`registry.log`: the registry's history. `artifact` is a tag, or a digest that may be gone."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._catalog = connection.catalog
        self._log = connection.verifier.log

    def _scope(self, artifact: str | None, all_namespaces: bool) -> tuple[list[str], tuple[str, ...]]:
        """Return the namespaces to read, and the starts of the digests that are wanted."""
        namespace = self._connection.namespace
        digests: tuple[str, ...] = ("",)
        if artifact is not None:
            reference = Reference.parse(artifact, namespace)
            namespace = reference.namespace
            if reference.digest:
                digests = (reference.digest,)
            else:
                found = self._connection.resolver.resolve(artifact, check_tags=False)
                digests = tuple(resolved.artifact.digest for resolved in found)
        namespaces = self._connection.readable_namespaces() if all_namespaces else [namespace]
        return namespaces, digests

    def entries(
        self,
        *,
        artifact: str | None = None,
        key: PublicKey | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        all_namespaces: bool = False,
    ) -> list[LogEntry]:
        """List the changes, oldest first. The whole tree is checked, so none is forged or left out."""
        start, end = _seconds(since, until)
        signer = Signers(self._connection).find(key) if key else None
        namespaces, digests = self._scope(artifact, all_namespaces)
        found: dict[int, LogEntry] = {}  # By index, since a key's end is seen from every namespace.
        for namespace in namespaces:
            _, head = self._log.sync(namespace)
            for entry in self._log.reader.walk(namespace, head, 0, []):
                body = entry.body
                if not (body and start <= body.time < end):
                    continue
                if (body.artifact or "").startswith(digests) and signer in (None, body.key):
                    found[entry.index] = _entry(entry, body)
        return self._with_plain_tags([found[index] for index in sorted(found)])

    def _with_plain_tags(self, entries: list[LogEntry]) -> list[LogEntry]:
        """Spell out the files' tags, which the log hides, where an artifact still has them."""
        with_files = {entry.namespace for entry in entries if is_hidden(entry.tag or "")}
        rows = (row for namespace in with_files for row in self._catalog.artifacts.listing(namespace))
        spellings: dict[str | None, str] = {hidden(tag): tag for row in rows for tag in row.tags}
        return [replace(entry, tag=spellings.get(entry.tag, entry.tag)) for entry in entries]

    def reads(
        self,
        *,
        artifact: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        all_namespaces: bool = False,
    ) -> list[Read]:
        """List who pulled or grafted what. Only admins may ask."""
        start, end = _seconds(since, until)
        namespaces, digests = self._scope(artifact, all_namespaces)
        log = self._catalog.log
        return [
            read for name in namespaces for digest in digests for read in log.reads(name, digest, start, end)
        ]

    def checkpoint(self) -> LogCheckpoint:
        """Return the log's latest checkpoint, checked against the last one that this machine saw."""
        key, head = self._log.sync(self._connection.namespace)
        return LogCheckpoint(head.note, head.size, verifier_key(head.origin, key))

    def reset(self) -> None:
        """Forget the log's key, its checkpoint and the tags' counters. Do this only after a restore."""
        self._log.reset()
