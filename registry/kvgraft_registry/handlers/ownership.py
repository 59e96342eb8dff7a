"""Proof that a store is this catalog's, and the only way for a handler to change one.

In any other store, such as the empty folder under a dropped mount, sound chunks would look lost, new ones
would vanish with it, and a deletion would leave the real object behind. The rules:

- The catalog holds a random *proof*, and its store has that as a label. Both are checked before and after
  each write and deletion, and before a chunk is called missing.
- A store without the label gets one when it is opened, if it has the catalog's chunks.
- A catalog that has no chunks may move to another store, but not to an empty one in the place of its own.

The *marker* is another matter. It says which catalog may sweep the store, and how far that catalog had got.
To a catalog that shares the store, or that was restored from a backup, live chunks look like orphans.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from kvgraft.base import canonical
from kvgraft.errors import KvgraftError, StorageError
from kvgraft_registry.catalog import chunks
from kvgraft_registry.catalog.database import Database, identity, until_done
from kvgraft_registry.stores import Store

MARKER = "kvgraft.json"

_MARKER_FORMAT = 1
_LARGEST_MARKER_BYTES = 4096
_SAMPLED_CHUNKS = 20


class _Marker(canonical.Record, frozen=True):
    """The file in a store that names its catalog, and how many changes that catalog had made."""

    format: int
    catalog: str
    changes: int
    ahead: bool
    """Set once the catalog has been seen behind the store, since it will soon catch up in number."""


class OwnedStore:
    """A catalog's store. It can be read directly, and changed only inside `proven`."""

    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._store = store
        self.name = store.name
        self.estimate_now = store.estimate_now
        self.read_url = store.read_url
        self.write_url = store.write_url
        """Call `prove` first. What is uploaded counts only once it is read back inside `proven`."""

    @property
    def direct(self) -> bool:
        return self._store.direct

    @property
    def keeps_deleted(self) -> bool:
        return self._store.keeps_deleted

    @contextmanager
    def proven(self) -> Iterator[Store]:
        """Yield the store, and raise unless it is this catalog's both before and after the block.

        Record what the block did only after it has ended, and enter it outside any transaction.
        """
        with self._store.pinned() as store:
            proof = self._prove(store)
            yield store
            if not (proof and store.has_label(proof)):
                self._prove(store)

    def prove(self) -> None:
        """Raise unless the store is this catalog's."""
        with self._store.pinned() as store:
            self._prove(store)

    def check(self) -> None:
        """Raise if `prove` would, but write nothing."""
        with self._store.pinned() as store:
            if not (self._proof_in(store) or self._may_claim(store)):
                raise self._refusal()

    def get(self, key: str, limit: int) -> bytes | None:
        """Read a key's first `limit` bytes. None means that the catalog's own store lacks it."""
        if (data := self._store.get(key, limit)) is not None:
            return data
        with self.proven() as store:
            return store.get(key, limit)

    def size(self, key: str) -> int | None:
        """Return a key's size. None means that the catalog's own store lacks it."""
        if (size := self._store.size(key)) is not None:
            return size
        with self.proven() as store:
            return store.size(key)

    def recognise(self) -> bool:
        """Label the store if it is the catalog's first or has its chunks. Return whether it is labelled.

        This is for when a store is opened. Later, one that lacks the label may be in the middle of leaving.
        """
        with self._store.pinned() as store:
            if self._proof_in(store):
                return True
            is_first = not self._record().proof and self._may_claim(store)
            chunk = self._find_our_chunk(store)
            if not (is_first or chunk):
                return False
            return bool(self._claim(store, chunk))

    def adopt(self) -> None:
        """Take the store as this catalog's own, whatever it holds."""
        with self._store.pinned() as store:
            self._claim(store)
        self.claim_marker()

    def _record(self) -> chunks.StoreRecord:
        with self._database.quick() as db:
            return chunks.store_record(db)

    def _proof_in(self, store: Store) -> str | None:
        proof = self._record().proof
        return proof if proof and store.has_label(proof) else None

    def _prove(self, store: Store) -> str | None:
        """Return the proof, or None if the store is the catalog's but its disk cannot record that."""
        if proof := self._proof_in(store):
            return proof
        if not self._may_claim(store):
            raise self._refusal()
        if self._record().proof:
            return self._claim(store)
        with suppress(StorageError):  # Space must still be freed on a full disk.
            return self._claim(store)
        return None

    def _refusal(self) -> StorageError:
        return StorageError(
            f"the store {self.name} has neither the marker nor the chunks of the catalog "
            f"{self._database.name}: check --store and its mount, or if the chunks are lost, use "
            "`kvgraft serve --adopt-store`"
        )

    def _find_our_chunk(self, store: Store) -> str | None:
        with self._database.read() as db:
            keys = chunks.some_live_keys(db, _SAMPLED_CHUNKS) or chunks.some_dying_keys(db, _SAMPLED_CHUNKS)
        return next((key for key in keys if store.size(key) is not None), None)

    def _may_claim(self, store: Store) -> bool:
        """Whether a store that lacks the proof can become this catalog's without anybody being asked."""
        with self._database.read() as db:
            catalog = identity(db).id
            record = chunks.store_record(db)
            has_live = bool(chunks.some_live_keys(db, 1))
            is_empty = not (has_live or chunks.some_dying_keys(db, 1))
        if record.proof:
            # A place that has been the store keeps the catalog's id as a label, unless its mount has dropped.
            return is_empty and (self.name not in record.locations or store.has_label(catalog))
        if is_empty or self._find_our_chunk(store):
            return True
        marker = self._read_marker(store)
        return not has_live and marker is not None and marker.catalog == catalog

    def _claim(self, store: Store, chunk: str | None = None) -> str | None:
        """Give the store a new proof, which ends that of any other. It must still have `chunk` by then."""
        return until_done(partial(self._label, store, chunk))

    def _label(self, store: Store, chunk: str | None) -> str | None:
        with self._database.write() as db:
            record = chunks.store_record(db, lock=True)
            if record.proof and store.has_label(record.proof):  # Another process came first.
                return record.proof
            proof = secrets.token_hex(16)
            store.add_label(proof)
            if chunk and store.size(chunk) is None:
                raise self._refusal()
            store.add_label(identity(db).id)
            chunks.record_store(db, self.name, proof)
        return proof

    def _read_marker(self, store: Store) -> _Marker | None:
        data = store.get(MARKER, _LARGEST_MARKER_BYTES)
        return None if data is None else canonical.decode_versioned(data, _Marker, f"{MARKER} in {self.name}")

    def _our_marker(self) -> _Marker:
        with self._database.read() as db:
            row = identity(db)
        return _Marker(_MARKER_FORMAT, row.id, row.changes, ahead=False)

    def claim_marker(self) -> None:
        """Record that this catalog knows every object that the store needs to keep."""
        with self.proven() as store:
            store.replace(MARKER, canonical.encode(self._our_marker()))

    def is_ahead(self) -> bool:
        """Whether the store has seen changes of this catalog that the catalog lacks, as after a restore."""
        with self.proven() as store:
            marker = self._read_marker(store)
        return marker is not None and _is_ahead(marker, self._our_marker())

    def update_marker(self) -> str | None:
        """Bring the marker up to date. Return why this catalog must not sweep the store, if it must not."""
        with self.proven() as store:
            marker = self._read_marker(store)
            # Read second, so that a change in between cannot make the store look newer.
            ours = self._our_marker()
            if marker and marker.catalog != ours.catalog:
                return f"the store {self.name} belongs to another catalog"
            if marker and _is_ahead(marker, ours):
                if not marker.ahead:
                    flagged = _Marker(_MARKER_FORMAT, ours.catalog, marker.changes, ahead=True)
                    store.replace(MARKER, canonical.encode(flagged))
                return (
                    f"the store {self.name} is newer than this catalog, which may have been restored from "
                    "a backup"
                )
            if marker != ours:
                store.replace(MARKER, canonical.encode(ours))
        return None

    def try_update_marker(self) -> None:
        """Update the marker if that is possible, for work that must go on either way."""
        with suppress(KvgraftError):
            self.update_marker()


def _is_ahead(marker: _Marker, ours: _Marker) -> bool:
    return marker.catalog == ours.catalog and (marker.ahead or marker.changes > ours.changes)
