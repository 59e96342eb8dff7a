"""Encrypting a namespace's chunks with its current key, while others read and write.

A chunk gets a new object, which is read back and checked before the chunk points at it. Only then is the old
one erased. So a kill at any moment leaves at most an object for the collector.
"""

import secrets
import threading
from functools import partial
from typing import Any

from kvgraft.base import parallel
from kvgraft.errors import IntegrityError, StorageError
from kvgraft.formats.encryption import DataKey
from kvgraft_registry.catalog import key_versions, reencryption, sessions
from kvgraft_registry.catalog.database import until_done
from kvgraft_registry.catalog.removing import garbage
from kvgraft_registry.handlers import chunks, erasure
from kvgraft_registry.handlers.call import Call

_BATCH = 16
_THREADS = 2
# Short, since a later rotation waits for what a killed replica had leased. A copy that outlives it is lost.
_LEASE_SECONDS = 20

_one_at_a_time = threading.Lock()
# For each catalog, namespace and key version: how far this process has searched the store for leftovers.
_searched_to: dict[tuple[str, str, int], str] = {}


def _reencrypt(call: Call, key: DataKey, row: Any) -> None:
    """Copy one chunk to a new object under `key`, and point the chunk at that."""
    try:
        encrypted = key.encrypt(row.digest, chunks.checked(call, row).plain)
    except IntegrityError as error:
        chunks.quarantine(call, row, error)
        return
    name = secrets.token_hex(16)
    with call.database.write() as db:
        session = sessions.session_id(row.namespace, name)
        sessions.renew(db, row.namespace, session, _LEASE_SECONDS)
        [ticket] = sessions.add_pending(db, row.namespace, {row.digest: row.size}, key.version).values()
        sessions.lease(db, session, [ticket])
    data = encrypted.tobytes()
    with call.store.proven() as store:
        store.put(ticket, data)
        returned = store.get(ticket, len(data) + 1)
    if returned != data:
        raise StorageError(f"the store {call.store.name} does not return what was just written")
    with call.database.write() as db:
        if key_versions.current(db, row.namespace, hold=True) == key.version:
            reencryption.swap(db, row, ticket, len(data))
        sessions.close_session(db, row.namespace, name)


def _destroy_leftovers(call: Call, namespace: str, version: int) -> bool:
    """Destroy some of the old versions that earlier collections left. Return whether there may be more."""
    search = (call.database.name, namespace, version)
    if last := erasure.destroy_leftovers(call, _searched_to.get(search, "")):
        _searched_to[search] = last
    else:
        _searched_to.pop(search, None)
    return bool(last)


def _step(call: Call, namespace: str) -> bool:
    with call.database.read() as db:
        setting = key_versions.setting(db, namespace)
        if not setting or setting.settled:
            return False
        key = call.keyring.key(db, namespace, setting.version)
        rows = reencryption.some_stale(db, namespace, key.version, _BATCH)
    list(parallel.ordered(partial(_reencrypt, call, key), rows, _THREADS))
    if not rows:
        with call.database.write() as db:
            garbage.shorten_sessions(db, call.settings.lease_seconds)
            reencryption.erase_leftovers(db, namespace, key.version)
    destroyed = erasure.destroy_some(call, namespace)
    if destroyed or rows:
        return True
    with call.database.read() as db:
        if not reencryption.is_converted(db, namespace, key.version):
            return False
    if _destroy_leftovers(call, namespace, key.version):
        return True
    with call.database.write() as db:
        is_done = reencryption.settle(db, namespace, key.version)
    if is_done:
        call.database.scrub()
        with call.database.write() as db:
            reencryption.mark_settled(db, namespace, key.version)
    return False


def step(call: Call, namespace: str) -> bool:
    """Convert a little of a namespace. Return False if there is nothing to do now."""
    with _one_at_a_time:
        return until_done(partial(_step, call, namespace))
