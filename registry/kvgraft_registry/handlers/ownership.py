"""A marker in the store says which catalog it belongs to, and how far that catalog had got.

To a catalog that is not the store's own, or that was restored from a backup, live chunks look like
orphans. The marker is what stops a sweep from removing them.
"""

from contextlib import suppress

from kvgraft.base import canonical
from kvgraft.errors import KvgraftError, StorageError
from kvgraft_registry.catalog import chunks
from kvgraft_registry.catalog.database import Database, identity
from kvgraft_registry.stores import Store

MARKER = "kvgraft.json"


class _Marker(canonical.Record, frozen=True):
    format: int
    catalog: str
    changes: int
    ahead: bool
    """Set once the catalog has been seen behind the store, since it will soon catch up in number."""


def _catalog(database: Database) -> _Marker:
    with database.read() as db:
        row = identity(db)
    return _Marker(1, row.id, row.changes, ahead=False)


def claim(database: Database, store: Store) -> None:
    store.replace(MARKER, canonical.encode(_catalog(database)))


def _require_our_chunks(database: Database, store: Store) -> None:
    """With the wrong store, every chunk would look lost and be quarantined."""
    with database.read() as db:
        keys = chunks.some_live_keys(db, 20)
    if keys and all(store.size(key) is None for key in keys):
        raise StorageError(
            f"the store {store.name} has neither the marker nor the chunks of the catalog {database.name}: "
            "check --store and its mount, or if the chunks are lost, use `kvgraft serve --adopt-store`"
        )


def update(database: Database, store: Store) -> str | None:
    """Update the marker. If the store is not simply this catalog's, return why, or at worst raise."""
    data = store.get(MARKER, 4096)
    # Read second, so that a change in between cannot make the store look newer.
    ours = _catalog(database)
    marker = ours if data is None else canonical.decode_versioned(data, _Marker, f"{MARKER} in {store.name}")
    if data is None or marker.catalog != ours.catalog:
        _require_our_chunks(database, store)
    if marker.catalog != ours.catalog:
        return f"the store {store.name} belongs to another catalog"
    if marker.ahead or marker.changes > ours.changes:
        if not marker.ahead:
            store.replace(MARKER, canonical.encode(_Marker(1, marker.catalog, marker.changes, ahead=True)))
        return (
            f"the store {store.name} is newer than this catalog, which may have been restored from a backup"
        )
    if data is None or marker != ours:
        store.replace(MARKER, canonical.encode(ours))
    return None


def try_update(database: Database, store: Store) -> None:
    """`update`, for work that must go on even if the marker cannot be written."""
    with suppress(KvgraftError):
        update(database, store)
