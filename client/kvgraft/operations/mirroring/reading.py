"""Reading a namespace's log for a mirror. A reading is kept, so that the next run reads only what is new."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from kvgraft.connection.connection import Connection
from kvgraft.formats.log_format import Entry
from kvgraft.operations.erasing.mirrored import StandingTombstones
from kvgraft.operations.holdings import Holdings
from kvgraft.operations.mirroring.disuse import Expired
from kvgraft.operations.mirroring.version_order import Versions


@dataclass(slots=True)
class LogContents:
    """What a namespace's log says, as far as it has been read and proven."""

    holdings: Holdings
    tombstones: StandingTombstones = field(default_factory=StandingTombstones)
    versions: Versions = field(default_factory=Versions)
    expired: Expired = field(default_factory=Expired)
    last_signer: tuple[str, str] | None = None
    """The key and name in its latest entry about a signer. Until it has one, a namespace takes any key."""
    size: int = 0
    """How many entries have been read."""
    edge: list[bytes] = field(default_factory=list)
    """The right edge of their Merkle tree, from which the next walk goes on."""
    is_searched_for_damage: bool = False
    """At a destination: whether a run has listed its artifacts to find the damaged ones."""
    settled_at: tuple[object, ...] = ()
    """At a destination: how things stood when a run last left nothing to do."""

    def add(self, entries: Iterable[Entry]) -> None:
        self.holdings.add(self._noting(entries))

    def _noting(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            self.tombstones.add(entry)
            self.versions.add(entry)
            self.expired.add(entry)
            if entry.leaf.event in ("signer-add", "signer-remove") and entry.body:
                self.last_signer = str(entry.body.key), entry.body.detail
            yield entry


_readings: WeakKeyDictionary[Connection, dict[str, LogContents]] = WeakKeyDictionary()


def read_log(connection: Connection, namespace: str) -> LogContents:
    """Bring a connection's reading of a namespace up to date, in place, and return it."""
    log = connection.verifier.log
    kept = _readings.setdefault(connection, {})
    _, head = log.sync(namespace)
    # It is taken out meanwhile: if the walk fails half way, its entries are not proven and must be forgotten.
    reading = kept.pop(namespace, None) or LogContents(Holdings((), namespace))
    reading.add(log.reader.walk(namespace, head, reading.size, reading.edge))
    reading.size = head.size
    kept[namespace] = reading
    return reading
