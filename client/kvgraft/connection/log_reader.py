"""Reading a registry's log, and proving what was read. Nothing here saves anything.

A *checkpoint* is the log's size and Merkle root, signed by the log's key. Each entry has a public *leaf*,
which the tree hashes, and a *body*, which only the readers of its namespace get. The rules:

1. A checkpoint is signed by the key that this home has pinned.
2. A checkpoint continues the last one that this home saw.
3. The leaves come in order, none is missing, and together they hash to the checkpoint's root.
4. An entry that concerns the reader's namespace comes with its body.
5. Each leaf states a hash *chain* of all the notices before it. That is the chain of those that were read.

By rule 5, a reader that is far behind can skip most leaves. It gets a list of the notices before a recent
leaf, and reads on from that leaf, whose chain shows whether the list is complete.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from kvgraft.base.digest import Digest
from kvgraft.catalog.log import NoticePage, RawCheckpoint, RawEntry
from kvgraft.config.log_state import Cursor, Position
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import checkpoint, log_format, merkle
from kvgraft.formats.checkpoint import Checkpoint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.log_format import Entry

# With more unread entries than this, only the notices are read. A reader that keeps up checks every leaf.
_LONGEST_FIRST_WALK = 100
_LONGEST_WALK = 5000

_IF_RESTORED = "if its operator confirms a restore or a new registry, run `kvgraft audit --reset`"


class LogSource(Protocol):
    """Where a log is read from: `catalog.log`, which describes each call, or a registry's own database."""

    @property
    def address(self) -> str:
        """Names the registry in errors."""

    def checkpoint(self, namespace: str, known_size: int, *, fail_fast: bool) -> RawCheckpoint: ...

    def entries(
        self, namespace: str, start: int, end: int, *, notices_only: bool, fail_fast: bool
    ) -> list[RawEntry]: ...

    def notices(self, namespace: str, start: int, size: int, *, fail_fast: bool) -> NoticePage: ...


@dataclass(frozen=True, slots=True)
class Offered:
    """A registry's answer to a request for its checkpoint, which is signed by the key that it names."""

    log_key: KeyId
    head: Checkpoint
    consistency: list[bytes]
    """The proof that it continues the size that the caller knew."""
    registry_time: float
    """What the registry's clock said, or zero."""


@dataclass(slots=True)
class _Walk:
    """How far a walk over the leaves has come."""

    size: int
    """The index of the next leaf."""
    edge: list[bytes]
    """The Merkle tree's right edge. It is all that is needed of the leaves so far to compute the root."""
    chain: Digest | None
    """The chain of the notices so far. None until a leaf states it, if the walk started without it."""
    next_leaf_must_vouch: bool = False
    """Whether `chain` comes from the registry's list of notices, which only the next leaf can confirm."""
    false_chain_at: int | None = None
    """The first leaf that stated another chain."""

    def add(self, entry: Entry, leaf: bytes) -> None:
        if self.false_chain_at is None and self._is_contradicted_by(entry.leaf.notices):
            self.false_chain_at = entry.index
        self.next_leaf_must_vouch = False
        self.chain = entry.leaf.notices or self.chain
        if self.chain and entry.is_notice:
            self.chain = log_format.chained(self.chain, entry.index, leaf)
        merkle.append(self.edge, self.size, leaf)
        self.size += 1

    def _is_contradicted_by(self, stated: Digest | None) -> bool:
        if stated is None:  # The oldest leaves of a log may state none.
            return self.next_leaf_must_vouch
        return self.chain is not None and stated != self.chain


class LogReader:
    """Reads one registry's log by the rules above.

    It keeps the chain of notices where its last walk ended, so that the next walk can check its first leaf.
    """

    def __init__(self, source: LogSource) -> None:
        self._source = source
        self._chain_at_size: dict[int, Digest | None] = {}

    def offered(self, namespace: str, known_size: int = 0, *, fail_fast: bool = False) -> Offered:
        """Ask for the log's key and checkpoint, and compare them with nothing that this home has seen."""
        reply = self._source.checkpoint(namespace, known_size, fail_fast=fail_fast)
        try:
            log_key = KeyId(reply.log_key)
        except InvalidInput:
            raise IntegrityError(f"the registry {self._source.address} gave a malformed log key") from None
        head = checkpoint.verify(reply.note, log_key)
        registry_time = reply.registry_time if math.isfinite(reply.registry_time) else 0
        return Offered(log_key, head, list(reply.consistency), registry_time)

    def checkpoint_after(self, position: Position | None, namespace: str, *, fail_fast: bool) -> Offered:
        """Return the registry's checkpoint, proven to continue the one at `position`, if there is one."""
        if position is None:
            return self.offered(namespace, fail_fast=fail_fast)
        seen = position.head()
        offered = self.offered(namespace, seen.size, fail_fast=fail_fast)
        head = offered.head

        # Substitution: another log, without the revocations, answers at this address.
        if offered.log_key != position.log_key:
            raise self._not_the_same_log(
                f"has the key {offered.log_key.short}, and this machine pinned {position.log_key.short}"
            )
        # Rollback: the log is shown as it was before a revocation.
        if head.size < seen.size:
            raise self._not_the_same_log(
                f"was rolled back: it has {head.size} entries, and this machine has seen {seen.size}"
            )
        # Fork: entries that this machine has seen are replaced.
        if seen.size and not merkle.extends(seen.root, seen.size, head.root, head.size, offered.consistency):
            raise self._not_the_same_log(
                f"has shown two histories: it does not continue the {seen.size} entries seen before"
            )
        return offered

    def _not_the_same_log(self, problem: str) -> IntegrityError:
        return IntegrityError(f"the log of {self._source.address} {problem}; {_IF_RESTORED}")

    def notices(
        self, namespace: str, head: Checkpoint, cursor: Cursor, *, fail_fast: bool
    ) -> tuple[list[Entry], list[bytes]]:
        """Return every notice from a cursor up to a checkpoint, all proven, and the checkpoint's edge."""
        walk = _Walk(cursor.size, list(cursor.edge), self._chain_at_size.get(cursor.size))
        notices: list[Entry] = []
        longest_walk = _LONGEST_WALK if cursor.size else _LONGEST_FIRST_WALK
        is_far_behind = head.size - cursor.size > longest_walk
        if is_far_behind and (shortcut := self._skip_to_recent_leaf(namespace, head, fail_fast)):
            notices, walk = shortcut
        entries = self._proven(namespace, head, walk, notices_only=True, fail_fast=fail_fast)
        notices += [entry for entry in entries if entry.is_notice]
        return notices, walk.edge

    def _skip_to_recent_leaf(
        self, namespace: str, head: Checkpoint, fail_fast: bool
    ) -> tuple[list[Entry], _Walk] | None:
        """Return the notices before a recent leaf, and the walk from that leaf which will prove them.

        Returns None if no leaf of this log states a chain.
        """
        notices = []
        chain = log_format.NO_NOTICES
        start = 0
        while (page := self._source.notices(namespace, start, head.size, fail_fast=fail_fast)).entries:
            for raw in page.entries:
                # Endless list: notices are repeated, or lie past the leaf that is to vouch for them.
                if not start <= raw.index < min(page.leaf_index, head.size):
                    raise IntegrityError(f"the registry {self._source.address} lists notices out of order")
                notices.append(_parse(raw, namespace, notices_only=True))
                chain = log_format.chained(chain, raw.index, raw.leaf)
                start = raw.index + 1
        if not page.leaf_index:
            return None
        # Unproven list: no leaf is left to vouch for it, or the edge is not that of the leaf's place.
        if page.leaf_index >= head.size or not merkle.fits(merkle.subtrees((0, page.leaf_index)), page.edge):
            raise IntegrityError(f"the registry {self._source.address} gave a malformed place in its log")
        return notices, _Walk(page.leaf_index, list(page.edge), chain, next_leaf_must_vouch=True)

    def walk(self, namespace: str, head: Checkpoint, start: int, edge: list[bytes]) -> Iterator[Entry]:
        """Yield every entry from `start` up to a checkpoint. They are proven only once the walk has ended.

        `edge` is the tree's right edge at `start`. It is changed in place, to the checkpoint's.
        """
        walk = _Walk(start, edge, chain=None)
        return self._proven(namespace, head, walk, notices_only=False, fail_fast=False)

    def _proven(
        self, namespace: str, head: Checkpoint, walk: _Walk, *, notices_only: bool, fail_fast: bool
    ) -> Iterator[Entry]:
        """Yield the entries that take `walk` to the checkpoint, and then raise if they are not the log's."""
        start = walk.size
        if start == 0:
            walk.chain = log_format.NO_NOTICES
        while walk.size < head.size:
            page = self._source.entries(
                namespace, walk.size, head.size, notices_only=notices_only, fail_fast=fail_fast
            )
            # Truncation: the entries end before the checkpoint.
            if not page:
                raise self._removed(walk.size)
            for raw in page:
                # Omission: an entry is skipped, or one is slipped in that the checkpoint does not cover.
                if raw.index != walk.size or walk.size >= head.size:
                    raise self._removed(walk.size)
                entry = _parse(raw, namespace, notices_only=notices_only)
                walk.add(entry, raw.leaf)
                yield entry

        # Tampering: a leaf is not the one that the checkpoint signs.
        if merkle.fold(walk.edge) != head.root:
            raise IntegrityError(
                f"a log entry from {start} to {head.size - 1} was edited: they do not hash to the checkpoint"
            )
        # Hidden notice: one was left out of the list, or out of the chain that later readers will rely on.
        if walk.false_chain_at is not None:
            raise IntegrityError(
                f"the log of {self._source.address} hides a revocation, retirement or dispute: those before "
                f"entry {walk.false_chain_at} are not the ones that it vouches for"
            )
        self._chain_at_size = {walk.size: walk.chain}

    def _removed(self, index: int) -> IntegrityError:
        return IntegrityError(f"log entry {index} was removed from {self._source.address}")

    def forget_chain(self) -> None:
        """Drop the chain from the last walk, since the next may be over another log."""
        self._chain_at_size = {}


@lru_cache(1024)
def _scopes_that_concern(namespace: str) -> tuple[Digest, Digest]:
    return log_format.scope(namespace), log_format.scope(log_format.PUBLIC)


def _parse(raw: RawEntry, namespace: str, *, notices_only: bool) -> Entry:
    entry = Entry.parse(raw.index, raw.leaf, raw.body)
    was_asked_for = entry.is_notice or not notices_only
    # Withholding: the leaf shows that a key was revoked, and the body that names the key is kept back.
    if was_asked_for and entry.leaf.scope in _scopes_that_concern(namespace) and not entry.body:
        raise IntegrityError(f"the registry withholds log entry {entry.index}, a {entry.leaf.event}")
    return entry
