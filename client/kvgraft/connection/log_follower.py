"""Following a registry's log: pinning its key, demanding consistency, and learning what is withdrawn."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kvgraft.base import canonical, files
from kvgraft.base.digest import Digest
from kvgraft.catalog import Catalog
from kvgraft.catalog.log import RawEntry
from kvgraft.config import clock
from kvgraft.config.clock import Moment, age_of
from kvgraft.config.home import Home
from kvgraft.config.log_memory import Cursor, Known, Position
from kvgraft.config.readings import Reading, Readings
from kvgraft.connection import purging
from kvgraft.connection.watch import LEASE_SECONDS
from kvgraft.errors import (
    IntegrityError,
    InvalidInput,
    KvgraftError,
    KvgraftWarning,
    StorageError,
    TrustError,
    Unreachable,
)
from kvgraft.formats import checkpoint, log_format, merkle
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.checkpoint import Checkpoint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.log_format import Entry, Inclusion, Receipt
from kvgraft.trust.notices import Notices

POLL_SECONDS = 30
_WATCHED_POLL_SECONDS = 600
# With more unread entries than this, only the notices are read. A reader that keeps up checks every leaf.
_LONGEST_FIRST_WALK, _LONGEST_WALK = 100, 5000

_IF_RESTORED = "if its operator confirms a restore or a new registry, run `kvgraft audit --reset`"
IF_PIN_LOST = (
    "compare the log's key that `kvgraft key sync` shows with an admin's, and run `kvgraft audit --reset`"
)


class Offered(NamedTuple):
    """A registry's answer to a request for its checkpoint."""

    log_key: KeyId
    head: Checkpoint
    consistency: list[bytes]
    registry_time: float


def is_pinned(home: Home, inclusion: Inclusion) -> bool:
    """Whether a receipt is from a log that this machine follows. Raises if it shows another history."""
    for position in home.logs.named_positions().values():
        if position.log_key == inclusion.log_key:
            known = position.head()
            if known.size == inclusion.checkpoint.size and known.root != inclusion.checkpoint.root:
                raise IntegrityError(
                    f"the log {known.origin} has shown two histories of {known.size} entries"
                )
            return True
    return False


class LogFollower:
    """One registry's log, as this process follows it: when each namespace was read, and what is due."""

    def __init__(self, catalog: Catalog, home: Home, folder: Path) -> None:
        self._catalog = catalog
        self._home, self._memory = home, home.logs
        self._folder = folder
        self._readings = Readings(folder)
        self._tried_at: dict[str, Moment] = {}
        self._offline: set[str] = set()
        """The namespaces in which the last try to read the log failed."""
        self._told: dict[str, tuple[int, Moment | None]] = {}
        self._notices_told: Counter[str] = Counter()
        self._notices_read: Counter[str] = Counter()
        self._notices_tried: Counter[str] = Counter()
        # The chain of notices where this process last stopped reading.
        self._chain: tuple[int, Digest | None] = 0, None

    def told(self, namespace: str, size: int, notices: bool, leased_at: Moment | None) -> None:
        """What a watch has heard. It decides only when the log is read."""
        self._told[namespace] = size, leased_at
        self._notices_told[namespace] += notices

    def known(self) -> Known:
        return self._memory.known(self._folder.name)

    def registry_now(self, namespace: str, known: Known) -> float:
        """The least that the registry's clock says by now, or zero if that is unknown."""
        return self._readings.registry_now(namespace, known.cursor(namespace).read_at)

    def unrecorded(self, namespace: str, known: Known) -> str:
        """Why another process may have read a notice here that the home does not have. Empty if none can."""
        if failure := self._home.write_failure():
            return f"this home cannot record notices ({failure})"
        for each in self._memory.unrecorded():
            if each.registry == self._folder.name and each.index >= known.cursor(namespace).size:
                return "this home once could not record a notice"
        return ""

    def doubt(self, namespace: str, known: Known) -> str:
        """Why a notice that this home has heard may not be known here. Empty if all of them are."""
        if damage := known.damage_in(namespace):
            return damage
        return self.unrecorded(namespace, known) if namespace in self._offline else ""

    def keep_current(self, namespace: str, longest_offline: timedelta | None) -> None:
        """Read the log if that is due. Without a registry, go on for as long as the policy allows."""
        known = self.known()
        age = self._readings.own_age(namespace)
        notices = self._notices_told[namespace]
        size, leased_at = self._told.get(namespace, (0, None))
        watched = age_of(leased_at) < LEASE_SECONDS
        unread = notices > self._notices_read[namespace]
        quiet = size == known.cursor(namespace).size or age < _WATCHED_POLL_SECONDS
        excused = watched and quiet and longest_offline is None
        due = age_of(self._tried_at.get(namespace)) >= POLL_SECONDS and not excused
        longest = longest_offline.total_seconds() if longest_offline is not None else None
        overdue = longest is not None and age >= longest and self._age(namespace, known) >= longest
        news = unread and (watched or notices > self._notices_tried[namespace])
        if not (self._catalog.is_embedded or due or overdue or news or self.doubt(namespace, known)):
            return
        try:
            self.sync(namespace, fail_fast=True)
        except Unreachable as error:
            self._tried_at[namespace] = Moment.now()
            self._notices_tried[namespace] = notices
            if unread and watched:  # The registry is there, and has said that something is withdrawn.
                raise
            self.continue_offline(namespace, longest_offline, error)
            return
        self._notices_read[namespace] = notices

    def _age(self, namespace: str, known: Known) -> float:
        return self._readings.age(namespace, known.cursor(namespace).read_at)

    def continue_offline(
        self, namespace: str, longest_offline: timedelta | None, error: KvgraftError
    ) -> None:
        """Say how old our knowledge of the log is, and refuse if the policy bounds that."""
        self._offline.add(namespace)
        known = self.known()
        age = self._age(namespace, known)
        if age < math.inf:
            said = f"the last checkpoint of {self._catalog.address} is {timedelta(seconds=int(age))} old"
        elif known.cursor(namespace).read_at:
            said = f"the last checkpoint of {self._catalog.address} is dated in the future, of unknown age"
        else:
            said = f"the log of {self._catalog.address} has never been read"
        if longest_offline is not None and age >= longest_offline.total_seconds():
            # The next call must not pass for one between two polls.
            self._tried_at.pop(namespace, None)
            raise TrustError(
                f"{said}, which the policy's max_checkpoint_age does not allow, and {error}"
            ) from None
        warnings.warn(f"{said}, so later revocations are not known here", KvgraftWarning, stacklevel=1)

    def offered(self, namespace: str, known: int = 0, *, fail_fast: bool = False) -> Offered:
        """What the registry says of its log. Nothing is pinned."""
        reply = self._catalog.log.checkpoint(namespace, known, fail_fast=fail_fast)
        try:
            key = KeyId(reply.log_key)
        except InvalidInput:
            raise IntegrityError(f"the registry {self._catalog.address} gave a malformed log key") from None
        registry_time = reply.registry_time if math.isfinite(reply.registry_time) else 0
        return Offered(key, checkpoint.verify(reply.note, key), list(reply.consistency), registry_time)

    def sync(self, namespace: str, *, fail_fast: bool = False) -> tuple[KeyId, Checkpoint]:
        """Advance to the registry's checkpoint. The first one that is seen pins the log's key."""
        purging.finish_earlier(self._home)
        cursor = Cursor()
        last_notice = None
        # No lock is held across the network. A reading that another process overtook goes on from where it
        # is, so the two can never each accept another continuation.
        while True:
            known = self.known()
            if known.pin_lost and not self._catalog.is_embedded:
                raise IntegrityError(f"{known.damage}, and with it the log's pinned key: {IF_PIN_LOST}")
            start = max(known.cursor(namespace), cursor, key=lambda found: found.size)
            key, head, _, registry_time = self._next_checkpoint(known.position, namespace, fail_fast)
            reading = Reading(Moment.now(), registry_time)
            entries, edge = self._read_notices(namespace, head, start, fail_fast)
            news = Notices.in_log(key, [entry for entry in entries if entry.body])
            last_notice = entries[-1].index if entries else last_notice
            self._purge(key, namespace, entries)  # Before the place is saved, so that a kill cannot skip it.
            cursor = Cursor(head.size, tuple(edge), int(reading.at.wall))
            if self._has_lately_saved(known, namespace, head):
                break
            position = Position(1, key, head.note, {namespace: cursor})
            if self._memory.advance(self._folder.name, known, position, news):
                if not self._catalog.is_embedded:
                    self._readings.save(namespace, reading)
                break
        self._memory.settle(self._folder.name, namespace, head.size, last_notice)
        if known.damage:
            warnings.warn(f"{known.damage}, so the log was read again", KvgraftWarning, stacklevel=1)
        self._readings.note(namespace, reading)
        self._tried_at[namespace] = Moment.now()
        self._offline.discard(namespace)
        return key, head

    def _has_lately_saved(self, known: Known, namespace: str, head: Checkpoint) -> bool:
        """Whether saving a reading up to `head` would add nothing."""
        before = known.cursor(namespace)
        if not known.position or known.damage or head.size != before.size or not before.read_at:
            return False
        # The time is kept for when the registry cannot be reached, and an embedded one always can.
        return self._catalog.is_embedded or clock.since(before.read_at) < POLL_SECONDS

    def _purge(self, key: KeyId, namespace: str, entries: Sequence[Entry]) -> None:
        """A leaf says where something was erased, encrypted or destroyed, even without its body."""
        if scopes := {entry.leaf.scope for entry in entries if entry.leaf.event == log_format.NOTICE}:
            folders, read = purging.aliases(self._home, self._folder, key)
            if concerned := [name for name in {namespace, *read} if log_format.scope(name) in scopes]:
                purging.purge(self._catalog, self._home, folders, concerned)

    def _read_notices(
        self, namespace: str, head: Checkpoint, cursor: Cursor, fail_fast: bool
    ) -> tuple[list[Entry], list[bytes]]:
        """Those from a cursor to a checkpoint, and the checkpoint's edge."""
        start, edge, entries, listed = cursor.size, list(cursor.edge), list[Entry](), None
        chain = self._chain[1] if self._chain[0] == start else None
        if head.size - start > (_LONGEST_WALK if start else _LONGEST_FIRST_WALK):
            listed = self._listed_notices(namespace, head, fail_fast)
        if listed:
            start, edge, entries, chain = listed
        walk = self.walk(
            namespace,
            head,
            start,
            edge,
            notices_only=True,
            fail_fast=fail_fast,
            chain=chain,
            vouched=bool(listed),
        )
        entries += [entry for entry in walk if entry.leaf.event in log_format.NOTICES]
        return entries, edge

    def _listed_notices(
        self, namespace: str, head: Checkpoint, fail_fast: bool
    ) -> tuple[int, list[bytes], list[Entry], Digest] | None:
        """A late leaf's index and edge, the notices before it, and their chain. Not yet proven."""
        entries, chain, start = [], log_format.NO_NOTICES, 0
        while (reply := self._catalog.log.notices(namespace, start, head.size, fail_fast=fail_fast)).entries:
            for message in reply.entries:
                if not start <= message.index < min(reply.leaf_index, head.size):
                    raise IntegrityError(f"the registry {self._catalog.address} lists notices out of order")
                entries.append(_parsed(message, namespace, notices_only=True))
                chain = log_format.chained(chain, message.index, message.leaf)
                start = message.index + 1
        if not reply.leaf_index:
            return None
        sound = reply.leaf_index < head.size and merkle.fits(
            merkle.subtrees((0, reply.leaf_index)), reply.edge
        )
        if not sound:
            raise IntegrityError(f"the registry {self._catalog.address} gave a malformed place in its log")
        return reply.leaf_index, list(reply.edge), entries, chain

    def _next_checkpoint(self, state: Position | None, namespace: str, fail_fast: bool) -> Offered:
        known = state.head() if state else None
        offered = self.offered(namespace, known.size if known else 0, fail_fast=fail_fast)
        key, head, proof, _ = offered
        problem = None
        if state and key != state.log_key:
            problem = f"has the key {key.short}, and this machine pinned {state.log_key.short}"
        elif known and head.size < known.size:
            problem = f"was rolled back: it has {head.size} entries, and this machine has seen {known.size}"
        elif known and known.size and not merkle.extends(known.root, known.size, head.root, head.size, proof):
            problem = f"has shown two histories: it does not continue the {known.size} entries seen before"
        if problem:
            raise IntegrityError(f"the log of {self._catalog.address} {problem}; {_IF_RESTORED}")
        return offered

    def walk(
        self,
        namespace: str,
        head: Checkpoint,
        start: int,
        edge: list[bytes],
        *,
        notices_only: bool = False,
        fail_fast: bool = False,
        chain: Digest | None = None,
        vouched: bool = False,
    ) -> Iterator[Entry]:
        """Every entry from `start` on, added to `edge`. They are proven only once the walk has ended.

        `chain` is that of the notices before `start`, if it is known. If it must be `vouched` for, the first
        leaf has to have it.
        """
        chain, false_at = chain if start else log_format.NO_NOTICES, None
        size = start
        while size < head.size:
            page = self._catalog.log.entries(
                namespace, size, head.size, notices_only=notices_only, fail_fast=fail_fast
            )
            for message in page or [RawEntry(head.size, b"", b"")]:
                if message.index != size or size >= head.size:
                    raise IntegrityError(f"log entry {size} was removed from {self._catalog.address}")
                entry = _parsed(message, namespace, notices_only)
                claimed = entry.leaf.notices
                if chain and claimed != chain and (claimed or (vouched and size == start)):
                    false_at = size if false_at is None else false_at
                chain = claimed or chain
                if chain and entry.leaf.event in log_format.NOTICES:
                    chain = log_format.chained(chain, size, message.leaf)
                merkle.append(edge, size, message.leaf)
                size += 1
                yield entry
        if merkle.fold(edge) != head.root:
            raise IntegrityError(
                f"a log entry from {start} to {head.size - 1} was edited: they do not hash to the checkpoint"
            )
        if false_at is not None:
            raise IntegrityError(
                f"the log of {self._catalog.address} hides a revocation, retirement or dispute: those before "
                f"entry {false_at} are not the ones that it vouches for"
            )
        self._chain = size, chain

    def receipt(self, namespace: str, attestations: Sequence[Digest]) -> Receipt:
        """Proofs for those of these attestations that the log has, against a checkpoint that was checked."""
        key, head = self.sync(namespace)
        proven = self._catalog.log.proofs(namespace, head.size, attestations)
        return Receipt(log_format.FORMAT, key, head.note, tuple(proven))

    def remembered_receipt(self, namespace: str, digest: Digest) -> Receipt:
        """`receipt` for one attestation, kept so that it also serves offline."""
        path = self._folder / "receipts" / f"{digest.hex}.json"
        with suppress(KvgraftError):  # It is only a copy.
            kept = canonical.decode_versioned(files.read(path) or b"", Receipt, str(path))
            if digest in kept.open().entries:
                return kept
        receipt = self.receipt(namespace, [digest])
        if digest in receipt.open().entries:
            with suppress(StorageError):
                files.write(path, canonical.encode(receipt))
        return receipt

    def _receipt_path(self, artifact: Artifact) -> Path:
        return self._folder / "receipts" / f"{artifact.digest.hex}.json"

    def keep_receipt(self, artifact: Artifact, receipt: Receipt) -> None:
        files.write(self._receipt_path(artifact), canonical.encode(receipt), durable=False)

    def kept_receipt(self, artifact: Artifact) -> Receipt | None:
        """The proofs that were kept for an artifact, if they are sound and cover all its attestations."""
        path = self._receipt_path(artifact)
        with suppress(KvgraftError):  # It is only a copy.
            kept = canonical.decode_versioned(files.read(path) or b"", Receipt, str(path))
            if kept.open().entries.keys() >= {found.digest for found in artifact.attestations}:
                return kept
        return None

    def reset(self) -> None:
        """Forget the pinned key, the checkpoint and the tags' counters. Notices are kept."""
        self._memory.forget(self._folder.name)
        self._tried_at.clear()
        self._chain = 0, None


@lru_cache(1024)
def _scopes(namespace: str) -> tuple[Digest, Digest]:
    return log_format.scope(namespace), log_format.scope(log_format.PUBLIC)


def _parsed(message: RawEntry, namespace: str, notices_only: bool) -> Entry:
    entry = Entry.parse(message.index, message.leaf, message.body)
    wanted = entry.leaf.event in log_format.NOTICES or not notices_only
    if wanted and entry.leaf.scope in _scopes(namespace) and not entry.body:
        raise IntegrityError(f"the registry withholds log entry {entry.index}, a {entry.leaf.event}")
    return entry
