"""The calls that make, replace and drop a namespace's key."""

import time

from kvgraft.errors import InvalidInput
from kvgraft.formats import log_format
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import (
    artifacts,
    key_versions,
    keyring,
    reencryption,
    tags,
    totals,
    transparency_log,
)
from kvgraft_registry.catalog.conversations import turns
from kvgraft_registry.catalog.database import Transaction, lock_catalog, until_done
from kvgraft_registry.handlers import conversion
from kvgraft_registry.handlers.call import Call, check_id
from kvgraft_registry.handlers.conversations import removing

_PAGE_SECONDS = 2
_REMOVALS = 25


class _NotEmpty(Exception):
    """Rolls the dropping of a key back, because an artifact or a turn has been committed meanwhile."""


def get(call: Call, request: pb.GetEncryptionRequest) -> pb.GetEncryptionResponse:
    with call.database.read() as db:
        return pb.GetEncryptionResponse(encryption=reencryption.status(db, request.namespace))


def _new_key(call: Call, db: Transaction, namespace: str, change: str) -> int:
    # With another master key, this replica would make a key that the others cannot open.
    call.keyring.require_shared(db)
    version = key_versions.current(db, namespace) + 1
    call.keyring.add(db, namespace, version)
    reencryption.begin(db, namespace, version, change)
    return version


def encrypt(call: Call, request: pb.EncryptNamespaceRequest) -> pb.EncryptNamespaceResponse:
    """Give a namespace its first key, or a new one. A request that is sent again makes no second key."""
    namespace = request.namespace
    change = check_id(request.id)
    with call.database.write() as db:
        key_versions.setting(db, namespace, lock=True)
        lock_catalog(db)
        before = key_versions.setting(db, namespace)
        if request.rotate and not before:
            raise InvalidInput(f"the namespace {namespace} has no key to rotate: encrypt it first")
        if not before:
            _new_key(call, db, namespace, change)
            transparency_log.append(
                db, call.caller.label, log_format.OTHER_NOTICE, namespace, detail=log_format.ENCRYPT
            )
        elif request.rotate and before.change != change:
            version = _new_key(call, db, namespace, change)
            transparency_log.append(
                db, call.caller.label, "rotate", namespace, detail=f"to version {version}"
            )
        else:  # The store is searched again, since a restore may have brought plain versions back.
            reencryption.mark_unsettled(db, namespace)
    return pb.EncryptNamespaceResponse()


def convert(call: Call, request: pb.ConvertChunksRequest) -> pb.ConvertChunksResponse:
    end = time.monotonic() + _PAGE_SECONDS
    while time.monotonic() < end and conversion.step(call, request.namespace):
        pass
    with call.database.read() as db:
        return pb.ConvertChunksResponse(encryption=reencryption.status(db, request.namespace))


def _remove_some(call: Call, namespace: str) -> int:
    with call.change() as db:
        rows = reencryption.some_artifacts(db, namespace, _REMOVALS)
        for row in rows:
            tags.erase(db, call.caller.label, row.id)
            artifacts.remove(db, call.caller.label, row)
    return len(rows)


def _drop_key(call: Call, namespace: str, change: str) -> bool:
    """Drop an empty namespace's keys, or return False if it is not empty.

    It gets a new key, so that it never takes a plain write.
    """
    try:
        with call.database.write() as db:
            key_versions.setting(db, namespace, lock=True)
            size = reencryption.doom_all(db, namespace)
            lock_catalog(db)
            if reencryption.some_artifacts(db, namespace, 1) or turns.exist(db, namespace):
                raise _NotEmpty
            keyring.drop_older(db, namespace, _new_key(call, db, namespace, change))
            transparency_log.append(
                db, call.caller.label, log_format.OTHER_NOTICE, namespace, detail=log_format.DESTROY
            )
            totals.add(db, namespace, {totals.STORED_BYTES: -size})
    except _NotEmpty:
        return False
    return True


def destroy(call: Call, request: pb.DestroyNamespaceRequest) -> pb.DestroyNamespaceResponse:
    """Remove a namespace's artifacts, and then its keys, so that no artifact is visible without its key."""
    namespace = request.namespace
    change = check_id(request.id)
    with call.database.read() as db:
        before = key_versions.setting(db, namespace)
        if not before:
            raise InvalidInput(f"the namespace {namespace} is not encrypted, so it has no key to destroy")
        call.keyring.current(db, namespace)  # Raises before anything is removed.
    reply = pb.DestroyNamespaceResponse()
    end = time.monotonic() + _PAGE_SECONDS
    is_done = before.change == change  # Then this request has been sent before.
    while not is_done and time.monotonic() < end:
        removed = until_done(lambda: _remove_some(call, namespace))
        reply.artifacts += removed
        if not removed:
            removing.clear(call, namespace)
            is_done = until_done(lambda: _drop_key(call, namespace, change))
    if is_done:
        call.database.scrub()
    else:
        reply.next_page_token = "more"
    return reply
